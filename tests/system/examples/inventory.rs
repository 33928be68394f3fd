//! `examples/inventory`, over HTTP.

use cachekit::{Cache, EntryState, key};
use cachekit_redis::RedisBackend;
use cachekit_tests::{PATIENCE, Postgres, Proxy, Redis, eventually};
use futures_util::future::join_all;
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value, json};

use super::build::executable;
use super::service::Service;

async fn instance(postgres: &Postgres, redis_url: &str) -> Service {
    let settings = [("DATABASE_URL", &*postgres.url()), ("REDIS_URL", redis_url)];
    Service::start(&executable("inventory-service"), &settings).await
}

/// An instance that follows the log, and has item 1 in its cache.
async fn warm_instance(postgres: &Postgres, redis: &Redis) -> Service {
    let service = instance(postgres, &redis.url()).await;
    service.logs("status", "Following").await;
    let cache = Cache::builder(RedisBackend::open(redis.url()).unwrap());
    let cache = cache.namespace("inventory").timeout(PATIENCE).build();
    eventually("the level is cached", || async {
        assert_eq!(level(&service).await, json!({"on_hand": 10, "reserved": 0}));
        cache.inspect(&key!("level:1")).await.unwrap().state == EntryState::Value
    })
    .await;
    service
}

async fn level(service: &Service) -> Value {
    service.get("/stock/1").await
}

async fn reserve(service: &Service, quantity: u32) -> u16 {
    let request = service.request(Method::POST, "/stock/1/reservations");
    let response = request.json(&json!({ "quantity": quantity })).send().await;
    response.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_second_writers_change_is_evicted_and_no_item_is_reserved_twice() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let service = warm_instance(&postgres, &redis).await;
    let delivery = "UPDATE stock SET on_hand = 12 WHERE id = 1";
    postgres.execute(delivery).await;
    eventually("the delivery is served", || async {
        level(&service).await["on_hand"] == 12
    })
    .await;

    let mut statuses = join_all((0..6).map(|_| reserve(&service, 3))).await;
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 201, 201, 201, 409, 409]);
    assert_eq!(level(&service).await["reserved"], 12);
    assert_eq!(reserve(&service, 0).await, 422);
    assert_eq!(service.status("/stock/3").await, 404);

    eventually("both lags are published", || async {
        service
            .scrape()
            .await
            .matches("cachekit_lag_seconds{")
            .count()
            == 2
    })
    .await;
    service.signal(Signal::SIGTERM);
    let (status, output) = service.ended().await;
    assert!(status.success(), "{output}");
}

#[tokio::test]
async fn the_eviction_of_a_writer_that_never_reaches_redis_lands_through_the_outbox() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let reader = warm_instance(&postgres, &redis).await;
    let link = Proxy::to(redis.port());
    link.refuse();
    let writer = instance(&postgres, &link.reroute(&redis.url())).await;

    assert_eq!(reserve(&writer, 4).await, 201);
    writer.signal(Signal::SIGKILL);
    eventually("the reservation is served", || async {
        level(&reader).await["reserved"] == 4
    })
    .await;
}

#[tokio::test]
async fn without_logical_decoding_it_ends_and_names_the_setting() {
    let postgres = Postgres::start_with(&["wal_level=replica"]).await;
    let redis = Redis::start().await;
    let (status, output) = instance(&postgres, &redis.url()).await.ended().await;
    assert!(!status.success());
    assert!(output.contains("wal_level"), "{output}");
}
