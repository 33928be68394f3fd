//! A writer in a process of its own, killed between its COMMIT and its eviction.

use std::process::{Command, Stdio};

use cachekit::{Cache, EntryState, Eviction, Tx};
use cachekit_redis::RedisBackend;
use cachekit_tests::host::{Port, Process};
use cachekit_tests::{PATIENCE, eventually};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::support::{Db, Gate, NEW, OLD, Shop, Stop, patient, product, set_price};

on_every_database!(
    a_writer_killed_after_commit_leaves_nothing_stale,
    the_relay_repairs_what_a_writer_cut_off_from_redis_left_when_it_was_killed,
);

const ORDERS: &str = "CACHEKIT_TEST_WRITER";

#[derive(Serialize, Deserialize)]
struct Orders {
    database_url: String,
    redis_url: String,
    namespace: String,
    durable: bool,
}

#[tokio::test]
#[ignore = "the child process of the other tests in this module"]
async fn doomed_writer() {
    let Ok(orders) = std::env::var(ORDERS) else {
        return;
    };
    let orders: Orders = serde_json::from_str(&orders).unwrap();
    match orders.database_url.split(':').next() {
        Some("mysql") => write_and_hang::<sqlx::MySql>(orders).await,
        Some("sqlite") => write_and_hang::<sqlx::Sqlite>(orders).await,
        _ => write_and_hang::<sqlx::Postgres>(orders).await,
    }
}

async fn write_and_hang<DB: Db>(orders: Orders) {
    let (gate, backend) = Gate::before(RedisBackend::open(&orders.redis_url).unwrap());
    gate.close_to(Stop::Evict);
    let cache = patient(Cache::builder(backend), &orders.namespace).build();
    let pool = sqlx::Pool::<DB>::connect(&orders.database_url)
        .await
        .unwrap();
    let eviction = Eviction::from(product(1));
    let eviction = if orders.durable {
        eviction.durable()
    } else {
        eviction
    };
    let mut tx = Tx::begin(&pool).await.unwrap();
    set_price(&cache, eviction, &mut tx, 1, NEW).await;
    _ = tokio::time::timeout(PATIENCE, tx.commit()).await;
}

async fn kill_a_writer_after_its_commit(shop: &Shop<impl Db>, redis_url: String, durable: bool) {
    let orders = Orders {
        database_url: shop.database_url.clone(),
        namespace: shop.namespace.clone(),
        redis_url,
        durable,
    };
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", "crash::doomed_writer", "--ignored"])
        .env(ORDERS, serde_json::to_string(&orders).unwrap())
        .stdout(Stdio::null());
    let mut writer = Process::spawn(&mut command);
    eventually("the commit", || async { shop.stored_price(1).await == NEW }).await;
    assert_eq!(writer.exit_status(), None);
    writer.signal(Signal::SIGKILL);
}

async fn a_writer_killed_after_commit_leaves_nothing_stale(shop: Shop<impl Db>) {
    kill_a_writer_after_its_commit(&shop, shop.redis_url.clone(), false).await;
    assert_eq!(shop.prices().await, [NEW, OLD, OLD]);
    assert_eq!(shop.state(1).await, EntryState::Fence);
}

async fn the_relay_repairs_what_a_writer_cut_off_from_redis_left_when_it_was_killed(
    shop: Shop<impl Db>,
) {
    let (shop, nobody) = (shop.with_outbox().await, Port::reserve());
    let unreachable = format!("redis://127.0.0.1:{}", nobody.number());
    kill_a_writer_after_its_commit(&shop, unreachable, true).await;
    assert_eq!(shop.price(1).await, OLD);
    assert_eq!(shop.relay().drain().await.unwrap(), 1);
    assert_eq!(shop.price(1).await, NEW);
}
