//! One key's events in order, with the fills that raced with a write marked.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::event::{Event, Kind};

/// A fill follows its load at once. After a longer pause, the two are taken as unrelated.
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(1);

#[derive(Serialize)]
pub struct History {
    pub namespace: String,
    pub key: String,
    /// In order of first appearance.
    pub instances: Vec<String>,
    pub events: Vec<MarkedEvent>,
    /// Lines that looked like events and could not be read, about any key.
    pub damaged_lines: u64,
}

#[derive(Serialize)]
pub struct MarkedEvent {
    #[serde(flatten)]
    pub event: Event,
    pub race: Option<Race>,
}

#[derive(Serialize)]
pub struct Race {
    pub verdict: Verdict,
    /// The write's index in `events`, if it is in the logs.
    pub write: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The cache did not take the value.
    Refused,
    /// It was stored under a tag's old stamp, so it is never served.
    Invalidated,
    /// It was stored, and may be stale.
    Stored,
}

impl History {
    pub fn new(namespace: String, key: String, mut events: Vec<Event>, damaged_lines: u64) -> Self {
        events.sort_by_key(|event| event.time);
        let mut known = HashSet::new();
        let instances = events.iter().map(|event| &event.instance);
        let instances = instances
            .filter(|instance| known.insert(*instance))
            .cloned()
            .collect();
        let races = find_races(&events);
        let events = events.into_iter().zip(races);
        Self {
            namespace,
            key,
            instances,
            damaged_lines,
            events: events
                .map(|(event, race)| MarkedEvent { event, race })
                .collect(),
        }
    }
}

fn find_races(events: &[Event]) -> Vec<Option<Race>> {
    let writes = Writes::among(events);
    let mut loads = HashMap::new();
    let races = events.iter().map(|event| {
        let caller = (&event.instance, &event.trace_id);
        match event.kind {
            Kind::DbRead if event.outcome == "ok" => {
                loads.insert(caller, event);
                None
            }
            Kind::CacheSet | Kind::FillRefused => {
                let load = loads.remove(&caller)?;
                let pause = event.began().duration_since(load.time);
                (pause <= LONGEST_PAUSE).then(|| writes.race(load, event))?
            }
            _ => None,
        }
    });
    races.collect()
}

/// The writes with their indexes in the events, ordered by their end.
struct Writes<'a>(Vec<(usize, &'a Event)>);

impl<'a> Writes<'a> {
    fn among(events: &'a [Event]) -> Self {
        Self(
            events
                .iter()
                .enumerate()
                .filter(|(_, event)| event.is_a_write())
                .collect(),
        )
    }

    fn count_ended_by(&self, time: Timestamp) -> usize {
        self.0.partition_point(|(_, write)| write.time <= time)
    }

    fn race(&self, load: &Event, fill: &Event) -> Option<Race> {
        let earlier = self.count_ended_by(load.began());
        let last_before_load = earlier.checked_sub(1).map(|index| self.0[index]);
        if fill.kind == Kind::FillRefused {
            let overlapping = self
                .0
                .get(earlier)
                .copied()
                .filter(|(_, write)| write.began() <= fill.time);
            let write = match fill.outcome.as_str() {
                "lease_lost" => overlapping,
                "older" | "fenced" => overlapping.or(last_before_load),
                _ => return None,
            };
            let write = write.map(|(index, _)| index);
            return Some(Race {
                verdict: Verdict::Refused,
                write,
            });
        }
        // A write that merely overlaps the load may have committed before it, which is no race.
        let last_before_fill = self.0[..self.count_ended_by(fill.began())].last().copied();
        let (index, write) = last_before_fill.filter(|(_, write)| {
            write.began() >= load.began()
                || fill
                    .version
                    .is_some_and(|loaded| Some(loaded) < write.version)
        })?;
        let harmless = write.key != fill.key && write.outcome != "failed";
        Some(Race {
            verdict: if harmless {
                Verdict::Invalidated
            } else {
                Verdict::Stored
            },
            write: Some(index),
        })
    }
}
