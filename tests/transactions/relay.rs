//! Running relays, among faults and each other.

use std::time::Duration;

use cachekit::outbox::{OutboxError, Relay};
use cachekit::{Cache, Eviction, Transactional};
use cachekit_redis::RedisBackend;
use cachekit_tests::host::Scratch;
use cachekit_tests::{PATIENCE, Proxy, eventually};
use sqlx::{MySql, Postgres, Sqlite};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::support::{Db, NEW, OLD, Shop, Stop, instance, product, shared_redis};

on_every_database!(
    several_relays_evict_every_commit_and_leave_the_table_empty,
    a_backlog_of_several_batches_is_drained_in_one_pass,
    the_keys_of_one_commit_are_evicted_together,
    a_relay_held_before_its_eviction_finishes_no_row_and_holds_up_no_other,
);

struct Running {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<(), OutboxError>>,
}

impl Running {
    fn start(relay: Relay<impl Db>) -> Self {
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(relay.run(async { _ = stopped.await }));
        Self { stop, task }
    }

    async fn stop(self) {
        self.stop.send(()).unwrap();
        self.task.await.unwrap().unwrap();
    }
}

fn insert(shop: &Shop<impl Db>, ids: impl IntoIterator<Item = i64>) -> String {
    let row = |id| format!("('{}', 'key product:{id}')", shop.namespace);
    let rows: Vec<_> = ids.into_iter().map(row).collect();
    format!(
        "INSERT INTO cache_invalidation (namespace, evictions) VALUES {}",
        rows.join(",")
    )
}

async fn lag_passes(cache: &Cache, least: Duration) {
    eventually("a growing lag", || async {
        cache.stats().outbox_lag > Some(least)
    })
    .await;
}

async fn several_relays_evict_every_commit_and_leave_the_table_empty(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    let recording = shop.reader.record();
    let relays = [(); 3].map(|()| Running::start(shop.relay()));
    let write = async |writer: i64| {
        let cache = shop.unheard();
        for id in writer * 20..writer * 20 + 20 {
            let tx = shop.begin().await;
            let delay = Duration::from_millis(id.unsigned_abs() % 3);
            let eviction = Eviction::from(product(id));
            let eviction = if delay.is_zero() {
                eviction
            } else {
                eviction.double_delete(delay)
            };
            tx.unit_of_work().evict(&cache, eviction);
            tx.commit().await.unwrap();
        }
    };
    tokio::join!(write(0), write(1), write(2));
    shop.outbox_empties().await;
    let evicted = recording.evictions();
    for id in 0..60 {
        let times = evicted
            .iter()
            .filter(|key| *key == product(id).as_str())
            .count();
        assert!(
            times > usize::from(id % 3 != 0),
            "{id} was evicted {times} times"
        );
    }
    for relay in relays {
        relay.stop().await;
    }
}

async fn a_backlog_of_several_batches_is_drained_in_one_pass(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    shop.run(&insert(&shop, (2..4502).rev())).await;
    assert_eq!(shop.relay().drain().await.unwrap(), 4500);
    assert_eq!(shop.cached().await, [Some(OLD), None, None]);
    assert_eq!(shop.outbox_rows().await, 0);
}

/// Otherwise a load of the first could copy the old value of the last.
async fn the_keys_of_one_commit_are_evicted_together(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    shop.run(&insert(&shop, 1000..1998)).await;
    shop.run("UPDATE cache_invalidation SET due_at_ms = 1")
        .await;
    let two_rows = [1].into_iter().chain(10..200).chain([2]).map(product);
    shop.commit_unheard(Eviction::new().keys(two_rows), 1, NEW)
        .await;
    shop.gate.close_to(Stop::Evict);
    let relay = Relay::new(shop.writer.clone(), shop.pool.clone());
    let relay = tokio::spawn(async move { relay.drain().await });
    shop.gate.reached().await;
    assert_eq!(shop.state(1).await, shop.state(2).await);
    shop.gate.open();
    assert_eq!(relay.await.unwrap().unwrap(), 1000);
    assert_eq!(shop.cached().await, [None, None, Some(OLD)]);
}

