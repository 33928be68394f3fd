//! The conformance suite, on every topology.

use cachekit::backend::conformance;
use cachekit_redis::RedisBackend;
use cachekit_tests::Redis;

async fn conforms(open: impl Fn() -> RedisBackend) {
    conformance::run(&open()).await;
    conformance::run_watching(&open(), &open()).await;
}

#[tokio::test]
async fn a_standalone_server_conforms() {
    let redis = Redis::start().await;
    conforms(|| RedisBackend::open(redis.url()).unwrap()).await;
}
