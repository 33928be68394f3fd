//! Waiting for other callers' loads, and knowing when to stop.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::sharing::{LoadId, SharedLoad};
use super::slot::{Slot, State};
use super::{Call, Stamps};
use crate::backend::Token;
use crate::context::Load;
use crate::erased::Cached;

/// No caller waits longer than this many lease terms in all.
const MOST_TERMS: u32 = 3;
/// After this many loads that left it nothing, a caller runs the function itself. Errors cannot be
/// shared, so a herd would otherwise take its turns one at a time.
const MOST_SETBACKS: u32 = 3;

/// Another instance's load is polled at a quarter of the time waited so far, within these bounds.
const POLL_SHORTEST: Duration = Duration::from_millis(1);
const POLL_LONGEST: Duration = Duration::from_millis(100);

/// One call's history of waiting.
pub(super) struct Waiter {
    /// The number of the first load that began after this call did.
    arrived: u64,
    optional: bool,
    setbacks: u32,
    has_waited: bool,
    /// The lease that it last waited for, by the key's place.
    awaited: HashMap<usize, Token>,
}

impl Waiter {
    pub fn new(arrived: u64, optional: bool) -> Self {
        Self {
            arrived,
            optional,
            setbacks: 0,
            has_waited: false,
            awaited: HashMap::default(),
        }
    }

    /// Waits once, and returns the values that other callers shared, by place. `None` if the call
    /// is to run its function now.
    pub async fn wait<'a>(
        &mut self,
        call: &Call<'a>,
        slots: &mut [Slot<'a>],
        stamps: &Stamps,
    ) -> Option<Vec<(usize, Cached)>> {
        let gives_up = call.began + call.options.lease * MOST_TERMS;
        let (mut is_unleased, mut must_load, mut setback) = (true, false, false);
        for (place, slot) in slots.iter().enumerate().filter(|(_, s)| !s.is_served()) {
            is_unleased &= matches!(slot.state, State::Unleased(_));
            match slot.state {
                State::Held { token, .. } => {
                    setback |= (self.awaited.insert(place, token)).is_some_and(|t| t != token);
                }
                State::Unread => setback = true,
                _ => must_load = true,
            }
        }
        self.setbacks += u32::from(setback);
        // The function runs only once, and two calls that waited while they held leases could be
        // waiting for each other.
        if (must_load && !is_unleased)
            || self.setbacks >= MOST_SETBACKS
            || Instant::now() >= gives_up
            || (slots.iter()).any(|slot| !slot.is_served() && Load::is_running_for(&slot.name))
        {
            return None;
        }
        match is_unleased {
            true => self.wait_unleased(call, slots, gives_up).await,
            false => Some(self.wait_for_leases(call, slots, stamps, gives_up).await),
        }
    }

    /// Joins the loads that run in this process, or else sleeps until it is time to poll.
    async fn wait_for_leases(
        &mut self,
        call: &Call<'_>,
        slots: &[Slot<'_>],
        stamps: &Stamps,
        mut until: Instant,
    ) -> Vec<(usize, Cached)> {
        let (now, mut is_held, mut loads) = (Instant::now(), false, Vec::new());
        for (place, slot) in slots.iter().enumerate() {
            if let State::Held { token, remaining } = slot.state {
                (until, is_held) = (until.min(now + remaining.min(call.options.lease)), true);
                let lease = stamps.digest(slot.era, &slot.tags).map(|d| (token, d));
                let find = |_| {
                    call.reader
                        .loads
                        .find(&LoadId::new(call, &slot.name, lease))
                };
                loads.extend(lease.and_then(find).map(|load| (place, load)));
            }
        }
        if is_held {
            self.count_wait(call);
        }
        if is_held && loads.is_empty() {
            let poll = (call.began.elapsed() / 4).clamp(POLL_SHORTEST, POLL_LONGEST);
            sleep_until(until.min(now + poll)).await;
        }
        let mut shared = Vec::new();
        for (place, load) in loads {
            shared.extend(self.result(&load, until).await.map(|value| (place, value)));
        }
        shared
    }

    /// With no lease to prove a load fresh, shares only one that began after this call did.
    async fn wait_unleased<'a>(
        &mut self,
        call: &Call<'a>,
        slots: &mut [Slot<'a>],
        gives_up: Instant,
    ) -> Option<Vec<(usize, Cached)>> {
        let overdue = Instant::now() + call.options.lease;
        let mut loads: Vec<(usize, Arc<SharedLoad>)> = Vec::new();
        for (place, slot) in slots.iter_mut().enumerate().filter(|(_, s)| !s.is_served()) {
            match (call.reader.loads).lead(LoadId::new(call, &slot.name, None), overdue) {
                Ok(leader) => slot.leader = Some(leader),
                Err(load) => loads.push((place, load)),
            }
        }
        if slots.iter().any(|slot| slot.leader.is_some()) {
            return None;
        }
        self.count_wait(call);
        let (mut shared, mut setback) = (Vec::new(), false);
        for (place, load) in loads {
            let result = self.result(&load, load.overdue.min(gives_up)).await;
            if load.number >= self.arrived {
                setback |= result.is_none();
                shared.extend(result.map(|value| (place, value)));
            }
        }
        self.setbacks += u32::from(setback);
        Some(shared)
    }

    async fn result(&self, load: &SharedLoad, until: Instant) -> Option<Cached> {
        let result = timeout_at(until, load.result.wait()).await.ok()?;
        result.clone().filter(|row| self.optional || row.is_some())
    }

    fn count_wait(&mut self, call: &Call<'_>) {
        if !std::mem::replace(&mut self.has_waited, true) {
            call.counters(|counters| counters.waited());
        }
    }
}
