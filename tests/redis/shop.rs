//! A service with one cached row, for seeing faults as its callers do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use cachekit::{Cache, CacheBuilder, Eviction, TemplateStats, key};
use cachekit_redis::RedisBackend;
use cachekit_tests::{PATIENCE, eventually};

/// The row's key in Redis.
pub const ENTRY: &str = "shop:price";

pub fn cache_on(backend: RedisBackend) -> CacheBuilder {
    Cache::builder(backend).namespace("shop")
}

/// One instance. Its clones and [peers](Shop::peer) share its database.
#[derive(Clone)]
pub struct Shop {
    pub cache: Cache,
    row: Arc<AtomicU64>,
}

impl Shop {
    /// With every default.
    pub fn at(url: &str) -> Self {
        Self::with(cache_on(RedisBackend::open(url).unwrap()))
    }

    /// One that never distrusts Redis merely because the machine is busy.
    pub fn patient(url: &str) -> Self {
        Self::with(cache_on(crate::support::open(url)).timeout(PATIENCE))
    }

    pub fn with(cache: CacheBuilder) -> Self {
        Self {
            cache: cache.build(),
            row: Arc::default(),
        }
    }

    pub fn peer(&self, other: Self) -> Self {
        let row = Arc::clone(&self.row);
        Self { row, ..other }
    }

    pub async fn price(&self) -> u64 {
        let entry = self.cache.entry::<u64>(key!("price"));
        promptly(entry.or_load(async { self.row.load(SeqCst) })).await
    }

    pub async fn set_price(&self, price: u64) {
        let write = self.cache.write::<()>(Eviction::from(key!("price")));
        promptly(write.run(async { self.row.store(price, SeqCst) })).await;
    }

    pub fn stats(&self) -> TemplateStats {
        let stats = self.cache.stats().templates.remove("price");
        stats.unwrap_or_default()
    }

    /// Reads until it is served from a cache. Every read must give `price`.
    pub async fn comes_to_hit(&self, price: u64) {
        self.reads_until(price, |stats| stats.hits + stats.near_hits)
            .await;
    }

    pub async fn comes_to_hit_near(&self, price: u64) {
        self.reads_until(price, |stats| stats.near_hits).await;
    }

    async fn reads_until(&self, price: u64, count: fn(TemplateStats) -> u64) {
        let before = count(self.stats());
        eventually("the price is served from the cache", || async {
            // Twice, since a near cache serves only while it is in use.
            assert_eq!([self.price().await, self.price().await], [price; 2]);
            count(self.stats()) > before
        })
        .await;
    }
}

async fn promptly<T>(call: impl Future<Output = T>) -> T {
    let answer = tokio::time::timeout(Duration::from_secs(30), call).await;
    answer.expect("the call hung")
}
