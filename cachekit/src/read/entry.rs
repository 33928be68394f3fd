//! The settings of one call to the cache: the options of `#[cached]`, as methods.

use std::fmt;
use std::time::Duration;

use super::kind::Hooks;
use crate::builder::{LONGEST, within_range};
use crate::{Cache, Key, Value, Version};

const DEFAULT_TTL: Duration = Duration::from_secs(600);
const DEFAULT_NONE_TTL: Duration = Duration::from_secs(30);
const DEFAULT_LEASE: Duration = Duration::from_secs(3);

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
    pub(super) cache: Cache,
    pub(super) keys: Keys,
    pub(super) settings: Settings,
    pub(super) hooks: Hooks<V>,
}

#[derive(Debug)]
pub(super) struct Settings {
    ttl: Option<Duration>,
    none_ttl: Option<Duration>,
    pub schema: u32,
    pub lease: Duration,
    pub tags: Vec<Key>,
    pub refresh_after: Option<Duration>,
    /// How long past its expiry an entry may stand in for a failed load.
    pub stale_if_error: Duration,
    pub near: bool,
    pub bypass: bool,
    pub auditable: bool,
    /// Whether the caller can take "no such row" for an answer.
    pub optional: bool,
    /// Whether this call is audited, once the near cache has been tried.
    pub audited: Option<bool>,
}

impl Settings {
    /// The longest that an entry is kept, unless its own value asks for more.
    pub fn longest_life(&self) -> Duration {
        let ttl = self.ttl.unwrap_or(DEFAULT_TTL);
        ttl.max(self.none_ttl.unwrap_or_default()) + self.stale_if_error
    }

    /// The default is spread, so that entries which were loaded together do not expire together.
    pub fn ttl(&self) -> Duration {
        let spread = || DEFAULT_TTL.mul_f64(1.0 - fastrand::f64() / 10.0);
        self.ttl.unwrap_or_else(spread)
    }

    pub fn none_ttl(&self) -> Duration {
        let shorter = || DEFAULT_NONE_TTL.min(self.ttl.unwrap_or(DEFAULT_TTL));
        self.none_ttl.unwrap_or_else(shorter)
    }
}

impl<V: Value, Keys> Entry<V, Keys> {
    pub(super) fn new(cache: &Cache, keys: Keys) -> Self {
        Self {
            cache: cache.clone(),
            keys,
            hooks: Hooks::default(),
            settings: Settings {
                ttl: None,
                none_ttl: None,
                schema: 0,
                lease: DEFAULT_LEASE,
                tags: Vec::new(),
                refresh_after: None,
                stale_if_error: Duration::ZERO,
                near: true,
                bypass: false,
                auditable: true,
                optional: true,
                audited: None,
            },
        }
    }

    /// How long a value is a hit, up to ten years. Default: 10 minutes, less up to 10% at random.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.settings.ttl = Some(ttl.min(LONGEST));
        self
    }

    /// Takes the TTL from the value. A value whose TTL is zero is not stored.
    pub fn ttl_by(mut self, ttl: impl Fn(&V) -> Duration + Send + Sync + 'static) -> Self {
        self.hooks.ttl = Some(Box::new(move |value| ttl(value).min(LONGEST)));
        self
    }

    /// How long a `None` is a hit. Default: 30 s, or the TTL if that is shorter.
    pub fn none_ttl(mut self, ttl: Duration) -> Self {
        self.settings.none_ttl = Some(ttl.min(LONGEST));
        self
    }

    /// Raise it when the value's meaning changes and its shape does not. Default: 0.
    pub fn schema(mut self, schema: u32) -> Self {
        self.settings.schema = schema;
        self
    }

    /// How long a load may take before a second one starts. Default: 3 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = within_range(lease);
        self
    }

    /// Lets [`Cache::evict_tag`] evict the entry. All readers of one key must give the same tags.
    pub fn tag(mut self, tag: Key) -> Self {
        self.settings.tags.push(tag);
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
        self.settings.refresh_after = Some(age);
        self
    }

    /// Whether to use the cache's [`NearCache`](crate::NearCache), if it has one. Default: true.
    pub fn near(mut self, near: bool) -> Self {
        self.settings.near = near;
        self
    }

    /// Whether the [audit](crate::CacheBuilder::audit) may check this entry. Default: true.
    ///
    /// Say false for a value that changes with no write, such as one that depends on the time.
    pub fn audit(mut self, audit: bool) -> Self {
        self.settings.auditable = audit;
        self
    }

    /// Gives the type's `PartialEq::eq`, so that a value which would come back different from the
    /// backend is not stored. The attributes give it whenever there is one.
    pub fn compare(mut self, eq: Option<fn(&V, &V) -> bool>) -> Self {
        self.hooks.eq = eq;
        self
    }

    /// If true, the load runs and the cache is neither read nor filled.
    pub fn bypass(mut self, bypass: bool) -> Self {
        self.settings.bypass |= bypass;
        self
    }
}

impl<V, Keys> fmt::Debug for Entry<V, Keys> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
