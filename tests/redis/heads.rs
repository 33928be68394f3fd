//! Reading a key's generation without its value.

use bytes::Bytes;
use cachekit::backend::{Action, Backend, HEAD_LEN, Reply};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Cluster, Redis, eventually};

use crate::support::*;

async fn heads(backend: &RedisBackend, keys: &[&'static str]) -> Vec<Option<usize>> {
    let keys = keys.iter().map(|&key| Bytes::from(key)).collect();
    let readings = backend.read_heads(keys).await.unwrap();
    let lengths = readings.into_iter().map(|head| Some(head.bytes?.len()));
    lengths.collect()
}

#[tokio::test]
async fn a_head_is_short_and_a_key_of_another_type_has_none() {
    for release in releases() {
        let redis = release.start().await;
        let backend = open(&redis.url());
        apply(&backend, "large", put_value(1, large_value(1, 100_000))).await;
        redis.run(&["HSET", "hash", "a", "b"]).await;
        let found = heads(&backend, &["hash", "large", "missing"]).await;
        assert_eq!(found, [None, Some(HEAD_LEN), None]);
    }
}

#[tokio::test]
async fn heads_do_not_wait_for_the_reply_to_a_concurrent_read() {
    for topology in TOPOLOGIES {
        let server = Proxied::start(topology, Redis::builder()).await;
        let (redis, backend) = (server.redis(), open(&server.url));
        read(&backend, "entry").await;
        redis.run(&["CONFIG", "RESETSTAT"]).await;
        server.link.hold_replies();
        let have_arrived =
            || async { (calls(redis, "mget").await, calls(redis, "getrange").await) == (1, 3) };
        let release = async {
            eventually("all four commands arrive", have_arrived).await;
            server.link.heal();
        };
        let keys = ["a", "b", "c", "a"];
        let (_, found, ()) = tokio::join!(read(&backend, "entry"), heads(&backend, &keys), release);
        assert_eq!(found, [None; 4]);
    }
}

#[tokio::test]
async fn heads_and_marks_follow_a_key_while_its_slot_is_moving() {
    let cluster = Cluster::start().await;
    let backend = open(&cluster.url());
    let old_era = read(&backend, "a").await.era;
    let (slot, to) = (cluster.slot_of("a").await, cluster.owner_of("b").await);
    let migration = cluster.begin_migration(slot, to).await;
    let mark = Action::Mark {
        nonce: 1,
        life: LONG,
    };
    let Reply::Marked { era, .. } = apply(&backend, "a", mark).await else {
        panic!("expected a mark");
    };
    assert_ne!(era, old_era);
    assert_eq!(era, read(&backend, "b").await.era);
    assert_eq!(heads(&backend, &["a", "{a}2"]).await, [Some(38), None]);
    migration.finish().await;
}

#[tokio::test]
async fn a_full_server_makes_no_mark_and_still_reports_a_generation() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    apply(&backend, "value", put(1)).await;
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    let mark = || Action::Mark {
        nonce: 1,
        life: LONG,
    };
    assert_eq!(apply(&backend, "empty", mark()).await, Reply::NoRoom);
    let reply = apply(&backend, "value", mark()).await;
    assert!(matches!(reply, Reply::Marked { .. }), "{reply:?}");
}
