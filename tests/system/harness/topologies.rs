//! Failovers, resharding and lag really happen.

use cachekit_tests::{Certificates, Cluster, Postgres, Redis, Release, Sentinel};

async fn get(redis: &Redis) -> String {
    redis.query(&["GET", "key"]).await
}

/// Leaves `old` on the replica and `new` on the primary.
async fn make_lag(primary: &Redis, replica: &Redis) {
    primary.run(&["SET", "key", "old"]).await;
    replica.catch_up_with(primary).await;
    replica.stall_replication().await;
    primary.run(&["SET", "key", "new"]).await;
}

#[tokio::test]
async fn a_sentinel_failover_to_a_stalled_replica_loses_a_write() {
    let settings = Redis::builder()
        .password("secret")
        .mutual_tls(&Certificates::generate());
    let group = Sentinel::start_with(settings, 1).await;
    make_lag(group.primary().await, group.replica().await).await;
    group.kill_primary().await;
    assert_eq!(get(group.primary().await).await, "old");
}

#[tokio::test]
async fn a_cluster_failover_to_a_stalled_replica_loses_a_write() {
    let cluster = Cluster::start_replicated().await;
    let primary = cluster.owner_of("key").await;
    make_lag(primary, cluster.partner_of(primary)).await;
    cluster.kill_primary(primary).await;
    assert_eq!(get(cluster.owner_of("key").await).await, "old");
    cluster.settle().await;
    cluster.fail_over(cluster.partner_of(primary)).await;
    assert_eq!(cluster.owner_of("key").await.port(), primary.port());
}

async fn a_moved_slot_takes_its_keys_along(release: Release) {
    let Some(settings) = release.builder() else {
        return;
    };
    let settings = settings.password("secret").tls(&Certificates::generate());
    let cluster = Cluster::start_with(settings, 3, false).await;
    cluster
        .owner_of("key")
        .await
        .run(&["SET", "key", "value"])
        .await;
    let other = cluster.owner_of_slot(0).await;
    assert_ne!(cluster.owner_of("key").await.port(), other.port());
    cluster.move_slot(cluster.slot_of("key").await, other).await;
    assert_eq!(get(other).await, "value");
}

#[tokio::test]
async fn redis_6_2_reshards() {
    a_moved_slot_takes_its_keys_along(Release::Redis6_2).await;
}

#[tokio::test]
async fn redis_8_reshards() {
    a_moved_slot_takes_its_keys_along(Release::Redis8).await;
}

#[tokio::test]
async fn valkey_reshards() {
    a_moved_slot_takes_its_keys_along(Release::Valkey).await;
}

#[tokio::test]
async fn a_paused_postgres_replica_shows_no_new_commit() {
    let primary = Postgres::start().await;
    primary.execute("CREATE TABLE rows (id int)").await;
    let replica = primary.replica().await;
    let count = || async {
        let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM rows");
        count
            .fetch_one(&mut replica.connection().await)
            .await
            .unwrap()
    };
    replica.pause().await;
    primary.execute("INSERT INTO rows VALUES (1)").await;
    assert_eq!(count().await, 0);
    replica.resume().await;
    replica.catch_up_with(&primary).await;
    assert_eq!(count().await, 1);
}
