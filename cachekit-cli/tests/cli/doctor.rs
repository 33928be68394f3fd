//! `doctor`.

use cachekit_tests::Redis;
use cachekit_tests::host::Port;
use serde_json::Value;

use crate::support::{Database, cachekit, finish};

/// The exit code, and each check as `status name: detail`.
async fn diagnose(arguments: &[&str]) -> (i32, String) {
    let mut command = cachekit(&["doctor", "--json", "--namespace", "shop"]);
    command.args(arguments);
    let finished = finish(command).await;
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(report["ok"], finished.code == 0);
    let checks = report["checks"].as_array().unwrap().iter();
    let lines = checks.map(|check| {
        format!(
            "{} {}: {}\n",
            check["status"], check["name"], check["detail"]
        )
    });
    (finished.code, lines.collect::<String>().replace('"', ""))
}

#[tokio::test]
async fn a_setting_that_weakens_the_promise_is_a_warning() {
    let redis =
        Redis::start_with(&["--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"]).await;
    let (code, checks) = diagnose(&["--redis", &redis.url()]).await;
    let version: String = redis.info("redis_version").await.unwrap();
    assert_eq!(code, 0, "{checks}");
    for words in [
        "ok connection",
        "ok access",
        &version,
        "warning settings",
        "drop a writer's fence",
    ] {
        assert!(checks.contains(words), "{checks}");
    }
}

#[tokio::test]
async fn each_fault_fails_its_own_check() {
    let (redis, nobody) = (Redis::start().await, Port::reserve());
    redis
        .run(&[
            "ACL", "SETUSER", "narrow", "on", ">secret", "~other:*", "+@all",
        ])
        .await;
    let cases = [
        (
            format!("redis://:secret@127.0.0.1:{}", nobody.number()),
            "failed connection",
        ),
        (
            redis.url().replace("://", "://narrow:secret2@"),
            "failed login",
        ),
        (
            redis.url().replace("://", "://narrow:secret@"),
            "failed access",
        ),
    ];
    for (url, failure) in cases {
        let (code, checks) = diagnose(&["--redis", &url]).await;
        assert!(
            code == 1 && checks.contains(failure) && !checks.contains("secret"),
            "{checks}"
        );
    }
    redis
        .run(&["REPLICAOF", "127.0.0.1", &nobody.number().to_string()])
        .await;
    let (code, checks) = diagnose(&["--redis", &redis.url()]).await;
    assert!(code == 1 && checks.contains("it is a replica"), "{checks}");
}

#[tokio::test]
async fn with_a_config_it_checks_the_database_too() {
    let (redis, database) = (Redis::start().await, Database::postgres().await);
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[[table]]\nname = 't'\nkeys = ['t:{id}']").unwrap();
    let (url, path) = (redis.url(), config.path().to_str().unwrap());
    let arguments = [
        "--redis",
        &url,
        "--database",
        &database.url,
        "--config",
        path,
    ];
    let (code, checks) = diagnose(&arguments).await;
    assert!(
        code == 1 && checks.contains("the table t does not exist"),
        "{checks}"
    );
    database.run("CREATE TABLE t (id int PRIMARY KEY)").await;
    let (code, checks) = diagnose(&arguments).await;
    assert!(code == 0 && checks.contains("ok cdc"), "{checks}");
}
