//! What a write makes stale.

use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt};
use tokio::time::Instant;

use crate::backend::Floor;
use crate::builder::LONGEST;
use crate::observe::{Event, Subject};
use crate::{Cache, Key, Version};

/// The keys and tags that a write makes stale. A [`Key`] converts into one.
///
/// ```
/// # #[tokio::main] async fn main() {
/// # use cachekit::{Cache, Eviction, key};
/// # let (cache, id) = (Cache::memory(), 42);
/// let eviction = Eviction::new()
///     .key(key!("product:{id}"))
///     .tag(key!("bestsellers"))
///     .version(7);
/// cache.evict(eviction).await;
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use = "an eviction does nothing until a cache or a transaction is given it"]
pub struct Eviction {
    pub(crate) keys: Vec<Key>,
    pub(crate) tags: Vec<Key>,
    pub(crate) all: bool,
    pub(crate) version: Option<Version>,
    pub(crate) double_delete: Option<Duration>,
    pub(crate) durable: bool,
    pub(crate) origin: &'static str,
}

impl Eviction {
    /// An eviction of nothing, to add to.
    pub fn new() -> Self {
        Self {
            keys: Vec::new(),
            tags: Vec::new(),
            all: false,
            version: None,
            double_delete: None,
            durable: false,
            origin: "(by hand)",
        }
    }

    /// Evicts this entry too.
    pub fn key(self, key: Key) -> Self {
        self.keys([key])
    }

    /// Evicts these entries too.
    pub fn keys(mut self, keys: impl IntoIterator<Item = Key>) -> Self {
        self.keys.extend(keys.into_iter().filter(Key::is_usable));
        self
    }

    /// Evicts every entry that carries this tag.
    pub fn tag(mut self, tag: Key) -> Self {
        self.tags.extend(tag.is_usable().then_some(tag));
        self
    }

    /// Evicts the whole namespace.
    pub fn all(mut self) -> Self {
        self.all = true;
        self
    }

    /// The version that the write gave the row, below which its keys refuse values for a while.
    /// For a delete, the row's last version plus one.
    pub fn version(mut self, version: impl Into<Version>) -> Self {
        self.version = Some(version.into());
        self
    }

    /// Evicts again after `delay`, for readers on a lagging replica.
    pub fn double_delete(mut self, delay: Duration) -> Self {
        self.double_delete = Some(delay.min(LONGEST));
        self
    }

    /// Writes the eviction to the outbox when the `Tx` on which it is queued commits.
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }

    /// Names the cause in [`Stats::evictions`](crate::Stats::evictions).
    pub fn origin(mut self, function: &'static str) -> Self {
        self.origin = function;
        self
    }
}

impl Default for Eviction {
    fn default() -> Self {
        Self::new()
    }
}

impl From<Key> for Eviction {
    fn from(key: Key) -> Self {
        Self::new().key(key)
    }
}

/// One backend key to evict: an entry, a tag, or the namespace's stamp.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub name: Bytes,
    pub version: Option<Version>,
    pub double_delete: Option<Duration>,
    pub origin: &'static str,
}

impl Target {
    pub fn new(name: Bytes, origin: &'static str) -> Self {
        Self {
            name,
            version: None,
            double_delete: None,
            origin,
        }
    }
}

impl Cache {
    /// Adds what `evictions` name to `targets`, each key once, in the order of first mention.
    pub(super) fn add_targets(
        &self,
        targets: &mut Vec<Target>,
        evictions: impl IntoIterator<Item = Eviction>,
    ) {
        if !self.inner.config.enabled {
            return;
        }
        let namespace = &self.inner.namespace;
        let mut places = HashMap::with_capacity(targets.len());
        places.extend(targets.iter().map(|target| target.name.clone()).zip(0..));
        for eviction in evictions {
            let keys = eviction.keys.iter();
            let keys = keys.map(|key| (namespace.entry(key), eviction.version));
            let tags = eviction.tags.iter().map(|tag| namespace.tag(tag.as_str()));
            let all = eviction.all.then(|| namespace.stamp.clone());
            for (name, version) in keys.chain(tags.chain(all).map(|name| (name, None))) {
                let place = *places.entry(name).or_insert_with_key(|name| {
                    targets.push(Target::new(name.clone(), eviction.origin));
                    targets.len() - 1
                });
                let target = &mut targets[place];
                target.version = target.version.max(version);
                target.double_delete = target.double_delete.max(eviction.double_delete);
            }
        }
    }

    pub(crate) fn floor(&self, version: Version) -> Floor {
        let life = self.inner.config.floor_life;
        Floor { version, life }
    }

    pub(super) fn report(&self, event: Event, targets: &[Target], began: Instant) {
        for target in targets {
            let subject = Subject {
                name: &target.name,
                version: target.version,
                began,
            };
            self.inner.observer.write(target.origin, event, subject);
        }
    }
}
