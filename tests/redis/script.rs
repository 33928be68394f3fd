//! What only a real server can do to the script: run out of memory, forget it, hold other data.

use cachekit::backend::{Action, Backend, Floor, NewValue, Reply};
use cachekit_tests::Redis;

use crate::support::*;

const POLICIES: [&str; 8] = [
    "noeviction",
    "allkeys-lru",
    "allkeys-lfu",
    "allkeys-random",
    "volatile-lru",
    "volatile-lfu",
    "volatile-random",
    "volatile-ttl",
];

#[tokio::test]
async fn fences_evictions_and_puts_land_on_a_full_server_under_every_policy() {
    for release in releases() {
        let redis = release.start().await;
        let backend = open(&redis.url());
        for policy in POLICIES {
            redis.run(&["CONFIG", "SET", "maxmemory", "0"]).await;
            redis.run(&["FLUSHALL"]).await;
            redis
                .run(&["CONFIG", "SET", "maxmemory-policy", policy])
                .await;
            apply(&backend, "old", put(1)).await;
            redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;

            assert_eq!(apply(&backend, "new", lease()).await, Reply::NoRoom);
            assert_eq!(apply(&backend, "old", evict(None)).await, Reply::Done);
            let left = read(&backend, "old").await.bytes;
            let is_at_most_a_floor = left.as_ref().is_none_or(|bytes| bytes.len() == 16);
            assert!(is_at_most_a_floor, "{policy}: {left:?}");
            // In one call, since the server may drop any of these keys between two.
            let steps = vec![
                step("fenced", fence(1)),
                step("fenced", lease()),
                step("put", put(2)),
                step("put", put(1)),
                step("new", lease()),
            ];
            let replies = backend.apply(steps).await.unwrap();
            let expected = [Reply::Fenced, Reply::Stored, Reply::Older, Reply::NoRoom];
            assert_eq!(replies[1..], expected, "{policy}");
            ping(&backend).await.unwrap();
        }
    }
}

#[tokio::test]
async fn an_eviction_does_not_let_the_rest_of_its_batch_overfill_the_server() {
    for release in releases() {
        let redis = release.start().await;
        let backend = open(&redis.url());
        let mut leases = Vec::new();
        for key in ["evicted", "abandoned", "filled"] {
            let Reply::Leased(lease) = apply(&backend, key, lease()).await else {
                panic!("expected a lease");
            };
            leases.push(lease);
        }
        redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
        let fill = Action::Fill {
            token: leases[2].token,
            value: value(1),
        };
        let steps = vec![
            step("evicted", evict(None)),
            step("filled", fill),
            step("abandoned", Action::Abandon(leases[1])),
        ];
        let replies = backend.apply(steps).await.unwrap();
        assert_eq!(replies, [Reply::Done, Reply::NoRoom, Reply::Done]);
        assert_eq!(redis.query::<Vec<String>>(&["KEYS", "*"]).await, ["filled"]);
    }
}

#[tokio::test]
async fn each_step_of_a_long_batch_sees_one_time() {
    let redis = Redis::start().await;
    // More leases than a millisecond has microseconds.
    let steps = (0..1100).map(|n| step(&n.to_string(), lease()));
    for reply in open(&redis.url()).apply(steps.collect()).await.unwrap() {
        let Reply::Leased(lease) = reply else {
            panic!("expected a lease");
        };
        let term = lease.deadline - lease.token.minted / 1000;
        assert_eq!(u128::from(term), LONG.as_millis());
    }
}

#[tokio::test]
async fn a_lost_script_is_sent_again_once() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    apply(&backend, "key", put(1)).await;
    redis.run(&["SCRIPT", "FLUSH"]).await;
    for version in 2..5 {
        assert_eq!(apply(&backend, "key", put(version)).await, Reply::Stored);
    }
    assert_eq!(calls(&redis, "eval").await, 2);
}

#[tokio::test]
async fn somebody_elses_data_of_any_type_is_replaced() {
    let planted: [&[&str]; 7] = [
        &["SET", "key", "a string that is longer than any header"],
        &["SET", "key", ""],
        &["SET", "key", "42"],
        &["HSET", "key", "a", "b"],
        &["RPUSH", "key", "a"],
        &["ZADD", "key", "1", "a"],
        &["XADD", "key", "*", "a", "b"],
    ];
    for release in releases() {
        let redis = release.start().await;
        let backend = open(&redis.url());
        for plant in planted {
            for action in [lease(), fence(1), put(1)] {
                redis.run(&["DEL", "key"]).await;
                redis.run(plant).await;
                read(&backend, "key").await;
                let reply = apply(&backend, "key", action).await;
                let took_effect = matches!(
                    reply,
                    Reply::Leased(_) | Reply::Raised { .. } | Reply::Stored
                );
                assert!(took_effect, "{plant:?}: {reply:?}");
                assert_eq!(read(&backend, "key").await.bytes.unwrap()[0], 0xC1);
                assert!(redis.query::<i64>(&["PTTL", "key"]).await > 0);
            }
        }
    }
}

