//! The conformance suite, on every topology and release.

use cachekit::backend::conformance;
use cachekit_redis::RedisBackend;
use cachekit_tests::{Certificates, Cluster, PATIENCE, Redis, Sentinel};
use futures_util::future::join_all;

use crate::support::{can_track, open, releases};

async fn conforms(open: impl Fn() -> RedisBackend) {
    conformance::run(&open()).await;
    if can_track(&open()).await {
        conformance::run_watching(&open(), &open()).await;
    }
}

#[tokio::test]
async fn the_memory_backend_conforms() {
    conformance::run(&cachekit::MemoryBackend::new()).await;
}

#[tokio::test]
async fn a_standalone_server_of_each_release_conforms() {
    for release in releases() {
        let redis = release.start().await;
        conforms(|| open(&redis.url())).await;
    }
}

#[tokio::test]
async fn the_script_follows_the_rules_on_many_seeds() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    let compare = |seed| conformance::compare_with_rules(&backend, seed, 500);
    join_all((1..=20).map(compare)).await;
}

#[tokio::test]
async fn a_unix_socket_conforms() {
    let redis = Redis::start().await;
    conforms(|| open(&redis.unix_url())).await;
}

#[tokio::test]
async fn sentinel_of_each_release_conforms() {
    join_all(releases().map(|release| async {
        let group = Sentinel::start_with(release.password("secret"), 1).await;
        conforms(|| open(&group.url())).await;
    }))
    .await;
}

#[tokio::test]
async fn a_cluster_of_each_release_conforms() {
    join_all(releases().map(|release| async {
        let cluster = Cluster::start_with(release.password("secret"), 3, false).await;
        conforms(|| open(&cluster.url())).await;
    }))
    .await;
}

#[tokio::test]
async fn every_topology_conforms_over_mutual_tls() {
    let certificates = Certificates::generate();
    let settings = Redis::builder().mutual_tls(&certificates);
    let (redis, group, cluster) = tokio::join!(
        settings.clone().start(),
        Sentinel::start_with(settings.clone(), 1),
        Cluster::start_with(settings, 3, false),
    );
    for url in [redis.url(), group.url(), cluster.url()] {
        conforms(|| {
            RedisBackend::builder(&url)
                .connection_timeout(PATIENCE)
                .root_certificates(certificates.ca_pem())
                .client_certificate(
                    certificates.client_certificate_pem(),
                    certificates.client_key_pem(),
                )
                .build()
                .unwrap()
        })
        .await;
    }
}
