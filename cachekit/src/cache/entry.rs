//! One entry, about to be read or written: the options of `#[cached]` and `#[puts]`, as methods.

use std::fmt;
use std::ops::ControlFlow;
use std::pin::pin;
use std::slice;
use std::time::Duration;

use super::Cache;
use crate::commit::Snapshot;
use crate::erased::{Hooks, unerase};
use crate::evict::Eviction;
use crate::key::Key;
use crate::protocol::body::Variant;
use crate::read::typed::{hit_or, load_one, served_one};
use crate::read::{Call, Lookup, Options, Row};
use crate::returned::Returned;
use crate::settings::{LONGEST, within_range};
use crate::value::Value;
use crate::version::Version;
use crate::write::{self, Put};

/// One entry of type `V`, about to be read or written. From [`Cache::entry`].
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # use std::time::Duration;
/// # use cachekit::{Cache, key};
/// # async fn select_name(id: u32) -> std::io::Result<Option<String>> { Ok(Some("kettle".into())) }
/// # let (cache, id) = (Cache::memory(), 42);
/// let name = cache
///     .entry::<String>(key!("name:{id}"))
///     .ttl(Duration::from_secs(60))
///     .tag(key!("catalogue"))
///     .or_load(select_name(id))
///     .await?;
/// assert_eq!(name.as_deref(), Some("kettle"));
/// # Ok(()) }
/// ```
#[must_use = "an entry does nothing until it is read or written"]
pub struct Entry<V, Keys = Key> {
    cache: Cache,
    pub(super) keys: Keys,
    pub(super) options: Options,
    hooks: Hooks<V>,
    in_transaction: bool,
}

impl<V: Value, Keys> Entry<V, Keys> {
    pub(super) fn new(cache: &Cache, keys: Keys) -> Self {
        Self {
            cache: cache.clone(),
            keys,
            hooks: Hooks::default(),
            options: Options::DEFAULT,
            in_transaction: false,
        }
    }

    pub(super) fn call(&self, keys: &[Key]) -> Call<'_> {
        Call::new(&self.cache.reader, &self.options, &self.hooks, keys)
    }

    /// How long a value is a hit, up to ten years. Default: [the cache's](crate::CacheBuilder::default_ttl).
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.options.ttl = Some(ttl.min(LONGEST));
        self
    }

    /// Takes the TTL from the value. A value whose TTL is zero is not stored.
    pub fn ttl_by(mut self, ttl: impl Fn(&V) -> Duration + Send + Sync + 'static) -> Self {
        self.hooks.ttl = Some(Box::new(move |value| ttl(value).min(LONGEST)));
        self
    }

    /// How long a `None` is a hit. Default: 30 s, or the TTL if that is shorter.
    pub fn none_ttl(mut self, ttl: Duration) -> Self {
        self.options.none_ttl = Some(ttl.min(LONGEST));
        self
    }

    /// Raise it when the value's meaning changes and its shape does not. Default: 0.
    pub fn schema(mut self, schema: u32) -> Self {
        self.options.schema = schema;
        self
    }

    /// How long a load may take before a second one starts. Default: 3 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.options.lease = within_range(lease);
        self
    }

    /// Lets [`Cache::evict_tag`] evict the entry. All readers of one key must give the same tags.
    pub fn tag(mut self, tag: Key) -> Self {
        self.options.tags.push(tag);
        self
    }

    /// Ends the entry when the tag that its value names is evicted, as
    /// [`depends_on_tag`](crate::depends_on_tag) would. In a batch it applies to each row.
    pub fn tag_from(self, tag: impl Fn(&V) -> Key + Send + Sync + 'static) -> Self {
        self.tags_from(move |value| vec![tag(value)])
    }

    /// Like [`tag_from`](Self::tag_from), for any number of tags.
    pub fn tags_from(mut self, tags: impl Fn(&V) -> Vec<Key> + Send + Sync + 'static) -> Self {
        self.hooks.tags = Some(match self.hooks.tags.take() {
            Some(earlier) => Box::new(move |value| [earlier(value), tags(value)].concat()),
            None => Box::new(tags),
        });
        self
    }

    #[doc(hidden)]
    pub fn variant(mut self, variant: Variant) -> Self {
        self.options.variant = variant;
        self
    }

    /// The load reads in a transaction that has written nothing.
    #[doc(hidden)]
    #[inline]
    pub fn snapshot(mut self, snapshot: Option<Snapshot>) -> Self {
        self.options.snapshot = snapshot;
        self
    }

    /// The write runs in a transaction that has no queue.
    #[doc(hidden)]
    pub fn in_transaction(mut self, in_transaction: bool) -> Self {
        self.in_transaction = in_transaction;
        self
    }

    #[doc(hidden)]
    pub fn names_dependencies(mut self) -> Self {
        self.options.names_dependencies = true;
        self
    }

    /// Names the function that reads the entry.
    #[doc(hidden)]
    pub fn origin(mut self, function: &'static str) -> Self {
        self.options.origin = function;
        self
    }

    /// Takes the row's [`Version`] from the value, so that one older than a recent write is not
    /// stored.
    pub fn version<N: Into<Version>>(
        mut self,
        version: impl Fn(&V) -> N + Send + Sync + 'static,
    ) -> Self {
        self.hooks.version = Some(Box::new(move |value| version(value).into()));
        self
    }

    /// Stores no value for which `unwanted` is true.
    pub fn unless(mut self, unwanted: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.hooks.unless = Some(Box::new(unwanted));
        self
    }

    /// Once a value is this old, one caller across all instances reloads it while the others keep
    /// their hits. If that load fails, its caller gets the hit too.
    pub fn refresh_after(mut self, age: Duration) -> Self {
        self.options.refresh_after = Some(age);
        self
    }

    /// Whether to use the cache's [`NearCache`](crate::NearCache), if it has one. Default: true.
    pub fn near(mut self, near: bool) -> Self {
        self.options.near = near;
        self
    }

    /// Whether the [audit](crate::CacheBuilder::audit) may check this entry. Default: true.
    ///
    /// Say false for a value that changes with no write, such as one that depends on the time.
    pub fn audit(mut self, audit: bool) -> Self {
        self.options.auditable = audit;
        self
    }

    /// If true, the load runs and the cache is neither read nor filled.
    pub fn bypass(mut self, bypass: bool) -> Self {
        self.options.bypass |= bypass;
        self
    }
}