#[tokio::test]
async fn damaged_records_are_read_as_the_rules_read_them() {
    let redis = Redis::start().await;
    let (backend, mut connection) = (open(&redis.url()), redis.connection().await);
    let mut rng = fastrand::Rng::with_seed(7);
    for (kind, len) in (0..7).flat_map(|kind| (1..160).map(move |len| (kind, len))) {
        // Every time in it is far in the future, so the outcome does not depend on the clock.
        let noise = std::iter::repeat_with(|| rng.u8(2..8));
        let bytes: Vec<u8> = [0xC1, kind].into_iter().chain(noise).take(len).collect();
        let mut plant = redis::cmd("SET");
        plant.arg("key").arg(&bytes).arg("EX").arg(300);
        plant.exec_async(&mut connection).await.unwrap();
        let probe = step("key", Action::Floor(None));
        backend.apply(vec![probe.clone()]).await.unwrap();

        let found = read(&backend, "key").await;
        let planted = cachekit::backend::Contents {
            bytes: bytes.into(),
            expires: found.now + 300_000,
        };
        let (expected, _) = probe.apply(Some(planted), found.now * 1000);
        let expected = expected.map(|contents| contents.bytes);
        assert_eq!(found.bytes, expected, "kind {kind}, {len} bytes");
    }
}

#[tokio::test]
async fn a_step_that_changes_nothing_writes_nothing() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    let stamp = || Action::Stamp {
        nonce: 1,
        life: LONG,
    };
    let floor = |version: u64, life| {
        let version = version.into();
        Action::Floor(Some(Floor { version, life }))
    };
    let Reply::Leased(mut other) = apply(&backend, "leased", lease()).await else {
        panic!("expected a lease");
    };
    other.token.nonce ^= 1;
    let setup = vec![
        step("value", put(5)),
        step("stamp", stamp()),
        step("floor", floor(5, LONG)),
        step("fenced", fence(1)),
        step("fenced", fence(2)),
    ];
    backend.apply(setup).await.unwrap();

    let changes = || redis.info::<u64>("rdb_changes_since_last_save");
    let before = changes().await.unwrap();
    let fill = Action::Fill {
        token: other.token,
        value: value(1),
    };
    let idle_steps = vec![
        step("absent", evict(None)),
        step("value", lease()),
        step("value", put(4)),
        step("value", fill.clone()),
        step("value", Action::Floor(None)),
        step("leased", lease()),
        step("leased", fill),
        step("leased", Action::Abandon(other)),
        step("stamp", stamp()),
        step("floor", floor(4, LONG)),
        step("floor", floor(5, LONG / 2)),
        step("floor", evict(None)),
        step("fenced", lease()),
        step("fenced", evict(None)),
    ];
    backend.apply(idle_steps).await.unwrap();
    assert_eq!(changes().await, Some(before));
}

#[tokio::test]
async fn a_key_lasts_as_long_as_the_longest_thing_in_it() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    let minutes_left = || async { (redis.query::<i64>(&["TTL", "key"]).await + 59) / 60 };
    let long_lived = NewValue {
        life: LONG * 2,
        ..value(1)
    };
    apply(&backend, "key", put_value(1, long_lived)).await;
    assert_eq!(minutes_left().await, 10);

    let refresh = Action::Lease {
        nonce: 1,
        term: LONG,
        life: LONG,
        replaces: read(&backend, "key").await.bytes.map(|b| b.slice(16..48)),
        keep_value: true,
    };
    let Reply::Leased(lease) = apply(&backend, "key", refresh).await else {
        panic!("expected a lease");
    };
    assert_eq!(minutes_left().await, 10);
    apply(&backend, "key", Action::Abandon(lease)).await;
    assert_eq!(minutes_left().await, 10);

    apply(&backend, "key", fence(1)).await;
    assert_eq!(minutes_left().await, 5);
    let floor = Floor {
        version: 1.into(),
        life: LONG * 3,
    };
    apply(&backend, "key", Action::Floor(Some(floor))).await;
    apply(&backend, "key", evict(Some(1))).await;
    assert_eq!(minutes_left().await, 15);

    let endless = NewValue {
        life: std::time::Duration::MAX,
        ..value(2)
    };
    apply(&backend, "key", put_value(2, endless)).await;
    assert!(minutes_left().await > 100 * 365 * 24 * 60);
}