async fn a_relay_held_before_its_eviction_finishes_no_row_and_holds_up_no_other(
    shop: Shop<impl Db>,
) {
    let shop = shop.with_outbox().await;
    let delayed = Eviction::from(product(1)).double_delete(Duration::from_secs(3600));
    shop.commit_unheard(delayed, 1, NEW).await;
    shop.commit_unheard(product(2).into(), 2, NEW).await;
    shop.gate.close_to(Stop::Evict);
    let slow = Relay::new(shop.writer.clone(), shop.pool.clone());
    let slow = tokio::spawn(async move { slow.drain().await });
    shop.gate.reached().await;
    assert_eq!(shop.outbox_rows().await, 2);

    assert_eq!(shop.relay().drain().await.unwrap(), 2);
    assert_eq!(shop.prices().await, [NEW, NEW, OLD]);
    shop.commit_unheard(product(3).into(), 3, NEW).await;
    shop.gate.open();
    assert_eq!(slow.await.unwrap().unwrap(), 2);
    assert_eq!(
        shop.outbox_rows().await,
        2,
        "the double delete and the new row remain"
    );
    assert_eq!(shop.relay().drain().await.unwrap(), 1);
}

async fn an_open_transaction_neither_holds_up_the_relay_nor_is_skipped<DB: Db>(shop: Shop<DB>) {
    let shop = shop.with_outbox().await;
    shop.run(&insert(&shop, 10..200)).await;
    let mut slow = shop.pool.begin().await.unwrap();
    DB::run(&mut slow, &insert(&shop, [1])).await.unwrap();
    shop.run(&insert(&shop, 2..200)).await;

    assert_eq!(shop.relay().drain().await.unwrap(), 388);
    assert_eq!(shop.cached().await, [Some(OLD), None, None]);
    slow.commit().await.unwrap();
    assert_eq!(shop.relay().drain().await.unwrap(), 1);
    assert_eq!(shop.cached().await, [None; 3]);
}

#[tokio::test]
async fn rows_may_commit_in_any_order_on_postgres() {
    let shop = Shop::<Postgres>::open().await;
    an_open_transaction_neither_holds_up_the_relay_nor_is_skipped(shop).await;
}

#[tokio::test]
async fn rows_may_commit_in_any_order_on_mysql() {
    let shop = Shop::<MySql>::open().await;
    an_open_transaction_neither_holds_up_the_relay_nor_is_skipped(shop).await;
}

#[tokio::test]
async fn rows_wait_while_redis_is_away_and_the_lag_says_so() {
    let shop = Shop::<Sqlite>::open().await.with_outbox().await;
    let link = Proxy::to(shared_redis().await.port());
    let backend = RedisBackend::open(link.reroute(&shop.redis_url)).unwrap();
    let cache = Cache::builder(backend).namespace(&shop.namespace).build();
    link.refuse();
    shop.commit_unheard(product(1).into(), 1, NEW).await;
    let relay = Running::start(Relay::new(cache.clone(), shop.pool.clone()));
    lag_passes(&cache, Duration::from_millis(600)).await;
    assert_eq!((shop.outbox_rows().await, shop.price(1).await), (1, OLD));

    link.heal();
    shop.outbox_empties().await;
    assert_eq!(shop.price(1).await, NEW);
    let caught_up = || async { cache.stats().outbox_lag == Some(Duration::ZERO) };
    eventually("no lag", caught_up).await;
    relay.stop().await;
}

