//! The near cache: decoded values in this process, dropped when the backend reports a change.
//!
//! A value is served only while the backend has confirmed, within the last window, that every
//! earlier change has been reported. Writers wait one window between fencing and releasing, so by
//! the time a write returns, each instance has either heard of it or stopped serving.

mod store;
mod window;

use std::any::TypeId;
use std::hash::BuildHasher;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::backend::Watcher;
use crate::context::Load;
use crate::erased::Kept;
use crate::namespace::{KeyKind, Namespace};
use crate::observe::TemplateCounters;
use crate::protocol::body::Variant;
use crate::settings::{Freshness, NearCache};
use crate::sources::Sources;
use crate::version::Version;
use store::Store;
use window::{Nanos, Window, nanos};

/// Counters of changes, shared among keys by hash. A collision costs one read of the backend.
const STRIPES: usize = 1 << 14;

pub(crate) struct Near {
    freshness: Freshness,
    pub window: Window,
    namespace: Namespace,
    store: Store,
    closed: AtomicBool,
    resets: AtomicU64,
    /// Those of entries, then those of tags, which change far less often.
    changes: Box<[AtomicU64]>,
    has_siblings: AtomicBool,
    hasher: foldhash::fast::RandomState,
}

/// The counts of changes from before a read, which show whether its answer still holds.
pub(crate) struct Ticket {
    taken: Instant,
    resets: u64,
    entry: Change,
    /// Those of its tags and dependencies.
    others: SmallVec<[Change; 1]>,
    is_sibling: bool,
}

/// A counter of changes, and its count.
pub(crate) type Change = (usize, u64);

impl Ticket {
    pub fn add(&mut self, change: Change) {
        self.others.push(change);
    }

    /// Keeps the value beside those of the key's other variants.
    pub fn for_sibling(&mut self) {
        self.is_sibling = true;
        self.add(self.entry);
    }
}

/// What a reader expects at a key. A value that another kind of reader put there is a miss.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Expected {
    value_type: TypeId,
    schema: u32,
    tags: u64,
    variant: Variant,
}

impl Expected {
    #[inline]
    pub fn new<'t>(
        value_type: TypeId,
        (schema, has_result_tags): (u32, bool),
        variant: Variant,
        tags: impl Iterator<Item = &'t str>,
    ) -> Self {
        // A sum, so that the order of the tags does not matter.
        let add = |sum: u64, tag: &str| sum.wrapping_add(xxh3_64(tag.as_bytes()));
        let tags = tags.fold(u64::from(has_result_tags), add);
        Self {
            value_type,
            schema,
            tags,
            variant,
        }
    }
}

/// A value, and what to report when it is served.
pub(crate) struct NearValue {
    pub expected: Expected,
    pub value: Kept,
    pub version: Option<Version>,
    pub sources: Arc<Sources>,
    pub counters: Arc<TemplateCounters>,
}

struct Item {
    held: NearValue,
    expires: Nanos,
    resets: u64,
    others: SmallVec<[Change; 1]>,
    used: AtomicBool,
}

impl Near {
    pub fn new(settings: NearCache, namespace: Namespace) -> Self {
        Self {
            freshness: settings.freshness,
            window: Window::new(settings),
            namespace,
            store: Store::new(settings.capacity),
            closed: AtomicBool::new(false),
            resets: AtomicU64::new(0),
            changes: (0..2 * STRIPES).map(|_| AtomicU64::new(0)).collect(),
            has_siblings: AtomicBool::new(false),
            hasher: Default::default(),
        }
    }

