//! Waiting for other callers' loads.
//!
//! A call waits for as long as some load may still give it a value. When a load is overdue, one
//! waiter starts another, so loads grow with time and not with the number of callers.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::select_all;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::sharing::{Ended, LoadId, SharedLoad};
use super::slot::{Hit, Slot, State};
use super::{Call, Stamps};
use crate::backend::Token;

/// After this many leases that left it nothing, or this many lease terms, a call no longer counts
/// on other instances.
const MOST_LEASES: u32 = 3;
/// After this many loads that failed, a call runs the function itself. An error cannot be shared,
/// so a herd would otherwise take its turns one at a time.
const MOST_FAILURES: u32 = 3;

/// Another instance's load is polled at a quarter of the time waited so far, within these bounds.
const POLL_SHORTEST: Duration = Duration::from_millis(1);
const POLL_LONGEST: Duration = Duration::from_millis(100);

/// One call's history of waiting.
#[derive(Default)]
pub(super) struct Waiter {
    /// The number of the first load that began after this call did.
    arrived: u64,
    optional: bool,
    lost_leases: u32,
    failures: u32,
    has_waited: bool,
    has_read_again: bool,
    /// By the key's place.
    keys: HashMap<usize, Awaited>,
}

#[derive(Default)]
struct Awaited {
    /// The lease that was last seen at the key.
    token: Option<Token>,
    /// Loads in this process, and whether this call has seen each one's lease in the backend.
    loads: Vec<(Arc<SharedLoad>, bool)>,
}

impl Waiter {
    pub fn new(arrived: u64, optional: bool) -> Self {
        Self {
            arrived,
            optional,
            ..Self::default()
        }
    }

    /// Waits once, and returns the values that other callers shared, by place. `None` if the call
    /// is to run its function now.
    pub async fn wait<'a>(
        &mut self,
        call: &Call<'a>,
        slots: &mut [Slot<'a>],
        stamps: &Stamps,
    ) -> Option<Vec<(usize, Hit)>> {
        // The function runs only once, and two calls that waited while they held leases could be
        // waiting for each other.
        let must_load = |slot: &Slot<'_>| {
            matches!(slot.state, State::Leased(_) | State::Alone(_))
                || (!slot.is_served()
                    && call
                        .outer
                        .as_ref()
                        .is_some_and(|load| load.is_for(&slot.name)))
        };
        if self.failures >= MOST_FAILURES || slots.iter().any(must_load) {
            return None;
        }
        self.note_lost_leases(slots);
        let is_unleased = |slot: &Slot<'_>| matches!(slot.state, State::Unleased(_));
        let is_overdue = call.began.elapsed() >= call.options.lease * MOST_LEASES;
        let until =
            if self.lost_leases >= MOST_LEASES || is_overdue || slots.iter().any(is_unleased) {
                self.lead_or_follow(call, slots)?
            } else if let Some(until) = self.follow_leases(call, slots, stamps) {
                until
            } else {
                return Some(Vec::new());
            };
        if !mem::replace(&mut self.has_waited, true) {
            call.counters().waited();
        }
        Some(self.results(slots, until).await)
    }

    fn note_lost_leases(&mut self, slots: &[Slot<'_>]) {
        let mut is_lost = false;
        for (place, slot) in slots.iter().enumerate() {
            is_lost |= slot.is_unread();
            if let State::Held { token, .. } = slot.state {
                let last = self.keys.entry(place).or_default().token.replace(token);
                is_lost |= last.is_some_and(|last| last != token);
            }
        }
        self.lost_leases += u32::from(is_lost);
    }

    /// Follows the leased loads that run in this process. Returns when to read again, unless that
    /// is now.
    fn follow_leases(
        &mut self,
        call: &Call<'_>,
        slots: &[Slot<'_>],
        stamps: &Stamps,
    ) -> Option<Instant> {
        let (mut wait, mut is_local) = (None::<Duration>, false);
        for (place, slot) in slots.iter().enumerate() {
            let State::Held { token, remaining } = slot.state else {
                continue;
            };
            wait = Some(wait.unwrap_or(call.options.lease).min(remaining));
            if let Some(digest) = slot.digest(stamps)
                && let id = LoadId::new(call, &slot.name, Some((token, digest)))
                && let Some(load) = call.reader.loads.find(&id)
            {
                self.follow(place, load, true);
                is_local = true;
            }
        }
        // A timer takes longer than a fill that is on its way.
        if !is_local && wait.is_some() && !mem::replace(&mut self.has_read_again, true) {
            return None;
        }
        let poll = (call.began.elapsed() / 4).clamp(POLL_SHORTEST, POLL_LONGEST);
        Some(Instant::now() + if is_local { wait? } else { wait?.min(poll) })
    }

    /// Follows the loads that have no lease, and returns when the first is overdue. `None` if some
    /// key had no such load, so that this call now leads one.
    fn lead_or_follow<'a>(&mut self, call: &Call<'a>, slots: &mut [Slot<'a>]) -> Option<Instant> {
        let overdue = Instant::now() + call.options.lease;
        let mut until = Some(overdue);
        for (place, slot) in slots.iter_mut().enumerate().filter(|(_, s)| !s.is_served()) {
            match (call.reader.loads).lead(LoadId::new(call, &slot.name, None), overdue) {
                Ok(leader) => (slot.leader, until) = (Some(leader), None),
                Err(load) => {
                    until = until.min(Some(load.overdue));
                    self.follow(place, load, false);
                }
            }
        }
        until
    }

    fn follow(&mut self, place: usize, load: Arc<SharedLoad>, saw_lease: bool) {
        let loads = &mut self.keys.entry(place).or_default().loads;
        if !loads.iter().any(|(known, _)| Arc::ptr_eq(known, &load)) {
            loads.push((load, saw_lease));
        }
    }

    /// Waits until one load of each followed key has ended, and no longer than `until`.
    async fn results(&mut self, slots: &[Slot<'_>], until: Instant) -> Vec<(usize, Hit)> {
        self.keys.retain(|&place, _| !slots[place].is_served());
        if self.keys.values().all(|key| key.loads.is_empty()) {
            sleep_until(until).await;
        }
        let (mut shared, mut has_failed) = (Vec::new(), false);
        for (&place, key) in self.keys.iter_mut().filter(|(_, k)| !k.loads.is_empty()) {
            let ends = key.loads.iter().map(|(load, _)| Box::pin(load.end.wait()));
            _ = timeout_at(until, select_all(ends)).await;
            let mut value = None;
            key.loads.retain(|(load, saw_lease)| {
                // Either proves that no write had returned before this call and after the load began.
                let began_later = load.number >= self.arrived;
                match load.end.get() {
                    None => return true,
                    _ if !began_later && !saw_lease => {}
                    Some(Ended::Cancelled) => {}
                    Some(Ended::ForEarlierCallers(_)) if !began_later => {}
                    Some(Ended::ForAll(row) | Ended::ForEarlierCallers(row))
                        if self.optional || row.value.is_some() =>
                    {
                        value = Some(row.clone());
                    }
                    Some(_) => has_failed = true,
                }
                false
            });
            shared.extend(value.map(|value| (place, value)));
        }
        self.failures += u32::from(has_failed);
        shared
    }
}
