//! A cache's settings.

use std::fmt;
use std::time::Duration;

use crate::backend::Backend;
use crate::{Cache, NearCache};

/// No duration that the cache stores or waits for is longer. It keeps every sum in range.
pub(crate) const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Redis takes no longer string.
const LARGEST_VALUE: usize = 512 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub enabled: bool,
    pub timeout: Duration,
    pub fence_term: Duration,
    pub floor_life: Duration,
    pub max_value_size: usize,
    pub compress_above: usize,
    pub audit: f64,
    pub durable: bool,
}

/// Settings for a [`Cache`], from [`Cache::builder`].
#[must_use = "call `build`"]
pub struct CacheBuilder {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) namespace: String,
    pub(crate) near: Option<NearCache>,
    pub(crate) config: Config,
}

impl CacheBuilder {
    pub(crate) fn new(backend: impl Backend) -> Self {
        Self {
            near: backend.default_near_cache(),
            backend: Box::new(backend),
            namespace: "cachekit".into(),
            config: Config {
                enabled: true,
                timeout: Duration::from_millis(500),
                fence_term: Duration::from_secs(5),
                floor_life: Duration::from_secs(30),
                max_value_size: 16 << 20,
                compress_above: usize::MAX,
                audit: 0.0,
                durable: false,
            },
        }
    }

    /// The prefix of every key, the same on all instances of a service. Default: `cachekit`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// How long the backend may take to answer before calls go around it. Default: 500 ms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.config.timeout = within_range(timeout);
        self
    }

    /// Keeps decoded values in this process too. See [`NearCache`].
    pub fn near_cache(mut self, near: NearCache) -> Self {
        self.near = Some(near);
        self
    }

    /// How long a fence outlasts a writer that died. Default: 5 s.
    ///
    /// Its keys are not cached meanwhile. Keep it longer than your slowest `COMMIT`.
    pub fn fence_term(mut self, term: Duration) -> Self {
        self.config.fence_term = within_range(term);
        self
    }

    /// How long older versions are refused after a versioned write. Default: 30 s.
    ///
    /// Keep it longer than your replicas' lag.
    pub fn floor_life(mut self, life: Duration) -> Self {
        self.config.floor_life = within_range(life);
        self
    }

    /// The largest encoded value to store or read, in bytes, before compression. Default: 16 MiB.
    pub fn max_value_size(mut self, bytes: usize) -> Self {
        self.config.max_value_size = bytes.min(LARGEST_VALUE);
        self
    }

    /// Compresses values longer than this many bytes, with LZ4. Default: never.
    ///
    /// Every instance reads compressed values, whatever its own setting.
    pub fn compress_above(mut self, bytes: usize) -> Self {
        self.config.compress_above = bytes;
        self
    }

    /// Runs the function for this share of hits too, from 0 to 1, and compares. Default: 0.
    ///
    /// A difference means that some write did not evict. It is logged as `audit_mismatch`,
    /// counted and repaired. A write that races with the audit is never reported.
    ///
    /// # Panics
    ///
    /// If `share` is not from 0 to 1, since a percentage would audit every hit.
    #[track_caller]
    pub fn audit(mut self, share: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&share),
            "the audit's share is from 0 to 1, not {share}: for 5% write 0.05"
        );
        self.config.audit = share;
        self
    }

    /// Writes every eviction that is queued on a `Tx` to the outbox, as if it said `durable`.
    pub fn durable(mut self) -> Self {
        self.config.durable = true;
        self
    }

    /// Makes the cache. It connects on first use, so a service starts while its backend is down.
    pub fn build(self) -> Cache {
        Cache::new(self)
    }
}

pub(crate) fn within_range(duration: Duration) -> Duration {
    duration.clamp(Duration::from_millis(1), LONGEST)
}

impl fmt::Debug for CacheBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder")
            .field("namespace", &self.namespace)
            .field("near", &self.near)
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
