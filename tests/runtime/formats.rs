//! The stored bytes: what they are, and what becomes of bytes that are anything else.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cachekit::__private::Variant;
use cachekit::backend::{Action, Backend, BackendFuture, Contents, Floor, Reading, Reply, Step};
use cachekit::{Cache, Entry, EntryState, Key, key};
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::{Deserialize, Serialize};

use crate::support::{Rig, price_key};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Product {
    name: String,
    cents: i64,
}

fn kettle() -> Product {
    Product {
        name: "kettle".into(),
        cents: 900,
    }
}

fn product(cache: &Cache) -> Entry<Product> {
    cache
        .entry(key!("product:42"))
        .tag(key!("sale"))
        .version(|_| 7)
        .ttl(Duration::from_secs(600))
}

/// A backend whose clock stands still, and whose keys a test can read and plant.
#[derive(Default)]
struct Exhibit(Mutex<std::collections::BTreeMap<Bytes, Bytes>>);

const NOW: u64 = 1_700_000_000_000;
const ERA: u64 = 0xE7A;

impl Exhibit {
    fn with(keys: &[(&'static str, &str)]) -> (Arc<Self>, Cache) {
        let planted = keys
            .iter()
            .map(|(key, hex)| (Bytes::from_static(key.as_bytes()), unhex(hex)));
        let exhibit = Arc::new(Self(Mutex::new(planted.collect())));
        (
            exhibit.clone(),
            Cache::builder(exhibit).namespace("shop").build(),
        )
    }

    fn step(&self, step: &Step) -> Reply {
        let mut keys = self.0.lock();
        let before = keys.remove(&step.key).map(|bytes| Contents {
            bytes,
            expires: NOW + 1,
        });
        let (after, mut reply) = step.apply(before, NOW * 1000);
        keys.extend(after.map(|contents| (step.key.clone(), contents.bytes)));
        if let Reply::Marked { era, .. } = &mut reply {
            *era = ERA;
        }
        reply
    }
}

impl Backend for Exhibit {
    fn read(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        let read = |key| Reading {
            bytes: self.0.lock().get(key).cloned(),
            era: ERA,
            now: NOW,
        };
        Box::pin(std::future::ready(Ok(keys.iter().map(read).collect())))
    }

    fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>> {
        Box::pin(std::future::ready(Ok(steps
            .iter()
            .map(|step| self.step(step))
            .collect())))
    }

    fn ping(&self, _: Bytes) -> BackendFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unhex(text: &str) -> Bytes {
    let digits = text.replace([' ', '\n'], "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

// Format 1. Every later release must read these bytes.
const STAMPS: [(&str, &str); 2] = [
    (
        "shop:#",
        "c1 05 0000000000000000 000000000000 0000000000000001 0000000000000002 01ffffffffff",
    ),
    (
        "shop:#sale",
        "c1 05 0000000000000000 000000000000 0000000000000003 0000000000000004 01ffffffffff",
    ),
];
const VALUE: &str = "c1 02 0000000000000007 000000000000
    018bcfe56800 00000927c0 1ae20a1e86680068 3cb73fd573c4ac4f 0badcafe 0a
    00000005 73616c650a
    82 a46e616d65 a66b6574746c65 a563656e7473 cd0384";

/// Since 0.2.0 a value with no floor has a serial where the floor's end would be.
fn with_serial(value: &str) -> String {
    value.replacen(" 000000000000\n", " 0000181e4000\n", 1)
}

fn golden(value: &str) -> (Arc<Exhibit>, Cache) {
    Exhibit::with(&[STAMPS[0], STAMPS[1], ("shop:product:42", value)])
}

#[tokio::test]
async fn a_value_is_written_as_the_golden_bytes() {
    let (exhibit, cache) = Exhibit::with(&STAMPS);
    product(&cache).or_load(async { kettle() }).await;
    let written = hex(&exhibit.0.lock()[b"shop:product:42".as_slice()]);
    assert_eq!(
        written,
        hex(&unhex(
            &with_serial(VALUE).replace("0badcafe", &cache.instance())
        ))
    );
}

#[tokio::test]
async fn the_golden_bytes_are_a_hit() {
    let (_, cache) = golden(&with_serial(VALUE));
    assert_eq!(product(&cache).get().await, Some(kettle()));
    let (_, cache) = golden(VALUE);
    assert_eq!(product(&cache).get().await, Some(kettle()));
    let found = cache.inspect(&key!("product:42")).await.unwrap();
    let value = found.value.unwrap();
    assert_eq!(
        (found.state, value.version),
        (EntryState::Value, Some(7.into()))
    );
    assert_eq!(
        (value.instance.as_str(), value.ttl.as_secs()),
        ("0badcafe", 600)
    );
    assert_eq!(value.tags, ["sale"]);
}

const MARK: &str =
    "c1 05 0000000000000000 000000000000 0000000000000005 0000000000000006 01ffffffffff";
const EXTENDED_VALUE: &str = "c1 02 0000000000000007 0000181e4000
    018bcfe56800 00000927c0 1ae20a1e86680068 3cb73fd573c4ac4f 0badcafe 1a
    00000005 73616c650a
    00000000000000db 000000000000005e
    00000011 01 07 6d616b65723a37 f648cfa3dc248ac5
    82 a46e616d65 a66b6574746c65 a563656e7473 cd0384";
const SIBLING_KEY: &str = "shop:product:42##d4f30752e13ab1e0";
const SIBLING: &str = "c1 02 0000000000000007 0000181e4000
    018bcfe56800 00000927c0 1ae20a1e86680068 33000f794fe93714 0badcafe 0a
    00000005 73616c650a
    82 a46e616d65 a66b6574746c65 a563656e7473 cd0384";

/// Checks that `entry` writes `expected` at `key`, and that those bytes are a hit until the mark at
/// `marked` is evicted.
async fn check_golden(
    entry: impl Fn(&Cache) -> Entry<Product>,
    load: impl Future<Output = Product>,
    marked: &'static str,
    (key, expected): (&'static str, &str),
) {
    let mut keys = vec![STAMPS[0], STAMPS[1], (marked, MARK)];
    let (exhibit, cache) = Exhibit::with(&keys);
    entry(&cache).or_load(load).await;
    let written = exhibit.0.lock().get(key.as_bytes()).map(|bytes| hex(bytes));
    let own = expected.replace("0badcafe", &cache.instance());
    assert_eq!(written, Some(hex(&unhex(&own))));

    keys.push((key, expected));
    let (_, cache) = Exhibit::with(&keys);
    assert_eq!(entry(&cache).get().await, Some(kettle()));
    let marked: Key = marked.strip_prefix("shop:").unwrap().parse().unwrap();
    cache.evict(marked).await;
    assert_eq!(entry(&cache).get().await, None);
}

#[tokio::test]
async fn a_value_with_a_variant_and_a_dependency_has_its_golden_bytes() {
    let variant = Variant {
        database: 0xDB,
        owner: 0x5E,
    };
    let load = async {
        cachekit::depends_on(key!("maker:7"));
        kettle()
    };
    let entry = |cache: &Cache| product(cache).variant(variant);
    check_golden(
        entry,
        load,
        "shop:maker:7",
        ("shop:product:42", EXTENDED_VALUE),
    )
    .await;
}

#[tokio::test]
async fn a_sibling_has_its_golden_name_and_bytes() {
    let load = async { kettle() };
    check_golden(product, load, "shop:product:42", (SIBLING_KEY, SIBLING)).await;
}

#[test]
fn leases_fences_floors_and_stamps_are_written_as_their_golden_bytes() {
    let second = Duration::from_secs(1);
    let floor = Some(Floor {
        version: 7.into(),
        life: second,
    });
    let lease = Action::Lease {
        nonce: 9,
        term: second,
        life: second,
        replaces: None,
        keep_value: false,
    };
    let cases = [
        (
            lease,
            "c1 01 0000000000000000 000000000000 0000000000000009 00060a24181e4000 018bcfe56be8",
        ),
        (
            Action::Fence {
                writer: 9,
                term: second,
                floor,
            },
            "c1 04 0000000000000007 018bcfe56be8 00060a24181e4000 0000000000000009 018bcfe56be8",
        ),
        (Action::Floor(floor), "c1 00 0000000000000007 018bcfe56be8"),
        (
            Action::Stamp {
                nonce: 9,
                life: second,
            },
            "c1 05 0000000000000000 000000000000 0000000000000009 00060a24181e4000 018bcfe56fd0",
        ),
        (
            Action::Mark {
                nonce: 9,
                life: second,
            },
            "c1 05 0000000000000000 000000000000 0000000000000009 00060a24181e4000 018bcfe56fd0",
        ),
    ];
    for (action, expected) in cases {
        let (contents, _) = Step {
            key: Bytes::new(),
            action,
        }
        .apply(None, NOW * 1000);
        assert_eq!(hex(&contents.unwrap().bytes), hex(&unhex(expected)));
    }
}

#[tokio::test]
async fn the_header_is_48_bytes_without_tags() {
    let cache = Cache::memory();
    cache
        .entry::<u8>(price_key())
        .version(|_| 1)
        .or_load(async { 1 })
        .await;
    assert_eq!(
        cache
            .inspect(&price_key())
            .await
            .unwrap()
            .value
            .unwrap()
            .size,
        48 + 1
    );
}

/// Reads, inspects, loads and evicts over `bytes`. Returns what the first read found.
fn survive(bytes: &[u8]) -> Option<Product> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(async {
            let (_, cache) = golden(&hex(bytes));
            cache.inspect(&key!("product:42")).await.unwrap();
            let found = product(&cache).get().await;
            let loaded = product(&cache).or_load(async { kettle() }).await;
            assert_eq!(loaded, found.clone().unwrap_or_else(kettle));
            cache.evict(key!("product:42")).await;
            assert_eq!(product(&cache).get().await, None);

            // The same bytes at the namespace's stamp and at the near caches' window.
            let (_, cache) = Exhibit::with(&[("shop:#", &hex(bytes)), ("shop:##", &hex(bytes))]);
            assert_eq!(product(&cache).or_load(async { kettle() }).await, kettle());
            cache.clear().await;
            found
        })
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_bytes_are_a_miss(state in 0_u8..7, rest in prop::collection::vec(any::<u8>(), 0..120), as_record: bool) {
        let start = if as_record { vec![0xC1, state] } else { Vec::new() };
        prop_assert_eq!(survive(&[start, rest].concat()), None);
    }

    #[test]
    fn a_damaged_entry_never_panics(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        cut in 0_usize..40,
        value in prop::sample::select(vec![VALUE, EXTENDED_VALUE]),
    ) {
        let mut bytes = unhex(value).to_vec();
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        let is_cut = cut % 2 == 1;
        bytes.truncate(bytes.len() - if is_cut { cut } else { 0 });
        let found = survive(&bytes);
        prop_assert!(!is_cut || found.is_none());
    }
}

on_both_backends! {
    async fn a_struct_that_changed_between_deploys_is_a_miss_and_both_still_evict(rig) {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        struct Later {
            name: String,
            cents: i64,
            #[serde(default)]
            discount: i64,
        }
        let (old, new) = (rig.instance(), rig.instance());
        let later = Later { name: "kettle".into(), cents: 900, discount: 100 };
        old.entry::<Product>(price_key()).or_load(async { kettle() }).await;
        assert_eq!(new.entry::<Later>(price_key()).or_load(async { later.clone() }).await, later);
        assert_eq!(old.get::<Product>(price_key()).await, Some(kettle()));

        assert!(new.get::<Later>(price_key()).await.is_some());
        old.evict(price_key()).await;
        assert_eq!(new.get::<Later>(price_key()).await, None);
    }

    async fn another_schema_is_a_miss(rig) {
        let cache = rig.instance();
        for (schema, loaded, expected) in [(1, 1, 1), (1, 2, 1), (1, 2, 1), (2, 3, 3)] {
            assert_eq!(cache.entry::<u8>(price_key()).schema(schema).or_load(async { loaded }).await, expected);
        }
    }

    async fn compressed_values_are_read_by_every_instance_within_its_limit(rig) {
        let (page, compressing) = ("<li>kettle</li>".repeat(1000), rig.builder().compress_above(1024).build());
        let overtaken = crate::support::Stopped::start(|gate| {
            let stop = gate.stop();
            compressing.entry::<String>(price_key()).or_load(async { stop.await; "old".repeat(1000) })
        })
        .await;
        compressing.evict(price_key()).await;
        compressing.entry::<String>(price_key()).or_load(async { page.clone() }).await;
        overtaken.finish().await;

        assert!(compressing.inspect(&price_key()).await.unwrap().value.unwrap().size < 500);
        assert_eq!(rig.instance().get(price_key()).await, Some(page));
        let limited = rig.builder().max_value_size(10_000).build();
        assert_eq!(limited.get::<String>(price_key()).await, None);
    }
}
