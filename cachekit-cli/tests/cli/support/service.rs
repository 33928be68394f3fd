//! The service whose cache is being operated on.

use std::process::Command;
use std::time::Duration;

use cachekit::{Cache, EntryState, Key, key};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Redis, eventually};
use tokio::sync::OnceCell;

pub struct Service {
    pub cache: Cache,
    pub redis: &'static Redis,
}

impl Service {
    /// Has a namespace of its own on a shared Redis.
    pub async fn new() -> Self {
        static REDIS: OnceCell<Redis> = OnceCell::const_new();
        let redis = REDIS.get_or_init(Redis::start).await;
        let namespace = format!("shop{:x}", fastrand::u64(..));
        let cache = Self::cache_at(&redis.url(), &namespace);
        Self { cache, redis }
    }

    pub fn cache_at(url: &str, namespace: &str) -> Cache {
        let builder = Cache::builder(RedisBackend::open(url).unwrap());
        builder
            .namespace(namespace)
            .timeout(Duration::from_secs(30))
            .build()
    }

    /// The command, pointed at this cache through its environment.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = super::cachekit(arguments);
        command.env("REDIS_URL", self.redis.url());
        command.env("CACHEKIT_NAMESPACE", self.cache.namespace());
        command
    }

    pub async fn run(&self, arguments: &[&str]) -> super::Finished {
        super::finish(self.command(arguments)).await
    }

    /// Caches each key, and a bystander that only a clear removes.
    pub async fn fill(&self, keys: &[Key]) {
        for key in keys.iter().chain([&key!("bystander")]) {
            self.cache
                .entry::<u8>(key.clone())
                .or_load(async { 1 })
                .await;
            assert!(self.holds(key).await, "{key} was not stored");
        }
    }

    pub async fn holds(&self, key: &Key) -> bool {
        self.cache.inspect(key).await.unwrap().state == EntryState::Value
    }

    /// Waits for each key's eviction, and checks that it was not a clear.
    pub async fn loses(&self, keys: &[Key]) {
        for key in keys {
            eventually(&format!("{key} is evicted"), || async {
                !self.holds(key).await
            })
            .await;
        }
        assert!(
            self.holds(&key!("bystander")).await,
            "the namespace was cleared"
        );
    }
}
