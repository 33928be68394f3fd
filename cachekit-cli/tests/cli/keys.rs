//! `keys`.

use std::collections::HashMap;

use cachekit::{Cache, key};
use cachekit_tests::{Cluster, Redis};
use serde_json::{Value, json};

use crate::support::{Finished, Service, cachekit, finish};

/// It needs escaping, and would be a pattern to Redis without that.
const NAMESPACE: &str = "sh*p é";

/// Enough products for several pages of a scan.
async fn fill(cache: &Cache) {
    let products = cache.entries::<u32, u32>(0..3000, |id| key!("product:{id}"));
    products
        .or_load(|ids| async {
            ids.into_iter()
                .map(|id| (id, id))
                .collect::<HashMap<_, _>>()
        })
        .await;
    for name in ["ada", &"long".repeat(50)] {
        let entry = cache.entry::<String>(key!("user:{name}:bio"));
        let entry = entry.tag(key!("team:1"));
        entry.or_load(async { name.repeat(10) }).await;
    }
}

async fn keys(url: &str, arguments: &[&str]) -> Finished {
    let mut command = cachekit(&["keys", "--redis", url, "--namespace", NAMESPACE]);
    command.args(arguments);
    finish(command).await
}

async fn counts_by_template(url: &str) -> Value {
    fill(&Service::cache_at(url, NAMESPACE)).await;
    fill(&Service::cache_at(url, "shop é")).await;
    let report = keys(url, &["user:{name}:bio", "typo:{id}", "--json"])
        .await
        .json();
    let rows = report["templates"].as_array().unwrap().iter();
    let rows = rows.filter(|row| row["kind"] != "internal");
    let rows = rows.map(|row| json!([row["kind"], row["template"], row["keys"]]));
    let expected = json!([
        ["entry", "product:{_}", 3000],
        ["entry", "user:{name}:bio", 2],
        ["tag", "team:{_}", 1],
        ["entry", "typo:{id}", 0],
    ]);
    assert_eq!(rows.collect::<Value>(), expected);
    report
}

#[tokio::test]
async fn it_counts_and_measures_a_namespaces_keys_by_template() {
    let redis = Redis::start().await;
    redis
        .run(&["LPUSH", "sh%2Ap%20%C3%A9:list", "not ours"])
        .await;
    let report = counts_by_template(&redis.url()).await;
    let mut sizes = Vec::new();
    for name in redis.query::<Vec<String>>(&["KEYS", "sh%*:user:*"]).await {
        sizes.push(name.len() + redis.query::<usize>(&["STRLEN", &name]).await);
    }
    let users = &report["templates"][1];
    assert_eq!(users["bytes"], sizes.iter().sum::<usize>());
    assert_eq!(users["largest_bytes"], json!(sizes.iter().max()));

    redis.run(&["SET", "sh%2Ap%20%C3%A9:\x1b[2J::x", "x"]).await;
    let table = keys(&redis.url(), &[]).await.succeeded();
    println!("{table}");
    let products = table.lines().nth(1).unwrap();
    assert!(products.trim().starts_with("3000 ") && products.ends_with(" product:{_}"));
    assert!(!table.contains('\x1b'));
}

#[tokio::test]
async fn it_counts_every_shard_of_a_cluster() {
    counts_by_template(&Cluster::start().await.url()).await;
}

#[tokio::test]
async fn a_missing_permission_or_a_bad_template_is_named() {
    let redis = Redis::start().await;
    fill(&Service::cache_at(&redis.url(), NAMESPACE)).await;
    for command in ["scan", "strlen"] {
        let rule = format!("-{command}");
        redis
            .run(&[
                "ACL", "SETUSER", "narrow", "on", ">secret", "~*", "+@all", &rule,
            ])
            .await;
        let url = redis.url().replace("://", "://narrow:secret@");
        keys(&url, &[]).await.failed_with(1, command);
    }
    keys(&redis.url(), &["user:{id"])
        .await
        .failed_with(2, "unmatched brace");
}

#[tokio::test]
async fn siblings_count_under_their_keys_template() {
    let redis = Redis::start().await;
    let cache = Service::cache_at(&redis.url(), NAMESPACE);
    let name = "long".repeat(50);
    for key in [key!("product:1"), key!("user:{name}:bio"), key!("home")] {
        cache.entry::<u8>(key.clone()).or_load(async { 1 }).await;
        cache.entry::<bool>(key).or_load(async { true }).await;
    }
    let report = keys(&redis.url(), &["user:{name}:bio", "--json"])
        .await
        .json();
    let rows = report["templates"].as_array().unwrap().iter();
    let rows = rows.filter(|row| row["kind"] == "entry");
    let rows = rows.map(|row| json!([row["template"], row["keys"]]));
    let expected = json!([["user:{name}:bio", 2], ["product:{_}", 2], ["home", 2]]);
    assert_eq!(rows.collect::<Value>(), expected);
}
