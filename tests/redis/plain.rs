//! Leases and fills that go around the full script.

use std::time::Duration;

use cachekit::backend::{Action, Lease, Reply};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Proxy, Redis, eventually, eventually_some};

use crate::support::*;

async fn leased(backend: &RedisBackend, key: &str) -> Lease {
    match apply(backend, key, lease()).await {
        Reply::Leased(lease) => lease,
        other => panic!("expected a lease, got {other:?}"),
    }
}

fn fill(Lease { token, .. }: Lease, version: u64) -> Action {
    let value = value(version);
    Action::Fill { token, value }
}

/// Loads keys until one needs no call of the full script, and returns how many other scripts it ran.
async fn until_loads_are_plain(redis: &Redis, backend: &RedisBackend) -> u64 {
    // The full script's first call is an `EVAL` too.
    apply(backend, "first", evict(None)).await;
    eventually_some("a load needs no full script", || async {
        let key = fastrand::u64(..).to_string();
        let (full, other) = (calls(redis, "evalsha").await, calls(redis, "eval").await);
        let filled = apply(backend, &key, fill(leased(backend, &key).await, 1)).await;
        assert!(matches!(filled, Reply::Filled(_)));
        let is_plain = calls(redis, "evalsha").await == full;
        is_plain.then_some(calls(redis, "eval").await - other)
    })
    .await
}

#[tokio::test]
async fn a_load_runs_no_script_where_set_has_ifeq() {
    for release in releases() {
        let redis = release.start().await;
        let backend = open(&redis.url());
        let version = &backend.servers().await.unwrap()[0].version;
        let has_ifeq = !version.starts_with(['6', '7']);
        let scripts = until_loads_are_plain(&redis, &backend).await;
        assert_eq!(scripts, u64::from(!has_ifeq), "{version}");
    }
}

#[tokio::test]
async fn a_plain_fill_stores_what_the_script_would_and_only_under_its_lease() {
    for release in releases() {
        let redis = release.start().await;
        let backend = open(&redis.url());
        until_loads_are_plain(&redis, &backend).await;
        let first = leased(&backend, "key").await;
        apply(&backend, "key", evict(None)).await;
        assert_eq!(apply(&backend, "key", fill(first, 1)).await, Reply::Lost);
        assert_eq!(read(&backend, "key").await.bytes, None);

        let ended = leased(&backend, "key").await;
        apply(&backend, "key", evict(None)).await;
        let second = leased(&backend, "key").await;
        assert_eq!(apply(&backend, "key", fill(ended, 1)).await, Reply::Lost);
        let filled = apply(&backend, "key", fill(second, 2)).await;
        assert_eq!(apply(&backend, "key", fill(second, 3)).await, Reply::Lost);
        assert_eq!(version_in(&read(&backend, "key").await), Some(2));
        assert!(redis.query::<i64>(&["PTTL", "key"]).await > 200_000);
        let (nonce, life) = (1, LONG);
        let marked = apply(&backend, "key", Action::Mark { nonce, life }).await;
        assert!(
            matches!(marked, Reply::Marked { generation, .. } if filled == Reply::Filled(generation))
        );

        let third = leased(&backend, "fenced").await;
        apply(&backend, "fenced", fence(1)).await;
        assert_eq!(apply(&backend, "fenced", fill(third, 1)).await, Reply::Lost);
        assert_eq!(apply(&backend, "fenced", lease()).await, Reply::Fenced);
    }
}

#[tokio::test]
async fn a_plain_fill_that_meets_a_floor_or_a_full_server_gets_the_scripts_answer() {
    for release in releases() {
        let redis = release.start().await;
        let backend = open(&redis.url());
        let (version, life) = (5.into(), LONG);
        for (key, loaded, is_stored) in [("older", 4, false), ("newer", 6, true)] {
            until_loads_are_plain(&redis, &backend).await;
            let lease = leased(&backend, key).await;
            let floor = Some(cachekit::backend::Floor { version, life });
            apply(&backend, key, Action::Floor(floor)).await;
            let reply = apply(&backend, key, fill(lease, loaded)).await;
            assert_eq!(matches!(reply, Reply::Filled(_)), is_stored, "{reply:?}");
            let floor = apply(&backend, key, Action::Floor(None)).await;
            assert!(matches!(floor, Reply::Floor(Some(_))));
        }
        until_loads_are_plain(&redis, &backend).await;
        let lease = leased(&backend, "key").await;
        redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
        assert_eq!(apply(&backend, "key", fill(lease, 1)).await, Reply::NoRoom);
    }
}

#[tokio::test]
async fn a_lease_from_another_connection_is_filled_by_the_script() {
    let redis = Redis::start().await;
    let (first, second) = (open(&redis.url()), open(&redis.url()));
    until_loads_are_plain(&redis, &first).await;
    until_loads_are_plain(&redis, &second).await;
    let lease = leased(&first, "key").await;
    let scripts = calls(&redis, "evalsha").await;
    assert!(matches!(
        apply(&second, "key", fill(lease, 1)).await,
        Reply::Filled(_)
    ));
    assert_eq!(calls(&redis, "evalsha").await, scripts + 1);
}

#[tokio::test]
async fn a_value_is_never_dated_before_its_lease() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    for _ in 0..5 {
        // A slow handshake leaves the estimate of the server's clock early.
        link.delay(Duration::from_millis(7));
        let backend = open(&link.reroute(&redis.url()));
        leased(&backend, &fastrand::u64(..).to_string()).await;
        link.heal();
        let key = fastrand::u64(..).to_string();
        let (seconds, micros): (u64, u64) = redis.query(&["TIME"]).await;
        let filled = apply(&backend, &key, fill(leased(&backend, &key).await, 1)).await;
        let before = seconds * 1000 + micros / 1000;
        assert!(matches!(filled, Reply::Filled(it) if it.began >= before));
    }
}

#[tokio::test]
async fn a_plain_lease_that_is_refused_gets_the_scripts_answer() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    apply(&backend, "fenced", fence(1)).await;
    until_loads_are_plain(&redis, &backend).await;
    assert_eq!(apply(&backend, "fenced", lease()).await, Reply::Fenced);
    until_loads_are_plain(&redis, &backend).await;
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    assert_eq!(apply(&backend, "new", lease()).await, Reply::NoRoom);
}

#[tokio::test]
async fn a_plain_lease_that_is_sent_again_brings_back_no_token() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let (backend, writer) = (open(&link.reroute(&redis.url())), open(&redis.url()));
    until_loads_are_plain(&redis, &backend).await;
    link.hold_replies();
    let first = async {
        eventually("the lease lands", || redis.query(&["EXISTS", "key"])).await;
        let Reply::Held { token, .. } = apply(&writer, "key", lease()).await else {
            panic!("expected a lease at the key");
        };
        apply(&writer, "key", evict(None)).await;
        link.close_connections();
        link.heal();
        token
    };
    let (reply, token) = tokio::join!(apply(&backend, "key", lease()), first);
    assert!(matches!(reply, Reply::Leased(lease) if lease.token != token));
    let value = value(1);
    assert_eq!(
        apply(&writer, "key", Action::Fill { token, value }).await,
        Reply::Lost
    );
}
