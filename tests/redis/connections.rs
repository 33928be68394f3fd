//! Connections that end, go silent or lead to a server that has changed.

use std::time::{Duration, SystemTime};

use cachekit::backend::{Backend, BackendErrorKind};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Proxy, Redis, eventually};
use tokio::runtime::{Builder, Runtime};

use crate::support::*;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[tokio::test]
async fn a_closed_connection_is_replaced_without_an_error() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let backend = open(&link.reroute(&redis.url()));
    for version in 0..20 {
        apply(&backend, "key", put(version)).await;
        link.close_connections();
        assert_eq!(version_in(&read(&backend, "key").await), Some(version));
        redis.run(&["CLIENT", "KILL", "TYPE", "normal"]).await;
    }
}

#[tokio::test]
async fn a_silent_connection_is_replaced() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let backend = RedisBackend::open(link.reroute(&redis.url())).unwrap();
    apply(&backend, "key", put(1)).await;
    link.forget_connections();
    assert_eq!(version_in(&read(&backend, "key").await), Some(1));
    assert_eq!(link.accepted_connections(), 4);
}

#[tokio::test]
async fn a_server_that_never_answers_is_a_timeout() {
    let redis = Redis::start().await;
    redis.freeze();
    let builder = RedisBackend::builder(redis.url());
    let backend = builder.connection_timeout(Duration::from_millis(50));
    let error = ping(&backend.build().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), BackendErrorKind::Timeout);
}

#[test]
fn a_backend_serves_runtimes_that_end_stand_still_and_run_side_by_side() {
    let idle = runtime();
    let redis = idle.block_on(Redis::start());
    let backend = open(&redis.url());
    idle.block_on(apply(&backend, "key", put(1)));
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                for _ in 0..10 {
                    let reading = runtime().block_on(read(&backend, "key"));
                    assert_eq!(version_in(&reading), Some(1));
                }
            });
        }
    });
    idle.block_on(eventually(
        "only one pair of connections is left",
        || async { redis.info("connected_clients").await == Some(2 + 1) },
    ));
}

#[test]
fn a_call_outside_a_runtime_is_an_error() {
    use futures_util::FutureExt;
    let backend = open("redis://127.0.0.1:1");
    let error = try_read(&backend, "key").now_or_never().unwrap();
    assert!(error.unwrap_err().to_string().contains("Tokio runtime"));
}

#[tokio::test]
async fn dropping_a_backend_ends_its_connection_and_task() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let backend = open(&link.reroute(&redis.url()));
    ping(&backend).await.unwrap();
    drop(backend);
    eventually("nothing is left", || async {
        link.open_connections() == 0 && live_tasks() == 0
    })
    .await;
}

#[tokio::test]
async fn a_restart_begins_a_new_era_unless_the_cache_is_kept_warm() {
    let redis = Redis::start().await;
    let cold = open(&redis.url());
    let warm = RedisBackend::builder(redis.url()).keep_warm(true);
    let warm = warm.build().unwrap();
    let before = (read(&cold, "key").await.era, read(&warm, "key").await.era);
    assert_eq!(read(&open(&redis.url()), "key").await.era, before.0);
    redis.snapshot().await;
    redis.restart_from_snapshot().await;
    assert_ne!(read(&cold, "key").await.era, before.0);
    assert_eq!(read(&warm, "key").await.era, before.1);
}

#[tokio::test]
async fn old_and_new_clients_agree_on_the_era_after_the_replication_id_changes() {
    let redis = Redis::start().await;
    let old = open(&redis.url());
    let before = read(&old, "key").await.era;
    let _first_replica = redis.replica().await;
    let after = read(&open(&redis.url()), "key").await.era;
    assert_ne!(after, before);
    eventually("the old client agrees", || async {
        read(&old, "key").await.era == after
    })
    .await;
}

#[tokio::test]
async fn a_demoted_primary_is_not_read_from_until_it_is_promoted() {
    let (redis, other) = tokio::join!(Redis::start(), Redis::start());
    let backend = open(&redis.url());
    let before = read(&backend, "key").await.era;
    redis.follow(&other).await;
    eventually("reads are refused", || async {
        let reading = try_read(&backend, "key").await;
        reading.is_err_and(|error| error.kind() == BackendErrorKind::ReadOnly)
    })
    .await;
    redis.promote().await;
    assert_ne!(read(&backend, "key").await.era, before);
}

#[tokio::test]
async fn a_primary_that_was_just_demoted_acknowledges_no_eviction_even_of_nothing() {
    for release in releases() {
        let (redis, other) = tokio::join!(release.start(), Redis::start());
        let backend = open(&redis.url());
        ping(&backend).await.unwrap();
        let port = other.port().to_string();
        redis.run(&["REPLICAOF", "127.0.0.1", &port]).await;
        let refusal = backend.apply(vec![step("absent", evict(None))]).await;
        assert_eq!(refusal.unwrap_err().kind(), BackendErrorKind::ReadOnly);
    }
}

#[tokio::test]
async fn readings_carry_the_servers_time() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    let millis = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    eventually("the estimate is close", || async {
        let (before, now, after) = (millis(), read(&backend, "key").await.now, millis());
        (before - 5..=after + 5).contains(&now)
    })
    .await;
}
