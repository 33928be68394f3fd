//! Waiting for other callers' loads, and knowing when to stop.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::enclosure::encloses;
use super::flights::{Departure, Flight, FlightId};
use super::lookup::{Lookup, Status};
use crate::backend::Token;
use crate::observe::Got;
use crate::protocol::body::Digest;

/// No caller waits longer than this many lease terms in all.
const MOST_TERMS: u32 = 3;
/// After this many loads that left it nothing, a caller runs the function itself. Errors cannot be
/// shared, so a herd would otherwise take its turns one at a time.
const MOST_SETBACKS: u32 = 3;

/// Another instance's load is polled at a quarter of the time waited so far, within these bounds.
const POLL_SHORTEST: Duration = Duration::from_millis(1);
const POLL_LONGEST: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Waiting {
    setbacks: u32,
    counted: bool,
}

impl Lookup<'_> {
    /// Waits for the loads of others, and leaves unread the keys that are worth another look.
    ///
    /// A call that must run its body does not wait: the body runs only once, and two calls that
    /// waited while they held leases could be waiting for each other.
    pub async fn wait(&mut self, waiting: &mut Waiting) {
        let is_unvouched = |place: usize| matches!(self.items[place].status, Status::Unvouched(_));
        if self.missing().all(is_unvouched) {
            return self.share_unvouched(waiting).await;
        }
        let must_load = self.any(|s| {
            matches!(
                s,
                Status::Leased(_) | Status::Unvouched(_) | Status::Apart(_)
            )
        });
        waiting.setbacks += u32::from(self.has_setback());
        if must_load || !self.may_wait(waiting) {
            return self.give_up(|| Status::Apart(Got::Miss));
        }
        self.wait_for_leases(waiting).await;
        for item in &mut self.items {
            if matches!(item.status, Status::Held { .. }) {
                item.status = Status::Unread;
            }
        }
    }

    /// Joins the loads that run in this process, or else sleeps until it is time to poll.
    async fn wait_for_leases(&mut self, waiting: &mut Waiting) {
        let now = Instant::now();
        let (mut until, mut is_held, mut flights) = (self.patience_ends(), false, Vec::new());
        for (place, item) in self.items.iter().enumerate() {
            if let Status::Held { token, remaining } = item.status {
                (until, is_held) = (until.min(now + remaining.min(self.settings.lease)), true);
                let id = self.flight_id(place, token);
                let flight = id.and_then(|id| self.cache.inner.flights.find(&id));
                flights.extend(flight.map(|flight| (place, flight)));
            }
        }
        if !is_held {
            return;
        }
        self.count_wait(waiting);
        if flights.is_empty() {
            let poll = (self.began.elapsed() / 4).clamp(POLL_SHORTEST, POLL_LONGEST);
            sleep_until(until.min(now + poll)).await;
        }
        for (place, flight) in flights {
            self.join(place, &flight, until).await;
        }
    }

    /// With no lease to vouch for a load, shares only one that begins after this call did.
    async fn share_unvouched(&mut self, waiting: &mut Waiting) {
        while !self.is_complete() && self.may_wait(waiting) {
            let Some(flights) = self.lead_or_find_unvouched() else {
                return;
            };
            self.count_wait(waiting);
            let mut setback = false;
            for (place, flight, departure) in flights {
                let until = departure.overdue.min(self.patience_ends());
                if departure.number < self.arrived {
                    _ = timeout_at(until, flight.landing.wait()).await;
                } else {
                    setback |= !self.join(place, &flight, until).await;
                }
            }
            waiting.setbacks += u32::from(setback);
        }
    }

    /// The loads to wait for, or `None` if some key had none, and this call now leads it.
    fn lead_or_find_unvouched(&mut self) -> Option<Vec<(usize, Arc<Flight>, Departure)>> {
        let overdue = Instant::now() + self.settings.lease;
        let (mut flights, mut leads) = (Vec::new(), false);
        for place in self.missing().collect::<Vec<_>>() {
            match self
                .cache
                .lead_unvouched(self.flight_of(place, None), overdue)
            {
                Ok(pilot) => (self.items[place].extra().pilot, leads) = (Some(pilot), true),
                Err((flight, departure)) => flights.push((place, flight, departure)),
            }
        }
        (!leads).then_some(flights)
    }

    /// Returns whether the flight gave a value.
    async fn join(&mut self, place: usize, flight: &Flight, until: Instant) -> bool {
        match timeout_at(until, flight.landing.wait()).await {
            Ok(Some(value)) if self.accepts(value.is_none()) => {
                let version = value.as_deref().and_then(|value| self.kind.version(value));
                self.serve(place, value.clone(), version, Got::Joined);
                true
            }
            _ => false,
        }
    }

    /// Whether a lease that this call waited for, or a value that it saw, has given way to another.
    fn has_setback(&mut self) -> bool {
        let mut setback = false;
        for item in &mut self.items {
            setback |= match item.status {
                Status::Held { token, .. } => item
                    .extra()
                    .awaited
                    .replace(token)
                    .is_some_and(|last| last != token),
                Status::Unread => true,
                _ => false,
            };
        }
        setback
    }

    fn may_wait(&self, waiting: &Waiting) -> bool {
        waiting.setbacks < MOST_SETBACKS
            && Instant::now() < self.patience_ends()
            && !self
                .missing()
                .any(|place| encloses(&self.items[place].name))
    }

    fn patience_ends(&self) -> Instant {
        self.began + self.settings.lease * MOST_TERMS
    }

    fn count_wait(&self, waiting: &mut Waiting) {
        if !std::mem::replace(&mut waiting.counted, true) {
            self.counters(|counters| counters.waited());
        }
    }

    /// `None` if the key's tags have no stamps, in which case nothing vouches for a load.
    pub fn flight_id(&self, place: usize, token: Token) -> Option<FlightId> {
        let item = &self.items[place];
        let digest = self.stamps.digest(item.era, &item.tags)?;
        Some(self.flight_of(place, Some((token, digest))))
    }

    fn flight_of(&self, place: usize, voucher: Option<(Token, Digest)>) -> FlightId {
        FlightId {
            name: self.items[place].name.clone(),
            kind: (self.kind.id(), self.settings.schema),
            voucher,
        }
    }
}