impl<V: Value> Entry<V> {
    /// The cached value, or else the result of `load`, which is then cached unless it is an `Err`.
    ///
    /// Concurrent callers, on all instances, share one load. A load that a write overtakes is
    /// returned to its caller and not stored. If the backend fails, `load` runs.
    pub fn or_load<R: Returned<V>>(self, load: impl Future<Output = R>) -> impl Future<Output = R> {
        // Boxed, so that the caller's future stays small and a near hit has little to move.
        Box::pin(async move {
            let (call, key) = (self.call(slice::from_ref(&self.keys)), &self.keys);
            let early = call.read_early(key).await;
            let rest = match hit_or((call, key), early, |mut lookup| async move {
                let loaded = load_one(&mut lookup, pin!(load)).await;
                loaded.unwrap_or_else(|failure| {
                    lookup.fall_back_to_hits();
                    served_one(&mut lookup).unwrap_or(failure)
                })
            }) {
                ControlFlow::Break(hit) => return hit,
                ControlFlow::Continue(rest) => rest,
            };
            rest.await
        })
    }

    /// Like [`or_load`](Self::or_load), but if `load` fails, an entry that expired less than
    /// `stale_if_error` ago is served. An entry that was evicted never is.
    pub fn or_load_fail_safe<R: Returned<V>>(
        mut self,
        stale_if_error: Duration,
        load: impl Future<Output = R>,
    ) -> impl Future<Output = R> {
        self.options.stale_if_error = stale_if_error.min(LONGEST);
        Box::pin(async move {
            let (call, key) = (self.call(slice::from_ref(&self.keys)), &self.keys);
            let early = call.read_early(key).await;
            let rest = match hit_or((call, key), early, |mut lookup| async move {
                let failure = match load_one(&mut lookup, pin!(load)).await {
                    Ok(result) => return result,
                    Err(failure) => failure,
                };
                lookup.fall_back_to_expired().await;
                served_one(&mut lookup).unwrap_or(failure)
            }) {
                ControlFlow::Break(hit) => return hit,
                ControlFlow::Continue(rest) => rest,
            };
            rest.await
        })
    }

    /// The cached value, if there is one. It loads nothing and waits for no load.
    pub async fn get(self) -> Option<V> {
        let mut lookup = self.lookup(true);
        lookup.search_cached().await;
        unerase(lookup.take_served(0)?)
    }

    /// [`Cache::put_if_newer`], with this entry's TTL, tags and schema.
    pub async fn put_if_newer(self, value: &V, version: impl Into<Version>) -> Put {
        let (key, version) = (&self.keys, version.into());
        let row = Row {
            key,
            value: Some(value),
            version: Some(version),
        };
        write::put_if_newer(self.call(slice::from_ref(key)), row, version).await
    }

    /// Runs a write that commits by itself and caches its result: the plain form of `#[puts]`.
    ///
    /// `eviction` names whatever else the write makes stale. If another write touches the key
    /// meanwhile, neither stores, and the next reader loads. A result of `None` only evicts.
    pub fn write_through<R: Returned<V>>(
        self,
        eviction: Eviction,
        write: impl Future<Output = R>,
    ) -> impl Future<Output = R> {
        Box::pin(async move {
            let call = self.call(slice::from_ref(&self.keys));
            write::write_through(
                call,
                (&self.keys, self.in_transaction),
                eviction,
                pin!(write),
            )
            .await
        })
    }

    pub(super) fn lookup(&self, optional: bool) -> Lookup<'_> {
        let keys = slice::from_ref(&self.keys);
        Lookup::new(self.call(keys), keys, &[], optional)
    }
}

impl<V, Keys> fmt::Debug for Entry<V, Keys> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