async fn rides_out<DB: Db>(database_url: String, kill: impl Fn(), restart: impl Future) {
    let redis = cachekit_tests::Redis::start().await;
    let shop = Shop::<DB>::open_at(database_url, redis.url(), Scratch::create()).await;
    let shop = shop.with_outbox().await;
    let cache = instance(&redis.url(), &shop.namespace).build();
    let options = sqlx::pool::PoolOptions::<DB>::new().acquire_timeout(Duration::from_secs(1));
    let pool = options.connect_lazy(&shop.database_url).unwrap();
    let relay = Running::start(Relay::new(cache.clone(), pool));
    shop.commit_unheard(product(1).into(), 1, NEW).await;
    shop.outbox_empties().await;

    kill();
    redis.kill();
    lag_passes(&cache, Duration::from_millis(900)).await;
    tokio::join!(restart, redis.restart());
    let recording = cache.record();
    shop.commit_unheard(product(2).into(), 2, NEW).await;
    shop.outbox_empties().await;
    assert!(recording.evictions().contains(&product(2).to_string()));
    relay.stop().await;
}

#[tokio::test]
async fn the_relay_rides_out_restarts_of_postgres_and_redis() {
    let server = cachekit_tests::Postgres::start().await;
    rides_out::<Postgres>(server.url(), || server.kill(), server.restart()).await;
}

#[tokio::test]
async fn the_relay_rides_out_restarts_of_mysql_and_redis() {
    let server = cachekit_tests::MySql::start().await;
    rides_out::<MySql>(server.url(), || server.kill(), server.restart()).await;
}

#[tokio::test]
async fn a_relay_stops_while_redis_hangs_and_ends_when_its_pool_is_closed() {
    let shop = Shop::<Sqlite>::open().await.with_outbox().await;
    shop.commit_unheard(product(1).into(), 1, NEW).await;
    shop.gate.close_to(Stop::Evict);
    let relay = Running::start(Relay::new(shop.writer.clone(), shop.pool.clone()));
    shop.gate.reached().await;
    tokio::time::timeout(PATIENCE / 2, relay.stop())
        .await
        .unwrap();
    assert_eq!(shop.outbox_rows().await, 1);

    shop.pool.close().await;
    let error = shop.relay().run(std::future::pending()).await.unwrap_err();
    assert!(matches!(
        error,
        OutboxError::Database(sqlx::Error::PoolClosed)
    ));
}

#[tokio::test]
async fn a_batch_reads_only_its_own_rows_however_stale_the_statistics_of_postgres() {
    let shop = Shop::<Postgres>::open().await.with_outbox().await;
    shop.run("ALTER TABLE cache_invalidation SET (autovacuum_enabled = false)")
        .await;
    let statistic = async |expression: &str| {
        let table = "pg_stat_user_tables WHERE relname = 'cache_invalidation'";
        shop.number(&format!("SELECT {expression} FROM {table}"))
            .await
    };
    // First never analysed, then last analysed when it was empty.
    for round in 0..2_i64 {
        let pool = shop.lone_connection().await;
        let mut connection = pool.acquire().await.unwrap();
        let backlog = "INSERT INTO cache_invalidation (namespace, evictions) \
            SELECT 'another', 'all' FROM generate_series(1, 30000)";
        let read_before = statistic("seq_tup_read + idx_tup_fetch").await;
        Postgres::run(&mut connection, backlog).await.unwrap();
        Postgres::run(&mut connection, &insert(&shop, 0..900))
            .await
            .unwrap();
        drop(connection);
        Relay::new(shop.reader.clone(), pool.clone())
            .drain()
            .await
            .unwrap();

        // A connection reports its statistics as it closes.
        pool.close().await;
        let reported = async |rows: i64| statistic("n_tup_del").await == round * 30_900 + rows;
        eventually("the relay's statistics", || reported(900)).await;
        let read = statistic("seq_tup_read + idx_tup_fetch").await - read_before;
        assert!(read < 3000, "{read} rows were read in round {round}");

        let cleaner = shop.lone_connection().await;
        for sql in [
            "DELETE FROM cache_invalidation",
            "VACUUM ANALYZE cache_invalidation",
        ] {
            sqlx::raw_sql(sql).execute(&cleaner).await.unwrap();
        }
        cleaner.close().await;
        eventually("the cleaner's statistics", || reported(30_900)).await;
    }
}
