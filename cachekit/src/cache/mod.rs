//! The facade: [`Cache`] and its builders. Each method hands over to one of the parts.

mod background;
mod builder;
mod default;
mod entries;
mod entry;
mod observing;

use std::any::TypeId;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use futures_util::future::join;

use crate::backend::{Backend, BackendError};
use crate::commit::UnitOfWork;
use crate::erased::Cached;
use crate::evict::{Eviction, Evictor, SHUTDOWN_LIMIT};
use crate::key::Key;
use crate::memory::MemoryBackend;
use crate::near::Expected;
use crate::protocol::body::Variant;
use crate::read::Reader;
use crate::returned::Returned;
use crate::value::Value;
use crate::version::Version;
use crate::write::{Put, Write, hand_to_transactions};
pub use builder::CacheBuilder;
pub use default::in_this_load;
pub use entries::{Entries, Many};
pub use entry::Entry;

/// A cache: a backend, a namespace in it, and the policy that keeps its entries fresh.
///
/// Clones are cheap and share everything. Its methods need a tokio runtime with timers.
///
/// ```
/// # #[tokio::main] async fn main() {
/// use cachekit::{Cache, key};
///
/// let cache = Cache::memory();
/// let id = 42;
/// let name = cache.entry::<String>(key!("product:{id}")).or_load(async { "kettle".to_owned() });
/// assert_eq!(name.await, "kettle");
///
/// cache.evict(key!("product:{id}")).await;
/// assert_eq!(cache.get::<String>(key!("product:{id}")).await, None);
/// # }
/// ```
#[derive(Clone)]
pub struct Cache {
    /// It holds the other parts.
    reader: Arc<Reader>,
}

impl Cache {
    /// Starts to configure a cache over `backend`.
    pub fn builder(backend: impl Backend) -> CacheBuilder {
        CacheBuilder::new(backend)
    }

    /// A cache in this process's memory, with default settings. See [`MemoryBackend`].
    pub fn memory() -> Self {
        Self::builder(MemoryBackend::new()).build()
    }

    /// A cache that stores nothing: every call runs its function.
    pub fn disabled() -> Self {
        let builder = Self::builder(MemoryBackend::with_capacity(0));
        builder.disabled().build()
    }

    /// The namespace, as it was given to the builder.
    pub fn namespace(&self) -> &str {
        &self.reader.namespace.label
    }

    /// False for [`Cache::disabled`].
    pub fn is_enabled(&self) -> bool {
        self.reader.settings.enabled
    }

    /// The entry at `key`, whose values have type `V`: the plain form of `#[cached]`.
    pub fn entry<V: Value>(&self, key: Key) -> Entry<V> {
        Entry::new(self, key)
    }

    /// The value at `key`, if one of this type is cached with no tags and no `schema`.
    pub async fn get<V: Value>(&self, key: Key) -> Option<V> {
        self.entry(key).get().await
    }

    /// The entries of `ids`, shared with readers of one key: the plain form of a batch.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # use std::collections::HashMap;
    /// # use cachekit::{Cache, key};
    /// # let cache = Cache::memory();
    /// cache.entry::<u32>(key!("square:2")).or_load(async { 4 }).await;
    ///
    /// let squares: HashMap<u32, u32> = cache
    ///     .entries([1, 2, 3], |id| key!("square:{id}"))
    ///     .or_load(|missing| async move {
    ///         assert_eq!(missing, [1, 3]);
    ///         missing.into_iter().map(|id| (id, id * id)).collect()
    ///     })
    ///     .await;
    /// assert_eq!(squares, HashMap::from([(1, 1), (2, 4), (3, 9)]));
    /// # }
    /// ```
    pub fn entries<Id, V: Value>(
        &self,
        ids: impl IntoIterator<Item = Id>,
        key: impl FnMut(&Id) -> Key,
    ) -> Entries<Id, V> {
        Entry::new(self, Many::new(ids.into_iter(), key))
    }

    /// Prepares a write that evicts: the plain form of `#[evicts]`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # use cachekit::{Cache, key};
    /// # async fn update_price(id: u32) -> std::io::Result<u64> { Ok(8) }
    /// # let (cache, id) = (Cache::memory(), 42);
    /// let write = cache.write::<u64>(key!("product:{id}")).version(|version| *version);
    /// write.run(update_price(id)).await?;
    /// # Ok(()) }
    /// ```
    pub fn write<'a, V>(&self, eviction: impl Into<Eviction>) -> Write<'a, V> {
        Write::new(self.evictor().clone(), eviction.into())
    }

