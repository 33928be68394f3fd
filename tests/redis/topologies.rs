//! Failovers and resharding, as the backend sees them.

use std::cell::Cell;

use cachekit::backend::{Backend, Reply};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Cluster, Proxy, Redis, Sentinel, eventually};
use futures_util::future::join_all;

use crate::shop::Shop;
use crate::support::*;

/// Sentinels can then neither demote `primary` nor disconnect its clients.
async fn resist_demotion(primary: &Redis) {
    let forbid = "ACL SETUSER default -slaveof -replicaof -client";
    primary.run(&Vec::from_iter(forbid.split(' '))).await;
}

async fn eventually_in_a_new_era(backend: &RedisBackend, key: &str, old: u64) {
    eventually("the new primary answers", || async {
        let is_new = try_read(backend, key).await.is_ok_and(|r| r.era != old);
        is_new && ping(backend).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_failover_is_followed_while_the_old_primary_still_calls_itself_one() {
    let group = Sentinel::start().await;
    let backend = open(&group.url());
    let era = read(&backend, "key").await.era;
    let old = group.primary().await;
    resist_demotion(old).await;
    group.fail_over().await;
    eventually_in_a_new_era(&backend, "key", era).await;
    assert!(old.is_primary().await);
    apply(&backend, "key", put(1)).await;
    assert!(
        group
            .primary()
            .await
            .query::<bool>(&["EXISTS", "key"])
            .await
    );
}

#[tokio::test]
async fn a_write_that_went_to_the_old_primary_reaches_the_new_one_when_its_instance_does() {
    let group = Sentinel::start().await;
    let link = Proxy::to(group.sentinels()[0].port());
    let writer = Shop::patient(&link.reroute(&group.url()));
    writer.comes_to_hit(0).await;
    resist_demotion(group.primary().await).await;
    link.cut();
    group.fail_over().await;
    let reader = writer.peer(Shop::patient(&group.url()));
    reader.comes_to_hit(0).await;
    writer.set_price(1).await;
    assert_eq!(reader.price().await, 0);
    link.heal();
    eventually("the write is seen", || async { reader.price().await == 1 }).await;
}

#[tokio::test]
async fn a_sentinel_that_is_silent_or_behind_is_outvoted() {
    let (group, behind, silent) =
        tokio::join!(Sentinel::start(), Sentinel::start(), Redis::start());
    silent.freeze();
    group.fail_over().await;
    // Another group of the same name, which has seen no failover, stands in for a laggard.
    let (behind, current) = (behind.sentinels()[0].address(), &group.sentinels()[0]);
    let hosts = [silent.address(), behind, current.address()].join(",");
    let backend = open(&format!("redis+sentinel://{hosts}/{}", Sentinel::SERVICE));
    let primary = group.primary().await;
    eventually("writes reach the newest primary", || async {
        apply(&backend, "key", put(1)).await;
        primary.query(&["EXISTS", "key"]).await
    })
    .await;

    current.kill();
    assert_eq!(version_in(&read(&backend, "key").await), Some(1));
}

#[tokio::test]
async fn a_cluster_is_followed_through_a_planned_failover_and_a_crash() {
    let cluster = Cluster::start_replicated().await;
    let (backend, idle) = (open(&cluster.url()), open(&cluster.url()));
    let era = read(&backend, "key").await.era;
    cluster.fail_over(cluster.owner_of("key").await).await;
    assert_ne!(read(&backend, "key").await.era, era);
    cluster.settle().await;

    let era = read(&idle, "key").await.era;
    cluster.kill_primary(cluster.owner_of("key").await).await;
    eventually_in_a_new_era(&backend, "key", era).await;
    // Pings alone must find the new layout, since a cache that distrusts Redis sends nothing else.
    eventually("pings succeed", || async { ping(&idle).await.is_ok() }).await;
    eventually("both agree on the era", || async {
        read(&idle, "key").await.era == read(&backend, "key").await.era
    })
    .await;
}

#[tokio::test]
async fn steps_may_delete_a_key_and_write_it_again_while_its_slot_is_moving() {
    let cluster = Cluster::start().await;
    let backend = open(&cluster.url());
    apply(&backend, "a", lease()).await;
    let (slot, to) = (cluster.slot_of("a").await, cluster.owner_of("b").await);
    let migration = cluster.begin_migration(slot, to).await;
    let steps = vec![step("a", evict(None)), step("a", put(1))];
    assert_eq!(backend.apply(steps).await.unwrap()[1], Reply::Stored);
    migration.finish().await;
    assert_eq!(version_in(&read(&backend, "a").await), Some(1));
}

#[tokio::test]
async fn no_step_or_read_is_lost_while_slots_move_under_load() {
    join_all(releases().map(|release| async {
        let cluster = Cluster::start_with(release, 3, false).await;
        let backend = open(&cluster.url());
        let is_done = Cell::new(false);
        let worker = async |key: String| {
            for version in (0..100_000).take_while(|_| !is_done.get()) {
                let steps = [fence(1), evict(Some(1)), put(version)];
                let steps = steps.map(|action| step(&key, action));
                assert_eq!(backend.apply(steps.into()).await.unwrap()[2], Reply::Stored);
                assert_eq!(version_in(&read(&backend, &key).await), Some(version));
                apply(&backend, &key, evict(None)).await;
                let left = read(&backend, &key).await.bytes;
                assert!(left.is_none_or(|floor| floor.len() == 16));
            }
        };
        let workers = (0..8).map(|n| worker(format!("{{{}}}:{n}", n % 2)));
        let mover = async {
            for to in cluster.nodes().iter().cycle().take(6) {
                for tag in ["0", "1"] {
                    cluster.move_slot(cluster.slot_of(tag).await, to).await;
                }
            }
            is_done.set(true);
        };
        tokio::join!(join_all(workers), mover);
    }))
    .await;
}
