//! `inspect`, `evict` and `clear`.

use std::collections::BTreeMap;
use std::time::Duration;

use cachekit::{Eviction, key};
use cachekit_tests::{Redis, eventually};
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use crate::support::{Service, cachekit, finish};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Product {
    name: String,
    id: Uuid,
    weight: f64,
    stock: BTreeMap<u8, i64>,
    version: u64,
}

async fn store(service: &Service, name: &str) {
    let product = Product {
        name: name.to_owned(),
        id: Uuid::from_u128(7),
        weight: f64::INFINITY,
        stock: [(1, -2)].into(),
        version: u64::MAX,
    };
    let entry = service.cache.entry::<Product>(key!("product:42"));
    let entry = entry
        .ttl(Duration::from_secs(3600))
        .tag(key!("category:books"));
    entry
        .version(|product| product.version)
        .or_load(async { product })
        .await;
}

async fn state(service: &Service) -> serde_json::Value {
    service
        .run(&["inspect", "product:42", "--json"])
        .await
        .json()["state"]
        .take()
}

#[tokio::test]
async fn inspect_shows_the_value_and_its_header() {
    let service = Service::new().await;
    service
        .cache
        .evict(Eviction::from(key!("product:42")).version(u64::MAX))
        .await;
    store(&service, "Dune").await;
    let found = service
        .run(&["--json", "inspect", "product:42"])
        .await
        .json();
    let value = json!({
        "name": "Dune",
        "id": "00000000-0000-0000-0000-000000000007",
        "weight": "inf",
        "stock": {"1": -2},
        "version": u64::MAX,
    });
    assert_eq!(
        (&found["state"], &found["value"]),
        (&json!("value"), &value)
    );
    assert_eq!(found["version"], u64::MAX);
    assert_eq!(found["floor"]["version"], u64::MAX);
    assert_eq!(found["instance"], service.cache.instance());
    assert_eq!(found["tags"], json!(["category:books"]));
    let life = found["age_ms"].as_u64().unwrap() + found["ttl_ms"].as_u64().unwrap();
    assert!((3_000_000..=3_600_000).contains(&life), "{found}");

    let text = service.run(&["inspect", "product:42"]).await.succeeded();
    assert!(
        text.contains("value      {\"name\":\"Dune\",\"id\":"),
        "{text}"
    );
}

#[tokio::test]
async fn inspect_lists_dependencies_and_shows_the_one_that_ended_the_entry() {
    let service = Service::new().await;
    let page = key!("page:1");
    let load = || async {
        cachekit::depends_on_tag(key!("articles"));
        (10..40).for_each(|id| cachekit::depends_on(key!("user:{id}")));
        1
    };
    eventually("the page is stored", || async {
        service
            .cache
            .entry::<u8>(page.clone())
            .or_load(load())
            .await;
        service.holds(&page).await
    })
    .await;
    let text = service.run(&["inspect", "page:1"]).await.succeeded();
    assert!(text.contains("\ndepends on #articles user:10 "), "{text}");
    assert!(text.ends_with(" user:28 and 11 more\n"), "{text}");
    assert!(!text.contains("ended by"), "{text}");
    let text = service.run(&["inspect", "user:39"]).await.succeeded();
    assert!(text.contains("state      mark (no value here; "), "{text}");

    service.run(&["evict", "user:39"]).await.succeeded();
    let text = service.run(&["inspect", "page:1"]).await.succeeded();
    assert!(
        text.contains("invalidated (a miss, since a dependency"),
        "{text}"
    );
    assert!(text.contains("\nended by   user:39\n"), "{text}");
    let found = service.run(&["inspect", "page:1", "--json"]).await.json();
    let dependencies = found["dependencies"].as_array().unwrap();
    assert_eq!(dependencies.len(), 31);
    assert_eq!(
        dependencies[0],
        json!({"name": "#articles", "is_current": true})
    );
    assert_eq!(
        dependencies[30],
        json!({"name": "user:39", "is_current": false})
    );
}

