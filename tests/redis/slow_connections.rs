//! A writer waits for a connection that is being made, but not for a server that has failed.

use std::time::Duration;

use cachekit::backend::{Backend, BackendError, Delay};
use cachekit::{Eviction, key};
use cachekit_redis::{Credentials, RedisBackend, RedisBackendBuilder};
use cachekit_tests::{Certificates, Cluster, Redis};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::shop::{ENTRY, Shop, cache_on};
use crate::support::*;

/// The cache's default timeout.
const PERIOD: Duration = Duration::from_millis(500);

fn with_slow_credentials(url: &str) -> RedisBackendBuilder {
    RedisBackend::builder(url).credentials_from(|| async {
        sleep(Duration::from_millis(700)).await;
        Ok::<_, String>(Credentials::password("any"))
    })
}

/// Raises a fence, and collects what the backend says after each period until that ends.
async fn delays(backend: &RedisBackend, key: &str) -> (Vec<Delay>, Result<(), BackendError>) {
    let mut call = backend.apply(vec![step(key, fence(1))]);
    let mut delays = Vec::new();
    while delays.len() < 40 {
        match timeout(PERIOD, &mut call).await {
            Ok(outcome) => return (delays, outcome.map(drop)),
            Err(_) => delays.push(backend.reason_for_delay(PERIOD)),
        }
    }
    panic!("the call hung: {delays:?}");
}

async fn assert_waits_for_a_connection(backend: &RedisBackend) {
    let (delays, outcome) = delays(backend, "key").await;
    outcome.unwrap();
    assert_eq!(delays.first(), Some(&Delay::Connecting));
    assert!(!delays.contains(&Delay::Silent), "{delays:?}");
}

#[tokio::test]
async fn slow_credentials_and_tls_at_a_long_round_trip_are_no_outage() {
    let certificates = &Certificates::generate();
    join_all(TOPOLOGIES.map(|topology| async move {
        let server = Proxied::start(topology, Redis::builder().tls(certificates)).await;
        server.link.delay(Duration::from_millis(250));
        let backend = with_slow_credentials(&server.url).root_certificates(certificates.ca_pem());
        let backend = backend.build().unwrap();
        assert_waits_for_a_connection(&backend).await;
        server.link.close_connections();
        assert_waits_for_a_connection(&backend).await;
    }))
    .await;
}

#[tokio::test]
async fn a_frozen_server_is_waited_for_once_and_for_one_connection_timeout() {
    join_all(TOPOLOGIES.map(|topology| async move {
        let server = Proxied::start(topology, Redis::builder()).await;
        server.link.cut();
        // Each stage has its own limit, so the attempt lasts for 700 ms more.
        let backend = with_slow_credentials(&server.url).build().unwrap();
        let (first, outcome) = delays(&backend, "key").await;
        assert!(outcome.is_err());
        assert_eq!(first[0], Delay::Connecting);
        if let Topology::Standalone = topology {
            assert_eq!(first.last(), Some(&Delay::Silent));
        }
        let (second, _) = delays(&backend, "key").await;
        assert_eq!(second, vec![Delay::Silent; second.len().max(1)]);
    }))
    .await;
}

#[tokio::test]
async fn a_shard_that_freezes_is_silent_while_the_others_answer() {
    let cluster = Cluster::start_with(Redis::builder(), 3, false).await;
    for node in cluster.nodes() {
        let keep_serving = ["CONFIG", "SET", "cluster-node-timeout", "60000"];
        node.run(&keep_serving).await;
    }
    let backend = RedisBackend::open(cluster.url()).unwrap();
    ping(&backend).await.unwrap();
    cluster.owner_of("a").await.freeze();
    let others = async {
        for _ in 0..1000 {
            read(&backend, "b").await;
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        (delays, outcome) = delays(&backend, "a") => {
            assert!(outcome.is_err());
            assert_eq!(delays, vec![Delay::Silent; delays.len().max(1)]);
        }
        () = others => panic!("the call hung"),
    }
}

#[tokio::test]
async fn the_first_write_of_a_short_job_is_fenced_and_evicts() {
    let cases = TOPOLOGIES.map(|topology| [(topology, true), (topology, false)]);
    let job = |(topology, has_slow_credentials)| async move {
        let server = Proxied::start(topology, Redis::builder()).await;
        Shop::patient(&server.url).comes_to_hit(0).await;
        let stored = async || server.redis().query::<Vec<u8>>(&["GET", ENTRY]).await;
        let backend = if has_slow_credentials {
            with_slow_credentials(&server.url)
        } else {
            server.link.delay(Duration::from_millis(250));
            RedisBackend::builder(&server.url)
        };
        let cache = cache_on(backend.build().unwrap()).build();
        let write = cache.write::<()>(Eviction::from(key!("price")));
        let fence_record = [0xC1, 4];
        (write.run(async { assert!(stored().await.starts_with(&fence_record)) })).await;
        assert!(stored().await.is_empty());
        assert!(cache.stats().trusted);
    };
    join_all(cases.into_iter().flatten().map(job)).await;
}

#[tokio::test]
async fn only_the_first_write_waits_for_a_server_that_is_frozen() {
    let redis = Redis::start().await;
    redis.freeze();
    let limit = Duration::from_secs(4);
    let backend = RedisBackend::builder(redis.url()).connection_timeout(limit);
    let shop = Shop::with(cache_on(backend.build().unwrap()));
    assert!(timeout(limit * 2, shop.set_price(1)).await.is_ok());
    for price in 2..5 {
        assert!(timeout(limit / 2, shop.set_price(price)).await.is_ok());
    }
}
