//! What readers of one row must see, and from when.

use std::collections::VecDeque;
use std::time::Duration;

use crate::history::{Actor, Event, Promise, Sighting, Time, Version, What, nanos};

/// Longer than any call may take.
const MEMORY: Duration = Duration::from_secs(120);
const EVENTS_KEPT: usize = 4096;

/// How long after its load a value may reach a caller without having been stored.
const HANDOVER: Duration = Duration::from_millis(250);

/// A dropped writer's fence stands for at least this long after the write began.
const FENCE_TERM: Duration = Duration::from_secs(5);
/// A statement that lands after the fence, `t` after its writer ended, may be stale for `t` and this.
const LATE_SLACK: Duration = Duration::from_millis(500);

/// No read that begins after `since` may return less than `version`.
#[derive(Clone, Copy, Debug)]
pub struct Requirement {
    pub since: Time,
    pub version: Version,
    /// Whose write returned, or `None` for a commit whose writer never did.
    pub writer: Option<Actor>,
}

impl Requirement {
    pub fn promise(self) -> Promise {
        self.writer.map_or(Promise::CrashSafe, |_| Promise::Fresh)
    }
}

#[derive(Default)]
pub struct Row {
    /// Rising in time and in version.
    requirements: VecDeque<Requirement>,
    /// Who is writing, since when.
    open_writes: Vec<((Actor, u8), Time)>,
    /// Commits whose writer may still be at work, and for how long readers may miss each.
    unclaimed: VecDeque<(Time, Version, Time)>,
    /// When the writer of a statement that has yet to land began, and when it ended.
    running_statement: Option<(Time, Time)>,
    latest_deletion: Version,
    /// Writes and loads, for timelines.
    pub events: VecDeque<Event>,
}

impl Row {
    pub fn remember(&mut self, event: Event) {
        if self.events.len() == EVENTS_KEPT {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    pub fn write_began(&mut self, writer: (Actor, u8), at: Time) {
        self.open_writes.push((writer, at));
    }

    pub fn writes_ended(&mut self, has_ended: impl Fn((Actor, u8)) -> bool) {
        self.open_writes.retain(|&(writer, _)| !has_ended(writer));
    }

    pub fn deleted(&mut self, version: Version) {
        self.latest_deletion = self.latest_deletion.max(version);
    }

    pub fn statement_outlives(&mut self, writer: (Actor, u8), ended: Time) {
        let write = self.open_writes.iter().find(|(open, _)| *open == writer);
        self.running_statement = write.map(|&(_, began)| (began, ended));
    }

    /// Returns whether the commit came after the fence of a writer that had been dropped.
    pub fn committed(&mut self, version: Version, at: Time) -> bool {
        let running = self.running_statement.take();
        let late = running.filter(|(began, _)| at >= began + nanos(FENCE_TERM));
        let allowance = late.map_or(0, |(_, ended)| at - ended + nanos(LATE_SLACK));
        self.unclaimed.push_back((at, version, allowance));
        late.is_some()
    }

    /// Promise 2: once all who could have made a commit have returned, died or been cancelled,
    /// readers must see it.
    pub fn require_abandoned_commits(&mut self, since: Time) {
        let oldest_write = self
            .open_writes
            .first()
            .map_or(Time::MAX, |&(_, began)| began);
        while let Some((_, version, allowance)) =
            self.unclaimed.pop_front_if(|(at, ..)| *at < oldest_write)
        {
            self.require(Requirement {
                since: since + allowance,
                version,
                writer: None,
            });
        }
    }

    pub fn require(&mut self, new: Requirement) {
        if self
            .requirements
            .back()
            .is_some_and(|last| last.version >= new.version)
        {
            return;
        }
        // A requirement that starts in the future gives way to a higher one that starts sooner.
        while self
            .requirements
            .pop_back_if(|last| last.since > new.since)
            .is_some()
        {}
        self.requirements.push_back(new);
        while self
            .requirements
            .get(1)
            .is_some_and(|next| next.since + nanos(MEMORY) < new.since)
        {
            self.requirements.pop_front();
        }
    }

    /// The requirements that `read` falls short of, earliest first.
    pub fn broken_by(&self, read: Sighting) -> impl Iterator<Item = Requirement> {
        let version = read.version.unwrap_or(self.latest_deletion);
        let next = self
            .requirements
            .partition_point(|required| required.version <= version);
        self.requirements
            .range(next..)
            .copied()
            .take_while(move |required| required.since < read.began)
    }

    /// Whether `actor` had just loaded what it read.
    pub fn was_just_loaded(&self, actor: Actor, read: Sighting) -> bool {
        let recent = self.events.iter().rev();
        recent
            .take_while(|event| event.at + nanos(HANDOVER) >= read.began)
            .any(|event| {
                event.actor == actor
                    && matches!(event.what, What::Load(load) if load.version == read.version)
            })
    }
}
