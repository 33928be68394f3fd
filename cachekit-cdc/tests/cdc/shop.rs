//! A service's cache, its database, and a config for following it.

use std::time::Duration;

use cachekit::{Cache, EntryState, Key, key};
use cachekit_cdc::{Cdc, Error, Problem, Status};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Database, PATIENCE, Redis, eventually, eventually_some};
use tokio::sync::OnceCell;

use crate::running::Running;

pub const PRODUCTS: &str = "[[table]]\nname = 'products'\nkeys = ['product:{id}']\n";

pub fn product(id: i64) -> Key {
    key!("product:{id}")
}

/// An entry that only a clear removes.
pub fn bystander() -> Key {
    key!("bystander")
}

pub fn cache_on(redis: &Redis, namespace: &str) -> Cache {
    let cache = Cache::builder(RedisBackend::open(redis.url()).unwrap());
    cache.namespace(namespace).timeout(PATIENCE / 2).build()
}

pub struct Shop {
    pub redis: &'static Redis,
    pub cache: Cache,
    pub database: Database,
    pub config: String,
}

impl Shop {
    /// Has a namespace of its own on a shared Redis.
    pub async fn new(database: Database, schema: &str, config: &str) -> Self {
        static REDIS: OnceCell<Redis> = OnceCell::const_new();
        let redis = REDIS.get_or_init(Redis::start).await;
        database.run(schema).await;
        Self {
            redis,
            cache: cache_on(redis, &format!("shop{:x}", fastrand::u64(..))),
            database,
            config: config.to_owned(),
        }
    }

    pub async fn with_products(database: Database) -> Self {
        let schema = "CREATE TABLE products (id bigint PRIMARY KEY, price int);
            INSERT INTO products VALUES (1, 100), (2, 200), (3, 300)";
        Self::new(database, schema, PRODUCTS).await
    }

    pub async fn write(&self, sql: &str) {
        self.database.run(sql).await;
    }

    pub async fn reprice(&self, id: i64) {
        self.write(&format!(
            "UPDATE products SET price = price + 1 WHERE id = {id}"
        ))
        .await;
    }

    /// Checks that a change to one product evicts it and clears nothing.
    pub async fn evicts_precisely(&self, id: i64) {
        self.fill(&[product(id)]).await;
        self.reprice(id).await;
        self.loses(&[product(id)]).await;
    }

    /// Caches each key, and the bystander.
    pub async fn fill(&self, keys: &[Key]) {
        for key in [keys, &[bystander()]].concat() {
            self.cache
                .entry::<u8>(key.clone())
                .or_load(async { 1 })
                .await;
            assert!(self.holds(&key).await, "{key} was not stored");
        }
    }

    pub async fn holds(&self, key: &Key) -> bool {
        self.cache.inspect(key).await.unwrap().state == EntryState::Value
    }

    /// Waits until the key is gone, by an eviction or a clear.
    pub async fn no_longer_holds(&self, key: &Key) {
        let what = format!("{key} is evicted");
        eventually(&what, || async { !self.holds(key).await }).await;
    }

    /// Waits for each key's eviction, and checks that it was not a clear.
    pub async fn loses(&self, keys: &[Key]) {
        for key in keys {
            self.no_longer_holds(key).await;
        }
        assert!(self.holds(&bystander()).await, "the namespace was cleared");
    }

    pub async fn is_cleared(&self) {
        self.no_longer_holds(&bystander()).await;
    }

    pub async fn floor(&self, key: &Key) -> Option<u64> {
        let (version, _) = self.cache.inspect(key).await.unwrap().floor?;
        Some(version.get())
    }

    pub fn cdc(&self, cache: Cache) -> Cdc {
        Cdc::new(cache, &self.database.url, self.config.parse().unwrap()).unwrap()
    }

    pub fn start(&self) -> Running {
        let cache = cache_on(self.redis, self.cache.namespace());
        Running::start(self.cdc(cache.clone()), cache)
    }

    /// The problems for which it refuses to start.
    pub async fn problems(&self) -> Vec<Problem> {
        match self.start().error().await {
            Error::Setup(problems) => problems,
            other => panic!("{other:?}"),
        }
    }

    pub async fn follow(&self) -> Running {
        self.follow_with(cache_on(self.redis, self.cache.namespace()))
            .await
    }

    pub async fn follow_with(&self, cache: Cache) -> Running {
        let mut cdc = Running::start(self.cdc(cache.clone()), cache);
        cdc.becomes(Status::Following).await;
        self.checkpoint().await;
        cdc
    }

    /// Waits for a stored checkpoint, which there is only once no more clears are due.
    pub async fn checkpoint(&self) -> String {
        let key = key!("cachekit-cdc:{name}", name = self.cache.namespace());
        eventually_some("a checkpoint", || self.cache.get(key.clone())).await
    }

    pub async fn fingerprint(&self) -> String {
        self.checkpoint().await.split(' ').nth(1).unwrap().into()
    }

    /// Commits after `stall`, which must leave a connection in `waiting` until `release`. Checks that
    /// the change is evicted then, and no sooner.
    pub async fn evicts_only_once_visible(&self, stall: &str, waiting: &str, release: &str) {
        let cdc = self.follow().await;
        self.fill(&[product(1)]).await;
        let database = self.database.clone();
        let commit = format!("{stall}; UPDATE products SET price = 0 WHERE id = 1");
        let writer = tokio::spawn(async move { database.run(&commit).await });
        eventually("the commit waits", || async {
            self.database.count(waiting).await == 1
        })
        .await;
        eventually("CDC has the change", || async {
            cdc.lag() > Duration::from_millis(500) || !self.holds(&product(1)).await
        })
        .await;
        assert_eq!(self.database.count("products WHERE price = 0").await, 0);
        assert!(
            self.holds(&product(1)).await,
            "a reader could have put the old row back"
        );

        self.write(release).await;
        writer.await.unwrap();
        self.loses(&[product(1)]).await;
    }

    /// Changes the schema, and waits until CDC has cleared and taken the new one in.
    pub async fn migrate(&self, sql: &str) {
        let before = self.fingerprint().await;
        self.fill(&[]).await;
        self.write(sql).await;
        self.is_cleared().await;
        eventually("a new fingerprint", || async {
            self.fingerprint().await != before
        })
        .await;
    }
}
