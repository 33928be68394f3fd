//! The near cache: decoded values in this process, served while the keys that they rest on stay
//! unchanged.
//!
//! `heat` picks the entries to keep, and `store` keeps them. Each rests on `holds`, which the
//! `holder` task records in the backend and has it track. A value is served only while the `window`
//! is open. A writer waits until each holder of its keys has dropped them or has stopped serving.

mod dropped;
mod heat;
mod holder;
mod holds;
mod store;
mod window;

use std::any::TypeId;
use std::hash::BuildHasher;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::backend::{Millis, Watcher};
use crate::client::Client;
use crate::context::Load;
use crate::erased::Kept;
use crate::namespace::Namespace;
use crate::observe::{Observer, TemplateCounters};
use crate::protocol::body::Variant;
use crate::settings::{Freshness, NearCache};
use crate::sources::Sources;
use crate::version::Version;
use dropped::Dropped;
use heat::Heat;
use holder::{News, TaskState};
use holds::{Basis, Holds};
use store::Store;
use window::{Nanos, Window, nanos};

/// What one item costs beyond its key, its value and its holds.
const ITEM_OVERHEAD: usize = 320;
/// What one hold costs beyond its key.
const HOLD_OVERHEAD: usize = 160;

pub(crate) struct Near {
    freshness: Freshness,
    window: Window,
    store: Store,
    has_siblings: AtomicBool,
    hasher: foldhash::fast::RandomState,
    holds: Holds,
    /// Absent if every entry is worth keeping.
    heat: Option<Box<Heat>>,
    dropped: Dropped,
    task: Mutex<TaskState>,
    namespace: Namespace,
    observer: Arc<Observer>,
    /// Weak, since the client holds this as its watcher.
    client: OnceLock<Weak<Client>>,
    this: Weak<Self>,
    closed: AtomicBool,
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
        (schema, names_dependencies): (u32, bool),
        variant: Variant,
        tags: impl Iterator<Item = &'t str>,
    ) -> Self {
        // A sum, so that the order of the tags does not matter.
        let add = |sum: u64, tag: &str| sum.wrapping_add(xxh3_64(tag.as_bytes()));
        let tags = tags.fold(u64::from(names_dependencies), add);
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
    basis: Basis,
    used: AtomicBool,
}

impl Near {
    /// `None` if `settings` turn it off.
    pub fn new(
        settings: NearCache,
        namespace: &Namespace,
        observer: &Arc<Observer>,
    ) -> Option<Arc<Self>> {
        let (freshness, capacity) = (settings.freshness, settings.capacity);
        let new = |this: &Weak<Self>| Self {
            freshness,
            window: Window::new(settings),
            store: Store::new(capacity),
            has_siblings: AtomicBool::new(false),
            hasher: Default::default(),
            holds: Holds::new(freshness == Freshness::Strict),
            heat: (freshness != Freshness::Immediate).then(|| Heat::new(capacity).into()),
            dropped: Dropped::new(),
            task: Mutex::default(),
            namespace: namespace.clone(),
            observer: observer.clone(),
            client: OnceLock::new(),
            this: this.clone(),
            closed: AtomicBool::new(false),
        };
        (freshness != Freshness::Off).then(|| Arc::new_cyclic(new))
    }

    pub fn connect(&self, client: &Arc<Client>) {
        _ = self.client.set(Arc::downgrade(client));
    }

    /// Its name in the table of holders and its window, if it is strict.
    pub fn as_holder(&self) -> Option<(u64, Duration)> {
        (self.freshness == Freshness::Strict).then(|| (self.holds.holder(), self.window.length()))
    }

