//! The near cache: decoded values in this process, kept honest by the backend's change reports.
//!
//! A value is served only while the backend has confirmed, within the last window, that every
//! earlier change has been reported. Writers wait one window between fencing and releasing, so by
//! the time a write returns, each instance has either heard of it or stopped serving.

mod settings;
mod store;

use std::any::TypeId;
use std::hash::BuildHasher;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Version;
use crate::backend::Watcher;
use crate::namespace::{Namespace, Role};
use crate::observe::TemplateCounters;
use crate::read::{Cached, is_loading};
use settings::Freshness;
pub(crate) use settings::LONGEST_WINDOW;
pub use settings::NearCache;
use store::Store;

/// Counters of changes, shared among keys by hash. A collision costs one read of the backend.
const STRIPES: usize = 1 << 13;

/// Nanoseconds since the near cache was made.
type Nanos = u64;

pub(crate) struct Near {
    freshness: Freshness,
    window: Nanos,
    namespace: Namespace,
    origin: Instant,
    store: Store,
    /// Values may be served until then.
    confirmed_until: AtomicU64,
    /// The first hit after this asks for a new confirmation.
    ask_after: AtomicU64,
    asking: Notify,
    closed: AtomicBool,
    resets: AtomicU64,
    entry_changes: Box<[AtomicU64]>,
    tag_changes: Box<[AtomicU64]>,
    hasher: foldhash::fast::RandomState,
}

/// The counts of changes from before a read, which show whether its answer still holds.
pub(crate) struct Ticket {
    taken: Instant,
    resets: u64,
    entry: (usize, u64),
    tags: SmallVec<[(usize, u64); 1]>,
}

/// A decoded value, and what to report when it is served.
pub(crate) struct NearValue {
    pub kind: (TypeId, u32),
    pub value: Cached,
    pub version: Option<Version>,
    pub counters: Arc<TemplateCounters>,
}

struct Item {
    held: NearValue,
    expires: Nanos,
    resets: u64,
    tags: SmallVec<[(usize, u64); 1]>,
    used: AtomicBool,
}

impl Near {
    pub fn new(settings: NearCache, namespace: Namespace) -> Self {
        let stripes = || (0..STRIPES).map(|_| AtomicU64::new(0)).collect();
        Self {
            freshness: settings.freshness,
            window: nanos(settings.window),
            namespace,
            origin: Instant::now(),
            store: Store::new(settings.capacity),
            confirmed_until: AtomicU64::new(0),
            ask_after: AtomicU64::new(0),
            asking: Notify::new(),
            closed: AtomicBool::new(false),
            resets: AtomicU64::new(0),
            entry_changes: stripes(),
            tag_changes: stripes(),
            hasher: Default::default(),
        }
    }

    /// Frees the values now, since a shared backend may hold on to its watcher.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.store.clear();
    }

    /// The time that writers must wait for this near cache.
    pub fn strict_window(&self) -> Option<Duration> {
        (self.freshness == Freshness::Strict).then(|| Duration::from_nanos(self.window))
    }

    /// Calls `serve` with the value at `key`, if one of this type and schema may be served.
    #[inline]
    pub fn get<T>(
        &self,
        key: &str,
        kind: (TypeId, u32),
        serve: impl FnOnce(&NearValue) -> Option<T>,
    ) -> Option<T> {
        // A load would store what it computes from a stale value for far longer than the bound.
        if self.freshness == Freshness::Relaxed && is_loading() {
            return None;
        }
        // Before the look-up, so that the changes it vouches for have been applied.
        let now = self.confirmed_now()?;
        self.store.with(key, |item| {
            if item.held.kind != kind || !self.is_current(item, now) {
                return None;
            }
            store::mark_used(item);
            serve(&item.held)
        })
    }

    #[inline]
    fn confirmed_now(&self) -> Option<Nanos> {
        let now = self.time(Instant::now());
        if now >= self.ask_after.load(SeqCst) {
            self.ask(now);
        }
        (now < self.confirmed_until.load(SeqCst)).then_some(now)
    }

    #[cold]
    fn ask(&self, now: Nanos) {
        self.ask_after.fetch_max(now + self.window / 2, SeqCst);
        self.asking.notify_one();
    }

    #[inline]
    fn is_current(&self, item: &Item, now: Nanos) -> bool {
        let unchanged =
            |&(stripe, count): &(usize, u64)| self.tag_changes[stripe].load(SeqCst) == count;
        now < item.expires
            && item.resets == self.resets.load(SeqCst)
            && item.tags.iter().all(unchanged)
    }

    /// To be taken before the read of `name` and its `tags` is sent.
    pub fn ticket<'t>(
        &self,
        now: Instant,
        name: &[u8],
        tags: impl Iterator<Item = &'t [u8]>,
    ) -> Ticket {
        let count = |changes: &[AtomicU64], name: &[u8]| {
            let stripe = self.stripe(name);
            (stripe, changes[stripe].load(SeqCst))
        };
        Ticket {
            taken: now,
            resets: self.resets.load(SeqCst),
            entry: count(&self.entry_changes, name),
            tags: tags.map(|tag| count(&self.tag_changes, tag)).collect(),
        }
    }

    /// Keeps a value that was read under `ticket`, unless its key has changed since.
    pub fn admit(
        &self,
        ticket: Ticket,
        key: &str,
        held: NearValue,
        payload: &[u8],
        life: Duration,
    ) {
        let weight = (key.len() + crate::value::decoded_size(payload)) as u64;
        let item = Item {
            held,
            expires: self.time(ticket.taken).saturating_add(nanos(life)),
            resets: ticket.resets,
            tags: ticket.tags,
            used: AtomicBool::new(false),
        };
        let (stripe, count) = ticket.entry;
        let now = self.time(ticket.taken);
        self.store.insert_if(
            || self.entry_changes[stripe].load(SeqCst) == count,
            (key, item, weight),
            |item| self.is_current(item, now),
        );
    }

    fn stripe(&self, name: &[u8]) -> usize {
        self.hasher.hash_one(name) as usize % STRIPES
    }

    #[inline]
    fn time(&self, instant: Instant) -> Nanos {
        nanos(instant.saturating_duration_since(self.origin))
    }
}

impl Watcher for Near {
    fn changed(&self, name: &[u8]) {
        match self.namespace.role(name) {
            Some(Role::Entry(key)) => {
                // Counted first: an insert then either sees the count or precedes the removal.
                self.entry_changes[self.stripe(name)].fetch_add(1, SeqCst);
                self.store.remove(key);
            }
            Some(Role::Tag) => {
                self.tag_changes[self.stripe(name)].fetch_add(1, SeqCst);
            }
            Some(Role::Shared) => self.reset(),
            None => {}
        }
    }

    fn reset(&self) {
        self.resets.fetch_add(1, SeqCst);
    }

    fn confirm(&self, asked: Instant) {
        let asked = self.time(asked);
        self.ask_after.fetch_max(asked + self.window / 2, SeqCst);
        self.confirmed_until.fetch_max(asked + self.window, SeqCst);
    }

    fn wants_confirmation(&self) -> Pin<Box<dyn Future<Output = ()> + Send + '_>> {
        Box::pin(self.asking.notified())
    }

    fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }
}

#[inline]
fn nanos(duration: Duration) -> Nanos {
    duration
        .as_secs()
        .saturating_mul(1_000_000_000)
        .saturating_add(duration.subsec_nanos().into())
}
