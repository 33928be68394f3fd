//! The settings of Redis that a URL cannot carry.

use cachekit::{Cache, key};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Certificates, PATIENCE, Redis};

use crate::support::{cachekit, finish};

#[tokio::test]
async fn with_keep_warm_it_sees_the_entries_of_a_service_that_has_it() {
    let redis = Redis::start().await;
    let backend = RedisBackend::builder(redis.url()).keep_warm(true);
    let cache = Cache::builder(backend.build().unwrap()).timeout(PATIENCE);
    let cache = cache.build();
    cache.entry::<u8>(key!("k")).or_load(async { 1 }).await;
    let inspect = |flags: &[&str], variable: &str| {
        let mut command = cachekit(&["inspect", "k", "--json", "--redis", &redis.url()]);
        command.args(flags).env("CACHEKIT_KEEP_WARM", variable);
        finish(command)
    };
    assert_eq!(inspect(&["--keep-warm"], "").await.json()["state"], "value");
    assert_eq!(inspect(&[], "1").await.json()["state"], "value");
    assert_eq!(inspect(&[], "").await.json()["state"], "invalidated");
    inspect(&[], "flase").await.failed_with(2, "true or false");
}

#[tokio::test]
async fn it_connects_with_a_private_authority_a_client_certificate_and_a_server_name() {
    let certificates = Certificates::generate();
    let redis = Redis::builder().mutual_tls(&certificates).start().await;
    let both = [
        certificates.client_certificate_pem(),
        certificates.client_key_pem(),
    ];
    std::fs::write(certificates.path("both.pem"), both.concat()).unwrap();
    let clear = |arguments: &str| {
        let mut command = cachekit(&["clear", "--namespace", "shop", "--redis", &redis.url()]);
        command.current_dir(certificates.path(""));
        command.env("CACHEKIT_REDIS_CA", "ca.crt");
        command.env("CACHEKIT_REDIS_KEY", "");
        command.args(arguments.split_whitespace());
        finish(command)
    };
    for arguments in [
        "--redis-cert client.crt --redis-key client.key",
        "--redis-cert both.pem --redis-tls-name localhost",
    ] {
        assert_eq!(
            clear(arguments).await.succeeded(),
            "cleared namespace shop\n"
        );
    }
    for (arguments, code, words) in [
        ("", 1, "Redis failed"),
        (
            "--redis-cert both.pem --redis-tls-name other.test",
            1,
            "other.test",
        ),
        ("--redis-cert client.crt", 2, "key"),
        ("--redis-cert=-----BEGIN", 2, "not its contents"),
        ("--redis-key client.key", 2, "needs --redis-cert"),
        (
            "--redis-ca absent.pem",
            2,
            "--redis-ca absent.pem: No such file",
        ),
    ] {
        clear(arguments).await.failed_with(code, words);
    }
}