    /// Frees the values now, since a shared backend may hold on to its watcher.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.holds.reset();
        self.store.clear();
    }

    pub fn drop_values(&self, value_type: TypeId) {
        (self.store).remove_if(|item| item.held.expected.value_type == value_type);
    }

    /// Calls `serve` with the value at `key`, if it is what the reader expects and may be served.
    #[inline]
    pub fn get<T>(
        &self,
        key: &str,
        expected: Expected,
        mut serve: impl FnMut(&NearValue) -> Option<T>,
    ) -> Option<T> {
        // A load would store what it computes from a stale value for far longer than the bound.
        if self.freshness == Freshness::Relaxed && Load::with_current(|_| ()).is_some() {
            return None;
        }
        self.find(key, expected, |item| {
            // Before the holds, so that every confirmed change has been applied to them.
            let now = self.window.now_if_open(|| self.wake(News::Serving))?;
            if now >= item.expires || !self.holds.are_live(&item.basis) {
                return None;
            }
            store::mark_used(item);
            serve(&item.held)
        })
    }

    #[inline]
    fn find<T>(
        &self,
        key: &str,
        expected: Expected,
        mut read: impl FnMut(&Item) -> Option<T>,
    ) -> Option<T> {
        let mut variant = 0;
        // A loop, so that `read` has one caller and is inlined.
        loop {
            let read = |item: &Item| (item.held.expected == expected).then(|| read(item))?;
            let found = self.store.with(key, variant, read);
            if found.is_some() || variant != 0 || !self.has_siblings.load(Relaxed) {
                return found;
            }
            variant = self.sibling_variant(expected);
        }
    }

    fn sibling_variant(&self, expected: Expected) -> u64 {
        self.hasher.hash_one(expected) | 1
    }

    /// Counts a hit in the backend on a value of this time of writing, age and size, and says
    /// whether its entry is worth keeping.
    pub fn is_hot(
        &self,
        entry: impl FnOnce() -> u64,
        written: (Millis, Duration),
        size: usize,
    ) -> bool {
        let weight = (size + ITEM_OVERHEAD + HOLD_OVERHEAD) as u64;
        self.store.has_room_for(weight)
            && (self.heat.as_ref()).is_none_or(|heat| {
                heat.count(entry, written, weight) && !self.task.lock().is_paused()
            })
    }

    /// False if it has the value, even if that may not be served just now.
    pub fn lacks(&self, key: &str, expected: Expected) -> bool {
        let now = self.window.now();
        let alive = |item: &Item| item.is_alive(now).then_some(());
        self.find(key, expected, alive).is_none()
    }

    /// Keeps a value of `size` bytes for `life`. It is served once the backend has confirmed that
    /// each key of its `basis` is still at that generation.
    pub fn admit(
        &self,
        (key, is_sibling): (&str, bool),
        (held, size): (NearValue, usize),
        basis: &[(Bytes, u64)],
        life: Duration,
    ) -> Option<()> {
        // The first key is the namespace's stamp, which all values share.
        let holds = basis
            .iter()
            .skip(1)
            .map(|(name, _)| name.len() + HOLD_OVERHEAD);
        let weight = (ITEM_OVERHEAD + key.len() + size + holds.sum::<usize>()) as u64;
        (!life.is_zero() && self.store.has_room_for(weight)).then_some(())?;
        let mut variant = 0;
        if is_sibling {
            self.has_siblings.store(true, Relaxed);
            variant = self.sibling_variant(held.expected);
        }
        let now = self.window.now();
        let item = Item {
            held,
            expires: now.saturating_add(nanos(life)),
            basis: self.holds.hold(basis)?,
            used: AtomicBool::new(false),
        };
        (self.store).insert((key, variant, item, weight), |item| item.is_alive(now));
        if self.freshness != Freshness::Immediate {
            self.wake(News::Admitted);
        }
        Some(())
    }

    /// Hears of this instance's own write at once, ahead of the backend's report.
    pub fn wrote(&self, name: &[u8]) {
        if self.holds.end(name) {
            self.wake(News::DroppedForOwnWrite);
        }
    }

    /// For how much longer a writer of `name` may be waiting for this near cache.
    pub fn is_awaited_for(&self, name: &[u8]) -> Duration {
        let left = (self.dropped.awaited_until(name)).saturating_sub(self.window.now());
        Duration::from_nanos(left).min(self.window.length())
    }

    /// Whether the caller is to run [`Self::track_now`].
    #[inline]
    pub fn must_track_now(&self) -> bool {
        self.freshness == Freshness::Immediate && self.holds.has_changes()
    }
}

impl Item {
    fn is_alive(&self, now: Nanos) -> bool {
        now < self.expires && !self.basis.has_ended()
    }
}

impl Watcher for Near {
    fn changed(&self, name: &[u8]) {
        if name == self.namespace.window {
            self.window.forget_record();
        } else if self.holds.end(name) {
            self.dropped.note(name, self.window.now());
            self.wake(News::Dropped);
        }
    }

    fn reset(&self) {
        self.holds.reset();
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
