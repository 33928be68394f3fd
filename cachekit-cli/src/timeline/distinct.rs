//! Drops the copies of events that come from overlapping logs.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;

use super::event::Event;

/// Events have no id, and two hits in one tick of the clock are equal. Such events are neighbours
/// in their log, so equal events are counted while the time stays the same. An event is a copy if
/// an equal one has had the same count before.
#[derive(Default)]
pub struct DistinctEvents {
    events: Vec<Event>,
    known: HashSet<(Event, usize)>,
    time: Option<Timestamp>,
    counts_at_time: HashMap<Event, usize>,
}

impl DistinctEvents {
    pub fn begin_file(&mut self) {
        self.time = None;
    }

    pub fn add(&mut self, event: Event) {
        if self.time.replace(event.time) != Some(event.time) {
            self.counts_at_time.clear();
        }
        let count = self.counts_at_time.entry(event.clone()).or_default();
        *count += 1;
        if self.known.insert((event.clone(), *count)) {
            self.events.push(event);
        }
    }

    pub fn into_events(self) -> Vec<Event> {
        self.events
    }
}