    /// Caches `value` unless its key has seen a newer version or is being written.
    ///
    /// An equal version replaces the value. This is fresh only if every writer of the key gives a
    /// version.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # use cachekit::{Cache, Put, key};
    /// # let cache = Cache::memory();
    /// assert_eq!(cache.put_if_newer(key!("price"), &900, 8).await, Put::Stored);
    /// assert_eq!(cache.put_if_newer(key!("price"), &1000, 7).await, Put::Older);
    /// assert_eq!(cache.get(key!("price")).await, Some(900));
    /// # }
    /// ```
    pub async fn put_if_newer<V: Value>(
        &self,
        key: Key,
        value: &V,
        version: impl Into<Version>,
    ) -> Put {
        self.entry(key).put_if_newer(value, version).await
    }

    /// Evicts a key, or all that an [`Eviction`] names. Loads under way are not stored.
    ///
    /// If the backend fails, or this future is dropped, the eviction is retried until it lands.
    /// Around your own writes prefer [`Cache::write`], which also covers a crash.
    pub async fn evict(&self, eviction: impl Into<Eviction>) {
        let eviction = (self.evictor().clone(), eviction.into());
        if let Some((evictor, eviction)) = hand_to_transactions(eviction).await {
            evictor.evict(eviction).await;
        }
    }

    /// Evicts every entry that carries `tag`, at the same cost however many there are.
    pub async fn evict_tag(&self, tag: Key) {
        self.evict(Eviction::new().tag(tag)).await;
    }

    /// Evicts every entry in the namespace, at the same cost however many there are.
    pub async fn clear(&self) {
        self.evict(Eviction::new().all()).await;
    }

    /// Evicts, and says whether the backend confirmed it. For callers with a retry of their own.
    ///
    /// # Errors
    ///
    /// If the backend fails. Some of the evictions may have landed; none is retried.
    pub async fn try_evict(
        &self,
        evictions: impl IntoIterator<Item = Eviction>,
    ) -> Result<(), BackendError> {
        self.evictor().try_evict(evictions).await
    }

    /// Waits for fills, commits under way, retries and double deletes. Call it before the process
    /// exits.
    ///
    /// A double delete that is more than 2 s away is brought forward. After 5 s it gives up and
    /// logs an error; [`Stats::evictions_pending`](crate::Stats::evictions_pending) then says how
    /// many evictions are left. The cache stays usable.
    pub async fn shutdown(&self) {
        let fills = &self.reader.fills;
        let fills = fills.wait(fills.all(), SHUTDOWN_LIMIT);
        join(fills, self.evictor().shutdown()).await;
    }

    /// How `#[cached]` starts: with a near hit, or else with the entry.
    #[doc(hidden)]
    #[inline]
    pub fn begin<V: Value, R: Returned<V>>(
        &self,
        key: &Key,
        tags: &[Key],
        (schema, names_dependencies): (u32, bool),
        near: bool,
        variant: Variant,
    ) -> ControlFlow<R, Entry<V>> {
        let audited = self.reader.picks_for_audit();
        let expected = || {
            Expected::new(
                TypeId::of::<V>(),
                (schema, names_dependencies),
                variant,
                tags.iter().map(Key::as_str),
            )
        };
        let mut hit = None;
        let take = |row: &Cached| {
            hit = R::join(row.as_deref().and_then(|v| v.downcast_ref()).cloned());
        };
        if near && !audited {
            (self.reader).near_hit(key.as_str(), (expected, R::OPTIONAL), take);
        }
        if let Some(hit) = hit {
            return ControlFlow::Break(hit);
        }
        let mut entry = self
            .entry(key.clone())
            .schema(schema)
            .near(near)
            .variant(variant);
        entry.options.tags = tags.to_vec();
        (entry.options.audited, entry.options.missed_near) = (Some(audited), !audited);
        ControlFlow::Continue(entry)
    }

    pub(crate) fn evictor(&self) -> &Arc<Evictor> {
        &self.reader.evictor
    }
}

impl UnitOfWork {
    /// Queues an eviction from `cache` until the commit.
    pub fn evict(&self, cache: &Cache, eviction: impl Into<Eviction>) {
        let queued = (cache.evictor().clone(), eviction.into());
        // Only its owner closes the queue, so it is open.
        _ = self.handle().evict(queued);
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("namespace", &self.namespace())
            .field("instance", &self.reader.observer.instance)
            .finish_non_exhaustive()
    }
}