#[tokio::test]
async fn inspect_tells_a_load_a_write_and_a_missing_row_apart() {
    let service = Service::new().await;
    assert_eq!(state(&service).await, "absent");
    let write = service.cache.write::<()>(key!("product:42"));
    write
        .run(async { assert_eq!(state(&service).await, "fence") })
        .await;
    let entry = service.cache.entry::<u8>(key!("product:42"));
    let load = async {
        assert_eq!(state(&service).await, "lease");
        None::<u8>
    };
    entry.or_load(load).await;
    let text = service.run(&["inspect", "product:42"]).await.succeeded();
    assert!(
        text.contains("state      value\nvalue      null\n"),
        "{text}"
    );

    let prefixed = format!("{}:product:42", service.cache.namespace());
    let text = service.run(&["inspect", &prefixed]).await.succeeded();
    assert!(text.contains("leave the namespace out"), "{text}");
}

#[tokio::test]
async fn a_value_cannot_send_escape_codes_to_the_terminal() {
    let service = Service::new().await;
    let hostile = "\x1b]0;owned\x07\u{9b}2J\u{202e}\nstate      absent";
    store(&service, hostile).await;
    let text = service.run(&["inspect", "product:42"]).await.succeeded();
    let json = service
        .run(&["inspect", "product:42", "--json"])
        .await
        .succeeded();
    for output in [&text, &json] {
        assert!(
            output
                .bytes()
                .all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)),
            "{output:?}"
        );
        assert!(!output.contains("\nstate      absent"));
    }
    let found: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(found["value"]["name"], hostile);
}

#[tokio::test]
async fn a_key_a_tag_and_the_namespace_can_each_be_evicted() {
    let (service, neighbour) = (Service::new().await, Service::new().await);
    neighbour.fill(&[]).await;
    service.fill(&[]).await;
    store(&service, "Dune").await;
    let evicted = service.run(&["evict", "product:42", "--json"]).await.json();
    assert_eq!(evicted["keys"], json!(["product:42"]));
    assert_eq!(state(&service).await, "absent");

    store(&service, "Dune").await;
    service
        .run(&["evict", "--tag", "category:books"])
        .await
        .succeeded();
    assert_eq!(state(&service).await, "invalidated");
    service.loses(&[]).await;

    service.run(&["clear"]).await.succeeded();
    assert!(!service.holds(&key!("bystander")).await);
    neighbour.loses(&[]).await;
}

#[tokio::test]
async fn evict_stops_a_load_that_is_under_way_from_being_stored() {
    let service = Service::new().await;
    let load = async {
        service.run(&["evict", "product:42"]).await.succeeded();
        1
    };
    service
        .cache
        .entry::<u8>(key!("product:42"))
        .or_load(load)
        .await;
    assert_eq!(state(&service).await, "absent");
}

#[tokio::test]
async fn the_default_namespace_draws_a_warning_unless_a_service_uses_it() {
    let redis = Redis::start().await;
    let warnings = async |arguments: &[&str]| {
        let mut command = cachekit(arguments);
        command.env("REDIS_URL", redis.url());
        let finished = finish(command).await;
        assert_eq!(finished.code, 0, "{finished:?}");
        finished.stderr
    };
    for arguments in [&["inspect", "a"][..], &["evict", "a"], &["clear"]] {
        assert!(warnings(arguments).await.contains("--namespace"));
    }
    let json = warnings(&["clear", "--json"]).await;
    assert!(serde_json::from_str::<serde_json::Value>(&json).unwrap()["warning"].is_string());
    assert_eq!(warnings(&["clear", "--namespace", "shop"]).await, "");

    let cache = Service::cache_at(&redis.url(), "cachekit");
    cache.entry::<u8>(key!("a")).or_load(async { 1 }).await;
    assert_eq!(warnings(&["evict", "a"]).await, "");
}
