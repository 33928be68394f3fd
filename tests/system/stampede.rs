//! 100,000 callers at once against a frozen Redis leave nothing behind.

use std::time::Duration;

use cachekit::{Cache, key};
use cachekit_redis::RedisBackend;
use cachekit_tests::host::{output_of, resident_kib};
use cachekit_tests::{PATIENCE, Redis, eventually, skip};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

const CALLERS: u32 = 100_000;
const ROUNDS: usize = 4;

/// Memory is measured for the whole process, so the test runs again in one of its own.
#[test]
fn a_stampede_against_a_frozen_redis_leaves_memory_tasks_and_connections_flat() {
    const ALONE: &str = "CACHEKIT_TEST_ALONE";
    if resident_kib().is_none() {
        return skip("memory is read from Linux's /proc");
    }
    if std::env::var_os(ALONE).is_some() {
        return stampedes();
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let output = output_of(again.args(["stampede::", "--nocapture"]).env(ALONE, "1"));
    println!(
        "{}",
        output
            .lines()
            .filter(|line| line.starts_with("round"))
            .collect::<Vec<_>>()
            .join("\n")
    );
    assert!(output.contains("1 passed"), "{output}");
}

#[tokio::main(flavor = "current_thread")]
async fn stampedes() {
    let redis = Redis::start().await;
    let cache = Cache::builder(RedisBackend::open(redis.url()).unwrap()).build();
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let connections = || async { redis.info::<u32>("connected_clients").await.unwrap() };
    let is_serving = || async { call(cache.clone(), 0).await == 0 && cache.stats().trusted };
    eventually("the cache serves", is_serving).await;
    // Counting connections opens one, whose task takes a moment to end.
    let (connections_before, tasks_before) = (connections().await, tasks());

    let mut resident = Vec::new();
    for round in 1..=ROUNDS {
        redis.freeze();
        let mut callers = JoinSet::new();
        for caller in 0..CALLERS {
            let cache = cache.clone();
            callers.spawn(async move { assert_eq!(call(cache, caller).await, caller) });
        }
        tokio::time::timeout(2 * PATIENCE, callers.join_all())
            .await
            .expect("every caller returns");
        redis.thaw();

        eventually("the cache serves again", is_serving).await;
        eventually("connections close", || async {
            connections().await <= connections_before
        })
        .await;
        eventually("tasks end", || async { tasks() <= tasks_before }).await;
        resident.push(resident_kib().unwrap());
        println!(
            "round {round}: {} KiB, {} tasks, {} connections",
            resident[round - 1],
            tasks(),
            connections().await - 1
        );
    }
    // The allocator keeps what the first rounds needed. A leak would go on growing.
    let (warm, last) = (resident[0].max(resident[1]), resident[ROUNDS - 1]);
    assert!(
        last <= warm + warm / 10 + 16 * 1024,
        "resident KiB: {resident:?}"
    );
}

async fn call(cache: Cache, id: u32) -> u32 {
    let entry = cache
        .entry::<u32>(key!("row:{id}"))
        .ttl(Duration::from_secs(1));
    entry.or_load(async move { id }).await
}
