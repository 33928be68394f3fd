//! Single-threaded runtimes that share one cache, as in actix-web, while one of them is blocked.

use std::sync::mpsc;
use std::time::Duration;

use cachekit::NearCache;
use cachekit_redis::{Credentials, RedisBackend};
use cachekit_tests::{PATIENCE, Redis};
use tokio::runtime::{Builder, Runtime};

use crate::shop::{Shop, cache_on};
use crate::support::*;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn the_others_keep_their_near_hits_and_see_writes_to_what_the_blocked_one_read() {
    let redis = runtime().block_on(Redis::start());
    let near = NearCache::strict_within(Duration::from_millis(50));
    let cache = cache_on(open(&redis.url())).timeout(PATIENCE);
    let shop = Shop::with(cache.near_cache(near));
    let writer = shop.peer(Shop::patient(&redis.url()));
    // A runtime that nobody runs is blocked.
    let (blocked, running) = (runtime(), runtime());
    for price in [0, 2] {
        blocked.block_on(shop.comes_to_hit_near(price));
        running.block_on(async {
            // Only the blocked runtime's connection is told of this write.
            writer.set_price(price + 1).await;
            shop.comes_to_hit_near(price + 1).await;
            writer.set_price(price + 2).await;
        });
    }
}

#[test]
fn the_time_that_a_runtime_is_blocked_does_not_count_toward_the_connection_timeout() {
    let runtime = runtime();
    let redis = runtime.block_on(Redis::start());
    let timeout = Duration::from_secs(1);
    let (asked, was_asked) = mpsc::channel();
    let backend = RedisBackend::builder(redis.url()).connection_timeout(timeout);
    let backend = backend.credentials_from(move || {
        asked.send(()).unwrap();
        async move {
            tokio::spawn(async move { std::thread::sleep(timeout) });
            for _ in 0..2 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok::<_, String>(Credentials::password("any"))
        }
    });
    runtime.block_on(ping(&backend.build().unwrap())).unwrap();
    assert_eq!(was_asked.try_iter().count(), 2);
}
