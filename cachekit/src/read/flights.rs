//! The loads under way in this process, which other callers may share.

use std::any::TypeId;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::kind::Cached;
use crate::Cache;
use crate::backend::Token;
use crate::protocol::body::Digest;

/// Callers share a load only if all of this is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct FlightId {
    pub name: Bytes,
    pub kind: (TypeId, u32),
    /// What the caller has itself read from the backend, which proves that no write has returned
    /// since the load began. `None` under a fence or in an outage.
    pub voucher: Option<(Token, Digest)>,
}

pub(super) struct Flight {
    /// `None` if the load gave nothing to share.
    pub landing: SetOnce<Option<Cached>>,
    /// For a load that no lease vouches for.
    unvouched: Option<Departure>,
}

#[derive(Clone, Copy)]
pub(super) struct Departure {
    /// Only callers that [arrived](Flights::arrive) at or before this may share the result.
    pub number: u64,
    pub overdue: Instant,
}

#[derive(Default)]
pub(crate) struct Flights {
    under_way: Mutex<HashMap<FlightId, Arc<Flight>>>,
    departures: AtomicU64,
}

impl Flights {
    pub(super) fn arrive(&self) -> u64 {
        self.departures.load(SeqCst)
    }

    pub(super) fn find(&self, id: &FlightId) -> Option<Arc<Flight>> {
        self.under_way.lock().get(id).cloned()
    }
}

impl Cache {
    /// A second load under one token joins the first one's flight: either may end the wait.
    pub(super) fn lead_leased(&self, id: FlightId) -> Pilot {
        let mut under_way = self.inner.flights.under_way.lock();
        let flight = under_way
            .entry(id.clone())
            .or_insert_with(|| Flight::new(None));
        Pilot::new(self, id, flight.clone())
    }

    /// Leads a load that has no lease, unless one is under way and is not overdue.
    pub(super) fn lead_unvouched(
        &self,
        id: FlightId,
        overdue: Instant,
    ) -> Result<Pilot, (Arc<Flight>, Departure)> {
        let flights = &self.inner.flights;
        let mut under_way = flights.under_way.lock();
        if let Some(flight) = under_way.get(&id)
            && let Some(departure) = flight.unvouched
            && departure.overdue > Instant::now()
        {
            return Err((flight.clone(), departure));
        }
        let number = flights.departures.fetch_add(1, SeqCst);
        let flight = Flight::new(Some(Departure { number, overdue }));
        under_way.insert(id.clone(), flight.clone());
        Ok(Pilot::new(self, id, flight))
    }
}

impl Flight {
    fn new(unvouched: Option<Departure>) -> Arc<Self> {
        let landing = SetOnce::new();
        Arc::new(Self { landing, unvouched })
    }
}

/// Ends its flight when dropped, with nothing to share unless it has landed.
pub(super) struct Pilot {
    cache: Cache,
    id: Option<FlightId>,
    flight: Arc<Flight>,
}

impl Pilot {
    fn new(cache: &Cache, id: FlightId, flight: Arc<Flight>) -> Self {
        Self {
            cache: cache.clone(),
            id: Some(id),
            flight,
        }
    }

    /// Calls `share` only if somebody is waiting.
    pub fn land(mut self, share: impl FnOnce() -> Cached) {
        if self.close() {
            _ = self.flight.landing.set(Some(share()));
        }
    }

    /// Takes no more passengers. Returns whether there are any.
    fn close(&mut self) -> bool {
        if let Some(id) = self.id.take() {
            let mut under_way = self.cache.inner.flights.under_way.lock();
            if under_way
                .get(&id)
                .is_some_and(|listed| Arc::ptr_eq(listed, &self.flight))
            {
                under_way.remove(&id);
            }
            // A large batch must not leave a large table behind.
            if under_way.is_empty() {
                under_way.shrink_to(1024);
            }
        }
        Arc::strong_count(&self.flight) > 1
    }
}

impl Drop for Pilot {
    fn drop(&mut self) {
        if self.close() {
            _ = self.flight.landing.set(None);
        }
    }
}
