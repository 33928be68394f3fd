//! Calls that a cache adds straight to a batch, when their answer is late or never comes.

use std::time::Duration;

use cachekit::{Cache, NearCache, key};
use cachekit_tests::{PATIENCE, Proxy, Redis, eventually};

use crate::shop::cache_on;
use crate::support::*;

async fn connected(redis: &Redis, timeout: Duration) -> (Proxy, Cache) {
    let link = Proxy::to(redis.port());
    let cache = cache_on(open(&link.reroute(&redis.url())));
    let cache = cache.near_cache(NearCache::off()).timeout(timeout).build();
    eventually("a value is cached", || async {
        cache.entry::<u64>(key!("warm")).or_load(async { 1 }).await;
        cache.get::<u64>(key!("warm")).await.is_some()
    })
    .await;
    (link, cache)
}

/// Returns with its fill held back in `link`.
async fn miss_in_a_task(cache: &Cache, link: Proxy) -> Proxy {
    let entry = cache.entry::<u64>(key!("price"));
    let miss = async move {
        let load = async {
            link.hold_requests();
            7
        };
        assert_eq!(entry.or_load(load).await, 7);
        link
    };
    tokio::spawn(miss).await.unwrap()
}

/// Those that were stored, and those that were not.
fn fills(cache: &Cache) -> (u64, u64) {
    let stats = &cache.stats().templates["price"];
    (stats.fills, stats.refused_fills)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_next_read_and_shutdown_wait_for_a_fill_that_has_no_task() {
    let redis = Redis::start().await;
    let (link, cache) = connected(&redis, PATIENCE).await;
    let link = miss_in_a_task(&cache, link).await;
    let mut again = Box::pin(cache.entry::<u64>(key!("price")).or_load(async { 8 }));
    let mut shutdown = Box::pin(cache.shutdown());
    assert!(futures_util::poll!(&mut again).is_pending());
    assert!(futures_util::poll!(&mut shutdown).is_pending());
    link.heal();
    shutdown.await;
    assert_eq!((fills(&cache), again.await), ((1, 0), 7));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fill_whose_connection_ends_is_sent_again() {
    let redis = Redis::start().await;
    let (link, cache) = connected(&redis, PATIENCE).await;
    let link = miss_in_a_task(&cache, link).await;
    link.close_connections();
    link.heal();
    assert_eq!(cache.get::<u64>(key!("price")).await, Some(7));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fill_that_is_never_answered_times_out() {
    let redis = Redis::start().await;
    let (link, cache) = connected(&redis, Duration::from_secs(1)).await;
    let _link = miss_in_a_task(&cache, link).await;
    eventually("the fill gives up", || async { fills(&cache) == (0, 1) }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_read_of_a_batch_that_is_never_answered_runs_its_function() {
    let redis = Redis::start().await;
    let (link, cache) = connected(&redis, Duration::from_millis(300)).await;
    link.hold_replies();
    let read = |n| tokio::spawn(cache.entry::<u64>(key!("warm")).or_load(async move { n }));
    for read in Vec::from_iter((100..3000).map(read)) {
        let value = tokio::time::timeout(PATIENCE / 2, read).await;
        assert!(value.unwrap().unwrap() >= 100);
    }
}

#[tokio::test]
async fn a_load_that_a_full_server_gives_no_lease_counts_as_refused() {
    let redis = Redis::start().await;
    let (_link, cache) = connected(&redis, PATIENCE).await;
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    cache.entry::<u64>(key!("price")).or_load(async { 1 }).await;
    assert_eq!(fills(&cache), (0, 1));
}
