//! Redis 6.2.6 puts the report of an expired key inside the reply to `MGET`, and so shifts every
//! later reply.

use std::time::Duration;

use cachekit::backend::Backend;
use cachekit::{Cache, NearCache};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Release, eventually};

use crate::support::*;

const KEYS: u64 = 8;

/// Reads a tracked key that has expired, with other reads in flight behind it.
async fn read_behind_an_expired_key(server: &Proxied) {
    let (redis, backend) = (server.redis(), open(&server.url));
    let cache = Cache::builder(backend.clone()).near_cache(NearCache::strict());
    let _watcher = cache.build();
    for n in 0..KEYS {
        apply(&backend, &n.to_string(), put(n)).await;
    }
    redis.run(&["DEBUG", "SET-ACTIVE-EXPIRE", "0"]).await;
    redis.run(&["PEXPIRE", "0", "1000"]).await;
    read(&backend, "0").await;
    tokio::time::sleep(Duration::from_millis(1001)).await;

    redis.run(&["CONFIG", "RESETSTAT"]).await;
    server.link.hold_replies();
    let mut reads = Vec::new();
    for n in 0..KEYS {
        let backend: RedisBackend = backend.clone();
        let read = async move { backend.read(vec![n.to_string().into()]).await };
        reads.push(tokio::spawn(read));
        let has_arrived = || async { calls(redis, "mget").await > n };
        eventually("the read reaches the server", has_arrived).await;
    }
    server.link.heal();
    let mut versions = Vec::new();
    for read in reads {
        versions.push(read.await.unwrap().map(|all| version_in(&all[0])).ok());
    }
    let expected = (0..KEYS).map(|n| Some(Some(n).filter(|n| *n != 0)));
    assert_eq!(versions, Vec::from_iter(expected));
}

#[tokio::test]
async fn a_server_with_the_bug_is_not_asked_to_track() {
    let Some(release) = Release::Redis6_2.builder() else {
        return;
    };
    let server = Proxied::start(Topology::Standalone, release).await;
    let version = server.redis().info::<String>("redis_version").await;
    assert_eq!(version.as_deref(), Some("6.2.6"));
    read_behind_an_expired_key(&server).await;
    assert_eq!(server.redis().info("tracking_clients").await, Some(0));
    assert_eq!(server.link.accepted_connections(), 2);
}

#[tokio::test]
async fn no_shifted_reply_is_served_by_a_server_that_hides_its_version() {
    let Some(release) = Release::Redis6_2.builder() else {
        return;
    };
    for topology in [Topology::Standalone, Topology::Cluster] {
        let server = Proxied::start(topology, release.clone()).await;
        (server.link).rewrite_replies("redis_version:6.2.6", "redis_version:7.0.0");
        // This release announces its own port whatever it is told later.
        let ports = [server.redis().port(), server.link.port()];
        let [own, proxied] = ports.map(|port| format!(":{port}\r\n"));
        server.link.rewrite_replies(&own, &proxied);
        read_behind_an_expired_key(&server).await;
        assert_eq!(server.link.accepted_connections(), 4, "{topology:?}");
    }
}
