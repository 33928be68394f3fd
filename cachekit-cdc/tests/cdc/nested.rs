//! An entry whose load reads another entry, when one transaction changes the rows of both.

use bytes::Bytes;
use cachekit::Cache;
use cachekit::backend::{Action, Backend, BackendFuture, Reading, Reply, Step};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Database, PATIENCE, eventually};

use crate::shop::{Shop, product};

on_every_database!(a_long_transaction_leaves_no_entry_with_a_copy_of_an_old_one);

/// What the database now holds. `Shop::fill` stores 1.
const NEW: u8 = 2;

/// Reads product 1, which is made from product 2.
async fn read_outer(cache: &Cache) -> u8 {
    let inner = cache.entry::<u8>(product(2)).or_load(async { NEW });
    cache.entry::<u8>(product(1)).or_load(inner).await
}

/// Has a reader arrive right after each eviction of product 1.
struct Raced {
    backend: RedisBackend,
    reader: Cache,
}

impl Backend for Raced {
    fn read(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        self.backend.read(keys)
    }

    fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>> {
        let evicts_outer = steps.iter().any(|step| {
            step.key.ends_with(b":product:1") && matches!(step.action, Action::Evict { .. })
        });
        Box::pin(async move {
            let replies = self.backend.apply(steps).await;
            if evicts_outer {
                read_outer(&self.reader).await;
            }
            replies
        })
    }

    fn ping(&self, key: Bytes) -> BackendFuture<'_, ()> {
        self.backend.ping(key)
    }
}

async fn a_long_transaction_leaves_no_entry_with_a_copy_of_an_old_one(database: Database) {
    let shop = Shop::with_products(database).await;
    let raced = Raced {
        backend: RedisBackend::open(shop.redis.url()).unwrap(),
        reader: shop.cache.clone(),
    };
    let cache = Cache::builder(raced).namespace(shop.cache.namespace());
    let _cdc = shop.follow_with(cache.timeout(PATIENCE).build()).await;
    shop.fill(&[1, 2].map(product)).await;
    let rows: Vec<_> = (10..5000).map(|id| format!("({id}, 0)")).collect();
    shop.write(&format!(
        "BEGIN; UPDATE products SET price = 0 WHERE id = 1; INSERT INTO products VALUES {};
         UPDATE products SET price = 0 WHERE id = 2; COMMIT",
        rows.join(",")
    ))
    .await;
    let is_fresh = || async { read_outer(&shop.cache).await == NEW };
    eventually("the outer entry is fresh", is_fresh).await;
    shop.loses(&[]).await;
}
