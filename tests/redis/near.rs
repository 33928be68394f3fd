//! The strict near cache on each topology.

use std::time::Duration;

use cachekit::NearCache;
use cachekit_redis::RedisBackend;
use cachekit_tests::{Cluster, Proxy, Redis, Sentinel, eventually};

use crate::shop::{ENTRY, Shop, cache_on};

/// Wide enough that a busy machine still gets near hits.
const WINDOW: Duration = Duration::from_millis(50);

fn near(url: &str) -> Shop {
    let cache = cache_on(RedisBackend::open(url).unwrap());
    Shop::with(cache.near_cache(NearCache::strict_within(WINDOW)))
}

/// `owner` is the server that holds the entry.
async fn is_never_stale(url: &str, owner: &Redis) {
    let reader = near(url);
    let writer = reader.peer(Shop::patient(url));
    for price in 0..5 {
        reader.comes_to_hit_near(price).await;
        writer.set_price(price + 1).await;
    }

    // The server forgets what a connection had read, so it reports the write to nobody.
    reader.comes_to_hit_near(5).await;
    owner.run(&["CLIENT", "KILL", "TYPE", "normal"]).await;
    writer.set_price(6).await;
    // Its reads on a new connection must not vouch for what it read on the old one.
    eventually("it has reconnected", || async {
        reader.cache.ping().await.is_ok()
    })
    .await;
    reader.comes_to_hit_near(6).await;

    let loads = reader.stats().loads;
    owner.run(&["FLUSHALL"]).await;
    eventually("the flushed entry is loaded again", || async {
        assert_eq!(reader.price().await, 6);
        reader.stats().loads > loads
    })
    .await;

    reader.comes_to_hit_near(6).await;
    owner.freeze();
    tokio::time::sleep(WINDOW).await;
    let near_hits = reader.stats().near_hits;
    assert_eq!([reader.price().await, reader.price().await], [6; 2]);
    assert_eq!(reader.stats().near_hits, near_hits);
    owner.thaw();
    reader.comes_to_hit_near(6).await;
}

#[tokio::test]
async fn on_one_server_it_survives_writes_cuts_flushes_and_silence() {
    let redis = Redis::start().await;
    is_never_stale(&redis.url(), &redis).await;
}

#[tokio::test]
async fn under_sentinel_it_survives_writes_cuts_flushes_and_silence() {
    let group = Sentinel::start().await;
    is_never_stale(&group.url(), group.primary().await).await;
}

#[tokio::test]
async fn on_a_cluster_it_survives_writes_cuts_flushes_and_silence() {
    let cluster = Cluster::start().await;
    is_never_stale(&cluster.url(), cluster.owner_of(ENTRY).await).await;
}

#[tokio::test]
async fn a_reader_that_cannot_hear_of_a_write_stops_serving_before_it_returns() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let reader = near(&link.reroute(&redis.url()));
    let writer = reader.peer(Shop::patient(&redis.url()));
    reader.comes_to_hit_near(0).await;
    link.hold_replies();
    writer.set_price(1).await;
    assert_eq!(reader.price().await, 1);
    link.heal();
    reader.comes_to_hit_near(1).await;
}

#[tokio::test]
async fn it_follows_a_slot_that_moves_and_a_shard_that_fails_over() {
    let cluster = Cluster::start_replicated().await;
    let reader = near(&cluster.url());
    let writer = reader.peer(Shop::patient(&cluster.url()));
    let (from, primaries) = (cluster.owner_of(ENTRY).await, cluster.primaries().await);
    let to = primaries
        .iter()
        .find(|node| node.port() != from.port())
        .unwrap();

    reader.comes_to_hit_near(0).await;
    let migration = cluster
        .begin_migration(cluster.slot_of(ENTRY).await, to)
        .await;
    migration.move_keys().await;
    writer.set_price(1).await;
    reader.comes_to_hit_near(1).await;
    migration.finish().await;
    writer.set_price(2).await;
    reader.comes_to_hit_near(2).await;

    cluster.fail_over(to).await;
    // No invalidation reaches the old primary by way of replication.
    to.stall_replication().await;
    writer.set_price(3).await;
    reader.comes_to_hit_near(3).await;
}
