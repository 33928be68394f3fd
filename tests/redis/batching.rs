//! Who shares a request, and what callers that give up leave behind.

use cachekit::backend::{Backend, NewValue};
use cachekit_tests::{Proxy, Redis, eventually};
use futures_util::future::join_all;
use futures_util::poll;

use crate::support::*;

#[tokio::test]
async fn concurrent_reads_share_an_mget_that_names_each_key_once() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    for n in 0..100 {
        apply(&backend, &format!("key:{n}"), put(n)).await;
    }
    apply(&backend, "common", put(1000)).await;
    redis.run(&["CONFIG", "RESETSTAT"]).await;

    let reads = (0..30).map(|n| backend.read(vec![format!("key:{n}").into(), "common".into()]));
    for (n, readings) in (0..).zip(join_all(reads).await) {
        let versions: Vec<_> = readings.unwrap().iter().map(version_in).collect();
        assert_eq!(versions, [Some(n), Some(1000)]);
    }
    assert_eq!(calls(&redis, "mget").await, 1);
    assert_eq!(redis.info("keyspace_hits").await, Some(31));
}

#[tokio::test]
async fn concurrent_steps_share_script_calls_of_a_limited_size() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    ping(&backend).await.unwrap();
    redis.run(&["CONFIG", "RESETSTAT"]).await;
    let applies = (0..1280).map(|n| backend.apply(vec![step(&n.to_string(), put(n))]));
    assert!(join_all(applies).await.iter().all(Result::is_ok));
    assert!((10..40).contains(&calls(&redis, "evalsha").await));
    assert_eq!(redis.query::<u64>(&["DBSIZE"]).await, 1280);
}

#[tokio::test]
async fn large_values_travel_in_batches_of_their_own() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    ping(&backend).await.unwrap();
    redis.run(&["CONFIG", "RESETSTAT"]).await;
    let large = NewValue {
        body: vec![0; 1 << 20].into(),
        ..value(1)
    };
    let keys: Vec<_> = (0..8).map(|n| n.to_string()).collect();
    let store = |key| apply(&backend, key, put_value(1, large.clone()));
    join_all(keys.iter().map(|key| store(key))).await;
    // Their evictions share one call, which goes first.
    assert_eq!(calls(&redis, "evalsha").await, 1 + 8);

    read(&backend, "0").await;
    join_all(keys.iter().map(|key| read(&backend, key))).await;
    assert_eq!(calls(&redis, "mget").await, 1 + 8);
}

#[tokio::test]
async fn a_read_is_sent_at_once_and_never_shares_one_that_was_sent_before_it() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let (reader, writer) = (open(&link.reroute(&redis.url())), open(&redis.url()));
    ping(&reader).await.unwrap();
    redis.run(&["CONFIG", "RESETSTAT"]).await;

    link.hold_replies();
    let mut reads = Vec::new();
    for version in 1..=20 {
        apply(&writer, "key", put(version)).await;
        let reader = reader.clone();
        reads.push(tokio::spawn(async move { read(&reader, "key").await }));
        eventually("the read reaches the server", || async {
            calls(&redis, "mget").await == version
        })
        .await;
    }
    link.heal();
    for (version, read) in (1..).zip(reads) {
        assert_eq!(version_in(&read.await.unwrap()), Some(version));
    }
}

#[tokio::test]
async fn callers_that_gave_up_on_a_frozen_server_leave_nothing_behind() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let backend = open(&link.reroute(&redis.url()));
    ping(&backend).await.unwrap();
    let tasks = live_tasks();

    redis.freeze();
    let mut callers = Vec::new();
    for n in 0..100_000 {
        let mut caller = backend.read(vec![format!("key:{n}").into()]);
        assert!(poll!(&mut caller).is_pending());
        callers.push(caller);
        tokio::task::coop::consume_budget().await;
    }
    drop(callers);

    redis.thaw();
    ping(&backend).await.unwrap();
    assert_eq!((live_tasks(), link.accepted_connections()), (tasks, 2));
    // Whatever was kept of a caller has been sent or dropped by now.
    let sent = redis.info::<u64>("keyspace_misses").await.unwrap();
    assert!(sent <= 2048 + 32 * 256 + 100, "{sent} were sent");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn more_callers_than_the_queue_holds_are_all_answered() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    apply(&backend, "key", put(7)).await;
    let callers = (0..30_000).map(|_| {
        let backend = backend.clone();
        tokio::spawn(async move { version_in(&read(&backend, "key").await) })
    });
    for caller in callers.collect::<Vec<_>>() {
        assert_eq!(caller.await.unwrap(), Some(7));
    }
}
