//! What a cache tells operators and tests.

use std::time::Duration;

use super::Cache;
use crate::backend::BackendError;
use crate::inspect::{Inspection, inspect};
use crate::key::Key;
use crate::observe::{Follower, HitCheck, Recording, Stats};

impl Cache {
    /// Checks that the backend would serve reads and writes now. For readiness checks.
    ///
    /// # Errors
    ///
    /// The error names the cause: no connection, a wrong password, a missing permission.
    pub async fn ping(&self) -> Result<(), BackendError> {
        let key = self.reader.namespace.ping.clone();
        self.reader.client.ping(key).await
    }

    /// Looks at `key` without knowing its type, and changes nothing.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn inspect(&self, key: &Key) -> Result<Inspection, BackendError> {
        inspect(&self.reader, key).await
    }

    /// The eight hex digits that name this cache in logs and in the entries that it writes.
    pub fn instance(&self) -> String {
        self.reader.observer.instance.to_string()
    }

    /// For tests: until the guard is dropped, every hit also runs its function. Dropping it panics
    /// if any differed, naming the key and the reader, since some write then forgot an eviction.
    ///
    /// It is not for production: so that the first read is stored, it takes a new dependency to be
    /// unchanged unless this cache evicted something meanwhile. A reader that is meant to be stale
    /// opts out with `audit = false`.
    ///
    /// ```should_panic
    /// # #[tokio::main] async fn main() {
    /// # use cachekit::{Cache, key};
    /// let cache = Cache::memory();
    /// let _check = cache.check_hits();
    /// let price = |in_database: u32| cache.entry::<u32>(key!("price")).or_load(async move { in_database });
    /// price(1000).await;
    /// price(900).await; // Nothing evicted `price`, so the test fails when it ends.
    /// # }
    /// ```
    pub fn check_hits(&self) -> HitCheck {
        self.reader.observer.check_hits()
    }

    /// Starts to record what this cache does, so that a test can assert it.
    pub fn record(&self) -> Recording {
        self.reader.observer.record()
    }

    /// A snapshot of this cache's counters.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # use cachekit::{Cache, key};
    /// let cache = Cache::memory();
    /// for id in [1, 1, 2] {
    ///     cache.entry::<u32>(key!("square:{id}")).or_load(async { id * id }).await;
    /// }
    /// let squares = &cache.stats().templates["square:{id}"];
    /// assert_eq!((squares.hits, squares.loads), (1, 2));
    /// # }
    /// ```
    pub fn stats(&self) -> Stats {
        let evictor = self.evictor();
        (self.reader.observer).stats(evictor.trusts_backend(), evictor.pending())
    }

    /// Records how far a follower is behind the database, for [`Cache::stats`].
    #[doc(hidden)]
    pub fn report_lag(&self, follower: Follower, lag: Duration) {
        self.reader.observer.set_lag(follower, lag);
    }

    /// Gives [`stats`](Self::stats) to the recorder of the `metrics` crate, version 0.25. Call it
    /// just before each scrape.
    ///
    /// Counters grow by what is new since the last call, so any number of callers may share it.
    ///
    /// ```
    /// # use cachekit::Cache;
    /// # struct PrometheusHandle;
    /// # impl PrometheusHandle { fn render(&self) -> String { String::new() } }
    /// fn scrape(cache: &Cache, prometheus: &PrometheusHandle) -> String {
    ///     cache.publish_metrics();
    ///     prometheus.render()
    /// }
    /// # scrape(&Cache::memory(), &PrometheusHandle);
    /// ```
    #[cfg(feature = "metrics")]
    pub fn publish_metrics(&self) {
        self.reader.observer.publish_metrics(|| self.stats());
    }

    /// Calls [`publish_metrics`](Self::publish_metrics) in the background, for an exporter that
    /// pushes or runs its own server. The task ends once the cache has been dropped.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// let cache = cachekit::Cache::memory();
    /// cache.publish_metrics_every(std::time::Duration::from_secs(1));
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[cfg(feature = "metrics")]
    #[track_caller]
    pub fn publish_metrics_every(&self, interval: Duration) {
        let cache = std::sync::Arc::downgrade(&self.reader);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(crate::settings::within_range(interval)).await;
                let Some(reader) = cache.upgrade() else {
                    return;
                };
                Cache { reader }.publish_metrics();
            }
        });
    }
}
