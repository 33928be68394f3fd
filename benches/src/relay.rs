//! How fast one outbox relay drains a backlog, and how soon it repairs a single lost eviction.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::ensure;
use cachekit::outbox::{self, Relay};
use cachekit::{Cache, Driver, Eviction, Key, Transactional, Tx, key};
use cachekit_tests::host::Scratch;
use cachekit_tests::{MySql, PATIENCE, Postgres, Redis};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{AssertSqlSafe, Executor, Pool, SqlitePool};

use crate::Options;
use crate::subjects::cache_on;

/// The namespace that `Cache::memory()` has too.
const NAMESPACE: &str = "cachekit";
const BACKLOG: u64 = 200_000;
const REPAIRS: u64 = 20;

pub async fn run(options: &Options) -> anyhow::Result<()> {
    println!("\n### Outbox relay\n");
    println!(
        "| Database | Invalidations/s, 1 to a row | 100 to a row | Repair, median | Slowest |"
    );
    println!("|---|--:|--:|--:|--:|");
    let redis = Redis::start().await;
    let cache = cache_on(&redis.url(), NAMESPACE)?.build();

    if "Postgres".contains(&options.only) {
        let server = Postgres::start_with(&["fsync=on"]).await;
        report("Postgres", options, &cache, server.fresh_pool().await).await?;
    }
    if "MariaDB".contains(&options.only) {
        let server = MySql::start_with(&["--innodb-flush-log-at-trx-commit=1"]).await;
        report("MariaDB", options, &cache, server.fresh_pool().await).await?;
    }
    if "SQLite".contains(&options.only) {
        let files = Scratch::create();
        let file = SqliteConnectOptions::new()
            .filename(files.path().join("outbox.db"))
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal);
        report(
            "SQLite",
            options,
            &cache,
            SqlitePool::connect_with(file).await?,
        )
        .await?;
    }
    Ok(())
}

async fn report<DB: Driver>(
    name: &str,
    options: &Options,
    cache: &Cache,
    pool: Pool<DB>,
) -> anyhow::Result<()>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    outbox::migrate(&pool).await?;
    let (backlog, repairs) = match options.small {
        true => (BACKLOG / 100, 2),
        false => (BACKLOG, REPAIRS),
    };
    print!("| {name} |");
    for keys_per_row in [1, 100] {
        let mut times = Vec::new();
        for _ in 0..options.rounds.clamp(1, 3) {
            times.push(time_to_drain(cache, &pool, backlog, keys_per_row).await?);
        }
        times.sort();
        print!(
            " {:.0} |",
            backlog as f64 / times[times.len() / 2].as_secs_f64()
        );
    }

    let relay = tokio::spawn(Relay::new(cache.clone(), pool.clone()).run(std::future::pending()));
    let mut times = Vec::new();
    for id in 0..repairs {
        times.push(time_to_repair(cache, &pool, id).await?);
    }
    relay.abort();
    times.sort();
    let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
    println!(" {} ms | {} ms |", median.as_millis(), slowest.as_millis());
    Ok(())
}

fn row_key(id: &u64) -> Key {
    key!("row:{id}")
}

async fn warm(cache: &Cache, ids: &[u64]) {
    let load = |ids: Vec<u64>| async { ids.into_iter().zip(0..).collect::<HashMap<_, _>>() };
    let entries = cache.entries::<u64, u64>(ids.iter().copied(), row_key);
    entries.or_load(load).await;
}

/// Every key in the backlog has an entry to evict.
async fn time_to_drain<DB: Driver>(
    cache: &Cache,
    pool: &Pool<DB>,
    keys: u64,
    keys_per_row: usize,
) -> anyhow::Result<Duration>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let row = |ids: &[u64]| {
        let lines: Vec<_> = ids
            .iter()
            .map(|id| format!("key {}", row_key(id)))
            .collect();
        format!("('{NAMESPACE}', '{}')", lines.join("\n"))
    };
    for ids in Vec::from_iter(0..keys).chunks(10_000) {
        warm(cache, ids).await;
        let rows = ids
            .chunks(keys_per_row)
            .map(row)
            .collect::<Vec<_>>()
            .join(",");
        let sql = format!("INSERT INTO cache_invalidation (namespace, evictions) VALUES {rows}");
        pool.execute(AssertSqlSafe(sql)).await?;
    }

    let began = Instant::now();
    let rows = Relay::new(cache.clone(), pool.clone()).drain().await?;
    let time = began.elapsed();
    ensure!(
        rows * keys_per_row as u64 == keys,
        "only {rows} rows were relayed"
    );
    ensure!(
        cache.get::<u64>(row_key(&(keys - 1))).await.is_none(),
        "an entry is left"
    );
    Ok(time)
}

/// From the commit of a writer that does not reach Redis until its entry is gone.
async fn time_to_repair<DB: Driver>(
    cache: &Cache,
    pool: &Pool<DB>,
    id: u64,
) -> anyhow::Result<Duration> {
    warm(cache, &[id]).await;
    // At any point of the relay's interval.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..250))).await;
    let tx = Tx::begin(pool).await?;
    let eviction = Eviction::from(row_key(&id)).durable();
    tx.unit_of_work().evict(&Cache::memory(), eviction);
    tx.commit().await?;

    let began = Instant::now();
    while cache.get::<u64>(row_key(&id)).await.is_some() {
        ensure!(began.elapsed() < PATIENCE, "the relay did not evict");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(began.elapsed())
}