    /// Frees the values now, since a shared backend may hold on to its watcher.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.store.clear();
    }

    /// Calls `serve` with the value at `key`, if it is what the reader expects and may be served.
    #[inline]
    pub fn get<T>(
        &self,
        key: &str,
        expected: Expected,
        serve: impl Fn(&NearValue) -> Option<T>,
    ) -> Option<T> {
        // A load would store what it computes from a stale value for far longer than the bound.
        if self.freshness == Freshness::Relaxed && Load::with_current(|_| ()).is_some() {
            return None;
        }
        // Before the look-up, so that every confirmed change has been applied to the store.
        let now = self.window.now_if_open()?;
        let read = |item: &Item| {
            if item.held.expected != expected || !self.is_current(item, now) {
                return None;
            }
            store::mark_used(item);
            serve(&item.held)
        };
        self.store.with(key, 0, read).or_else(|| {
            let has_siblings = self.has_siblings.load(Relaxed);
            has_siblings.then(|| self.store.with(key, self.hasher.hash_one(expected), read))?
        })
    }

    #[inline]
    fn is_current(&self, item: &Item, now: Nanos) -> bool {
        now < item.expires
            && item.resets == self.resets.load(SeqCst)
            && item.others.iter().all(|change| self.is_unchanged(*change))
    }

    #[inline]
    fn is_unchanged(&self, (stripe, count): Change) -> bool {
        self.changes[stripe].load(SeqCst) == count
    }

    /// To be taken before the read of `name` and its `tags` is sent.
    pub fn ticket<'t>(
        &self,
        now: Instant,
        name: &[u8],
        tags: impl Iterator<Item = &'t [u8]>,
    ) -> Ticket {
        Ticket {
            taken: now,
            resets: self.resets.load(SeqCst),
            entry: self.change_of(name),
            others: tags.map(|tag| self.change_of(tag)).collect(),
            is_sibling: false,
        }
    }

    /// To be taken before the read of `name` is sent.
    pub fn change_of(&self, name: &[u8]) -> Change {
        let stripe = self.stripe(name);
        (stripe, self.changes[stripe].load(SeqCst))
    }

    /// Keeps a value that was read under `ticket`, unless its key has changed since.
    pub fn admit(&self, ticket: Ticket, key: &str, held: NearValue, size: usize, life: Duration) {
        if life.is_zero() {
            return;
        }
        let mut variant = 0;
        if ticket.is_sibling {
            self.has_siblings.store(true, Relaxed);
            variant = self.hasher.hash_one(held.expected);
        }
        let weight = (key.len() + size + ticket.others.capacity() * size_of::<Change>()) as u64;
        let now = self.window.time(ticket.taken);
        let item = Item {
            held,
            expires: now.saturating_add(nanos(life)),
            resets: ticket.resets,
            others: ticket.others,
            used: AtomicBool::new(false),
        };
        self.store.insert_if(
            || self.is_unchanged(ticket.entry),
            (key, variant, item, weight),
            |item| self.is_current(item, now),
        );
    }

    fn stripe(&self, name: &[u8]) -> usize {
        self.hasher.hash_one(name) as usize % STRIPES
            + usize::from(self.namespace.is_tag(name)) * STRIPES
    }
}

impl Watcher for Near {
    fn changed(&self, name: &[u8]) {
        match self.namespace.kind_of(name) {
            Some(KeyKind::Entry(key)) => {
                // Counted first: an insert then either sees the count or precedes the removal.
                self.changes[self.stripe(name)].fetch_add(1, SeqCst);
                self.store.remove(key);
            }
            Some(KeyKind::Tag) => {
                self.changes[self.stripe(name)].fetch_add(1, SeqCst);
            }
            Some(KeyKind::Namespace) => self.reset(),
            Some(KeyKind::Window) => self.window.forget_record(),
            None => {}
        }
    }

    fn reset(&self) {
        self.resets.fetch_add(1, SeqCst);
        self.window.forget_record();
    }

    fn confirm(&self, asked: Instant) {
        self.window.confirm(asked);
    }

    fn wants_confirmation(&self) -> Pin<Box<dyn Future<Output = ()> + Send + '_>> {
        Box::pin(self.window.asking.notified())
    }

    fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }
}
