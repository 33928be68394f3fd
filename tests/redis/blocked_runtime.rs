//! A blocked worker thread, or one of several single-threaded runtimes that share a cache, as in actix-web.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use cachekit::{Cache, NearCache, key};
use cachekit_redis::{Credentials, RedisBackend};
use cachekit_tests::{PATIENCE, Redis};
use futures_util::future::join;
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

/// Three runtimes read a warm key while a fourth is blocked with a read in flight.
fn the_others_keep_their_hits(block: Duration) {
    let redis = runtime().block_on(Redis::start());
    let shop = Shop::at(&redis.url());
    let (all_warm, is_done) = (Barrier::new(4), AtomicBool::new(false));
    let warm_runtime = || {
        let runtime = runtime();
        runtime.block_on(shop.comes_to_hit(0));
        all_warm.wait();
        runtime
    };
    runtime().block_on(shop.comes_to_hit(0));
    let before = shop.stats();
    std::thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(|| {
                warm_runtime().block_on(async {
                    for _ in (0..10_000).take_while(|_| !is_done.load(SeqCst)) {
                        assert_eq!(shop.price().await, 0);
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                });
            });
        }
        warm_runtime().block_on(async {
            let read = shop.cache.get::<u64>(key!("another"));
            join(read, async { std::thread::sleep(block) }).await;
            // Long enough for the others to suffer from an outage, if one was declared.
            tokio::time::sleep(Duration::from_millis(200)).await;
        });
        is_done.store(true, SeqCst);
    });
    let after = shop.stats();
    assert!(after.hits > before.hits + 10);
    assert_eq!((after.loads, after.bypasses), (before.loads, 0));
}

#[test]
fn a_runtime_that_is_blocked_for_longer_than_the_timeout_is_no_outage() {
    the_others_keep_their_hits(Duration::from_millis(600));
}

#[test]
fn a_runtime_that_is_blocked_for_longer_than_the_connection_timeout_is_no_outage() {
    the_others_keep_their_hits(Duration::from_millis(2_600));
}

/// Evicts a key while a worker is blocked by a task that has just made `call`.
fn an_eviction_lands_beside_a_blocked_worker<F: Future<Output = ()> + Send>(
    call: impl FnOnce(Cache) -> F + Send + 'static,
) {
    let mut workers = Builder::new_multi_thread();
    let workers = workers.worker_threads(2).enable_all().build().unwrap();
    let redis = workers.block_on(Redis::start());
    let cache = cache_on(open(&redis.url())).timeout(PATIENCE / 4).build();
    workers.block_on(cache.evict(key!("row")));
    workers.block_on(cache.entry::<u64>(key!("row")).or_load(async { 1 }));
    let gate = Arc::new(Barrier::new(2));
    let (blocker, its_gate) = (cache.clone(), gate.clone());
    workers.spawn(async move {
        call(blocker).await;
        (its_gate.wait(), its_gate.wait())
    });
    gate.wait();
    let evicted = workers.spawn(async move { cache.try_evict([key!("row").into()]).await });
    let evicted = runtime().block_on(async { tokio::time::timeout(PATIENCE, evicted).await });
    gate.wait();
    evicted.unwrap().unwrap().unwrap();
}

#[test]
fn a_worker_that_is_blocked_after_a_miss_holds_up_no_eviction() {
    an_eviction_lands_beside_a_blocked_worker(|cache| async move {
        cache.entry::<u64>(key!("other")).or_load(async { 1 }).await;
    });
}

#[test]
fn a_worker_that_is_blocked_after_it_woke_the_connection_holds_up_no_eviction() {
    an_eviction_lands_beside_a_blocked_worker(|cache| async move {
        // Until the connection is idle.
        tokio::time::sleep(Duration::from_millis(20)).await;
        assert!(futures_util::poll!(Box::pin(cache.get::<u64>(key!("other")))).is_pending());
    });
}
