//! A hit equals its miss, by whichever route the value was stored.

use std::collections::HashMap;

use cachekit::{Cache, Put, Value, cached, key, puts};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::support::{is_cached, isolated, run, runs, warnings};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct User {
    score: f64,
    #[serde(skip)]
    banned: bool,
}

/// Offers `value` to the cache by each route, and names the routes that stored it.
async fn stored_by<V: Value>(value: V) -> Vec<&'static str> {
    #[cached(key = "cached", skip(value))]
    async fn read<V: Value>(value: V) -> Option<V> {
        Some(value)
    }
    #[cached(for id in ids, key = "batch{id}", skip(value))]
    async fn read_many<V: Value>(ids: &[u8], value: V) -> HashMap<u8, V> {
        HashMap::from([(ids[0], value)])
    }
    #[puts(key = "puts")]
    async fn write<V: Value>(value: V) -> Option<V> {
        Some(value)
    }

    let (cache, load) = (Cache::memory(), || async { Some(value.clone()) });
    let routes = async {
        read(value.clone()).await;
        read_many(&[1], value.clone()).await;
        write(value.clone()).await;
        cache.entry::<V>(key!("or_load")).or_load(load()).await;
        let entry = cache.entry::<V>(key!("write_through"));
        entry.write_through(Default::default(), load()).await;
        let put = cache.put_if_newer(key!("put"), &value, 1).await;
        assert_eq!(put == Put::Stored, is_cached("put").await);
        let mut stored = Vec::new();
        for route in ROUTES {
            stored.extend(is_cached(route).await.then_some(route));
        }
        stored
    };
    cache.scope(routes).await
}

const ROUTES: [&str; 6] = [
    "cached",
    "batch1",
    "puts",
    "or_load",
    "write_through",
    "put",
];
const NO_ROUTE: [&str; 0] = [];

#[tokio::test]
async fn no_route_stores_a_value_that_would_come_back_different() {
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct NeverWritten {
        #[serde(skip_serializing, default)]
        secret: u8,
    }
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct Masked(#[serde(serialize_with = "stars")] String);
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct Rounded(#[serde(serialize_with = "float")] Decimal);
    fn stars<S: Serializer>(_: &str, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("***")
    }
    fn float<S: Serializer>(exact: &Decimal, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(exact.to_string().parse().unwrap())
    }

    let user = |banned| User { score: 1.0, banned };
    assert_eq!(stored_by(user(false)).await, ROUTES);
    assert_eq!(stored_by(user(true)).await, NO_ROUTE);
    assert_eq!(stored_by(NeverWritten { secret: 1 }).await, NO_ROUTE);
    assert_eq!(stored_by(Masked("secret".into())).await, NO_ROUTE);
    let exact = Decimal::new(1_234_567_890_123_456_789, 2);
    assert_eq!(stored_by(exact).await, ROUTES);
    assert_eq!(stored_by(Rounded(exact)).await, NO_ROUTE);
}

#[tokio::test]
async fn a_nan_is_stored_only_where_it_cannot_hide_a_lost_field() {
    let (score, banned) = (f64::NAN, true);
    assert_eq!(stored_by(User { score, banned }).await, NO_ROUTE);
    assert_eq!(stored_by(vec![User { score, banned }]).await, NO_ROUTE);
    assert_eq!(stored_by(score).await, ROUTES);
    let series = HashMap::from([("mean".to_owned(), vec![(1_u8, Some([score; 2]))])]);
    assert_eq!(stored_by(series).await, ROUTES);
}

#[tokio::test]
async fn the_warning_names_the_type_and_the_likely_cause() {
    #[cached(key = "user:{id}")]
    async fn user(id: u8) -> User {
        let (score, banned) = (1234.5, true);
        User { score, banned }
    }
    #[cached(key = "unrated")]
    async fn unrated() -> User {
        let (score, banned) = (f64::NAN, false);
        User { score, banned }
    }

    let log = warnings(isolated(async {
        for id in [1, 1, 2] {
            assert!(user(id).await.banned);
            assert!(unrated().await.score.is_nan());
        }
    }))
    .await;
    assert_eq!(log.lines().count(), 2, "{log}");
    for (line, cause) in log.lines().zip(["#[serde(skip)]", "NaN"]) {
        assert!(
            line.contains("macros::values::User") && line.contains(cause),
            "{line}"
        );
    }
    assert!(!log.contains("1234.5"), "{log}");
}

#[tokio::test]
async fn raw_json_is_cached_in_a_wrapper_that_compares_its_text() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Json(Box<RawValue>);

    impl PartialEq for Json {
        fn eq(&self, other: &Self) -> bool {
            self.0.get() == other.0.get()
        }
    }

    const TEXT: &str = r#"{ "b": 1.50, "a": null }"#;

    #[cached(key = "document")]
    async fn document() -> (Json, u32) {
        (Json(RawValue::from_string(TEXT.into()).unwrap()), run())
    }

    isolated(async {
        for _ in 0..3 {
            assert_eq!(document().await.0.0.get(), TEXT);
        }
        assert_eq!(runs(), 1);
    })
    .await;
}
