//! What `RedisBackend::servers` finds.

use cachekit_redis::{Concern, RedisBackend};
use cachekit_tests::{Cluster, Redis, Sentinel};

use crate::support::{open, releases};

#[tokio::test]
async fn a_report_gives_each_releases_settings() {
    for release in releases() {
        let limits = ["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"];
        let redis = release.args(limits).start().await;
        let server = open(&redis.url()).servers().await.unwrap().remove(0);
        let field = format!("{}_version", server.product.to_lowercase());
        assert_eq!(Some(server.version), redis.info(&field).await);
        assert_eq!(server.address, redis.address());
        assert_eq!(server.max_memory, Some(1 << 30));
        assert_eq!(server.persists, Some(false));
        assert_eq!(server.concerns, [Concern::MayEvictFences]);
    }
}

#[tokio::test]
async fn a_report_needs_no_config_and_assumes_the_worst_without_it() {
    let redis = Redis::start_with(&["--rename-command", "CONFIG", ""]).await;
    let backend = RedisBackend::builder(redis.url()).keep_warm(true).build();
    let server = backend.unwrap().servers().await.unwrap().remove(0);
    assert_eq!(server.persists, None);
    let expected = [Concern::GoesBackInTime, Concern::NoMemoryLimit];
    assert_eq!(server.concerns, expected);
}

#[tokio::test]
async fn a_report_covers_every_primary_and_describes_a_replica() {
    let (group, cluster) = tokio::join!(Sentinel::start(), Cluster::start());
    let servers = open(&group.url()).servers().await.unwrap();
    assert_eq!(servers[0].address, group.primary().await.address());
    assert_eq!((servers.len(), servers[0].replicas), (1, 1));
    let replica = open(&group.replica().await.url()).servers().await.unwrap();
    assert_eq!(replica[0].concerns[0], Concern::Replica);

    let servers = open(&cluster.url()).servers().await.unwrap();
    let mut found: Vec<_> = servers.into_iter().map(|server| server.address).collect();
    let mut nodes: Vec<_> = cluster.nodes().iter().map(Redis::address).collect();
    found.sort();
    nodes.sort();
    assert_eq!(found, nodes);
}
