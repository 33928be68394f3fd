//! A list of what a cache did, for users' tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{Event, Evicted, Got, Observer};

const MOST_EVENTS: usize = 1_000_000;

type Events = Arc<Mutex<Vec<(Event, String)>>>;

#[derive(Debug, Default)]
pub(super) struct Recorders {
    any: AtomicBool,
    all: Mutex<Vec<Events>>,
}

impl Recorders {
    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub fn record(&self, event: Event, key: &str) {
        if !self.any() {
            return;
        }
        for events in self.all.lock().iter() {
            let mut events = events.lock();
            if events.len() < MOST_EVENTS {
                events.push((event, key.to_owned()));
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Events>)) {
        let mut all = self.all.lock();
        change(&mut all);
        self.any.store(!all.is_empty(), Relaxed);
    }
}

/// The keys that a cache has hit, loaded and evicted since [`record`](crate::Cache::record), in order.
///
/// It keeps the first million events, and stops when dropped.
///
/// ```
/// # #[tokio::main] async fn main() {
/// # use cachekit::{Cache, key};
/// let cache = Cache::memory();
/// let recording = cache.record();
///
/// for id in [1, 1, 2] {
///     cache.entry::<u32>(key!("square:{id}")).or_load(async { id * id }).await;
/// }
/// cache.evict(key!("square:2")).await;
///
/// assert_eq!(recording.hits(), ["square:1"]);
/// assert_eq!(recording.loads(), ["square:1", "square:2"]);
/// assert_eq!(recording.evictions(), ["square:2"]);
/// # }
/// ```
#[derive(Debug)]
pub struct Recording {
    recorders: Arc<Recorders>,
    events: Events,
}

impl Observer {
    pub fn record(&self) -> Recording {
        let (recorders, events) = (self.recorders.clone(), Events::default());
        recorders.change(|all| all.push(events.clone()));
        Recording { recorders, events }
    }
}

impl Recording {
    /// The keys that were served without running their function.
    pub fn hits(&self) -> Vec<String> {
        self.keys(|event| matches!(event, Event::Get(Got::NearHit | Got::Hit | Got::Joined)))
    }

    /// The keys whose function ran.
    pub fn loads(&self) -> Vec<String> {
        self.keys(|event| matches!(event, Event::Load(_)))
    }

    /// The keys that were evicted, double deletes and repeats included. A tag has `#` before it, and
    /// [`clear`](crate::Cache::clear) is `#` alone.
    pub fn evictions(&self) -> Vec<String> {
        self.keys(|event| matches!(event, Event::Evict(how) if how != Evicted::Failed))
    }

    fn keys(&self, wanted: impl Fn(Event) -> bool) -> Vec<String> {
        let events = self.events.lock();
        let matching = events.iter().filter(|(event, _)| wanted(*event));
        matching.map(|(_, key)| key.clone()).collect()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.recorders
            .change(|all| all.retain(|events| !Arc::ptr_eq(events, &self.events)));
    }
}
