//! Starts, stops, kills and outages.

use std::time::Duration;

use cachekit::Cache;
use cachekit_cdc::Status;
use cachekit_redis::RedisBackend;
use cachekit_tests::{Database, MySql, Postgres, Proxy, Redis, eventually};

use crate::running::Running;
use crate::shop::{Shop, cache_on, product};

on_every_database!(
    a_first_start_clears_and_a_restart_only_catches_up,
    a_change_to_the_config_or_the_schema_while_stopped_clears,
    a_standby_takes_over_from_a_killed_copy,
    the_position_waits_for_redis,
    a_copy_that_dies_while_redis_is_away_loses_nothing,
);

async fn a_first_start_clears_and_a_restart_only_catches_up(database: Database) {
    let shop = Shop::with_products(database).await;
    shop.fill(&[]).await;
    let cdc = shop.follow().await;
    shop.is_cleared().await;
    shop.evicts_precisely(1).await;
    cdc.stop().await;

    shop.fill(&[1, 2].map(product)).await;
    shop.reprice(2).await;
    let _cdc = shop.follow().await;
    shop.loses(&[product(2)]).await;
    assert!(
        shop.holds(&product(1)).await,
        "a confirmed eviction was repeated"
    );
}

async fn a_change_to_the_config_or_the_schema_while_stopped_clears(database: Database) {
    let mut shop = Shop::with_products(database).await;
    shop.follow().await.stop().await;
    shop.fill(&[]).await;
    shop.config += "tags = ['products']";
    shop.follow().await.stop().await;
    shop.is_cleared().await;

    shop.fill(&[]).await;
    shop.write("ALTER TABLE products ADD stock int DEFAULT 5")
        .await;
    shop.follow().await.stop().await;
    shop.is_cleared().await;
}

async fn a_standby_takes_over_from_a_killed_copy(database: Database) {
    let shop = Shop::with_products(database).await;
    let leader = shop.follow().await;
    let mut standby = shop.start();
    standby.becomes(Status::Standby).await;
    shop.evicts_precisely(1).await;
    assert!(!standby.log().contains("Following"));

    leader.kill();
    shop.evicts_precisely(2).await;
    standby.logs("Following").await;
}

/// A copy that has been failing to evict the first product for longer than one tick.
async fn cut_off_from_redis(shop: &Shop) -> (Running, Proxy) {
    let proxy = Proxy::to(shop.redis.port());
    let backend = RedisBackend::open(proxy.reroute(&shop.redis.url())).unwrap();
    let cache = Cache::builder(backend).namespace(shop.cache.namespace());
    let cdc = shop.follow_with(cache.build()).await;
    shop.fill(&[product(1)]).await;
    proxy.refuse();
    shop.reprice(1).await;
    let is_behind = || async { cdc.lag() > Duration::from_millis(1500) };
    eventually("the lag grows", is_behind).await;
    assert!(shop.holds(&product(1)).await);
    (cdc, proxy)
}

async fn the_position_waits_for_redis(database: Database) {
    let shop = Shop::with_products(database).await;
    let (cdc, proxy) = cut_off_from_redis(&shop).await;
    proxy.heal();
    shop.loses(&[product(1)]).await;
    cdc.stop().await;
}

async fn a_copy_that_dies_while_redis_is_away_loses_nothing(database: Database) {
    let shop = Shop::with_products(database).await;
    let (cdc, _proxy) = cut_off_from_redis(&shop).await;
    cdc.kill();
    let _successor = shop.follow().await;
    eventually("it is evicted", || async { !shop.holds(&product(1)).await }).await;
}

/// `restart` kills a server that is running.
async fn rides_out(shop: &Shop, stop: impl Future, restart: impl AsyncFn()) -> Running {
    let mut cdc = shop.follow().await;
    stop.await;
    cdc.becomes(Status::Reconnecting).await;
    for id in [1, 2] {
        restart().await;
        shop.evicts_precisely(id).await;
    }
    cdc
}

#[tokio::test]
async fn it_rides_out_a_shutdown_and_a_crash_of_postgres() {
    let server = Postgres::start().await;
    let shop = Shop::with_products(Database::at(server.url())).await;
    rides_out(&shop, server.stop(), || server.restart()).await;
}

#[tokio::test]
async fn it_rides_out_a_shutdown_and_a_crash_of_mariadb() {
    let server = MySql::start().await;
    let shop = Shop::with_products(Database::at(server.url())).await;
    let cdc = rides_out(&shop, server.stop(), || server.restart()).await;

    // The position has followed the binlog into its third file.
    cdc.stop().await;
    assert!(shop.checkpoint().await.contains(" binlog.000003:"));
    let _cdc = shop.follow().await;
    shop.loses(&[]).await;
}

#[tokio::test]
async fn it_rides_out_a_restart_of_redis() {
    let redis = Redis::start().await;
    let mut shop = Shop::with_products(Database::postgres().await).await;
    shop.cache = cache_on(&redis, "shop");
    let cache = Cache::builder(RedisBackend::open(redis.url()).unwrap());
    let _cdc = shop.follow_with(cache.namespace("shop").build()).await;
    redis.kill();
    shop.reprice(1).await;
    redis.restart().await;
    shop.cache = cache_on(&redis, "shop");
    shop.checkpoint().await;
    shop.evicts_precisely(2).await;
}

#[tokio::test]
async fn a_disabled_cache_consumes_no_changes() {
    let shop = Shop::with_products(Database::postgres().await).await;
    let cdc = shop.cdc(Cache::disabled());
    let mut status = cdc.status();
    let started = status.wait_for(|status| *status != Status::Starting);
    cdc.run(async { _ = started.await }).await.unwrap();
    assert_eq!(shop.database.count("pg_publication").await, 0);
}
