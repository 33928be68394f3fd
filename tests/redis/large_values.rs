//! Large values on a link of limited bandwidth hold up no fence or eviction, and are no outage.

use std::time::Duration;

use cachekit::backend::{Action, Backend, Delay, NewValue, Reply, WriteThrough};
use cachekit::key;
use cachekit_redis::RedisBackend;
use cachekit_tests::{Proxy, Redis, eventually};
use futures_util::future::join_all;
use futures_util::poll;
use tokio::task::JoinHandle;

use crate::shop::Shop;
use crate::support::*;

const MIB: usize = 1 << 20;
const BANDWIDTH: u64 = 2 * MIB as u64;
/// They take 32 s to cross, which no test waits for.
const BACKLOG: usize = 8;
const LARGE: usize = 8 * MIB;

async fn limited(topology: Topology) -> (Proxied, RedisBackend) {
    let server = Proxied::start(topology, Redis::builder()).await;
    server.link.limit_bandwidth(BANDWIDTH);
    let backend = open(&server.url);
    ping(&backend).await.unwrap();
    (server, backend)
}

async fn fill_action(backend: &RedisBackend, key: &str, value: NewValue) -> Action {
    let Reply::Leased(lease) = apply(backend, key, lease()).await else {
        panic!("no lease on {key}");
    };
    let token = lease.token;
    Action::Fill { token, value }
}

/// Calls that are under way.
struct Backlog(Vec<JoinHandle<()>>);

impl Backlog {
    async fn of_fills(server: &Proxied, backend: &RedisBackend) -> Self {
        let (value, mut fills) = (large_value(1, LARGE), Vec::new());
        for key in (0..BACKLOG).map(|n| format!("large:{n}")) {
            fills.push(step(&key, fill_action(backend, &key, value.clone()).await));
        }
        let send = |fill| {
            let backend = backend.clone();
            async move { drop(backend.apply(vec![fill]).await) }
        };
        let calls = fills.into_iter().map(send);
        Self::start(calls, || server.link.request_bytes()).await
    }

    async fn of_reads(server: &Proxied, backend: &RedisBackend) -> Self {
        let keys = Vec::from_iter((0..BACKLOG).map(|n| format!("large:{n}")));
        for key in &keys {
            let length = LARGE.to_string();
            server.redis().run(&["SETRANGE", key, &length, "x"]).await;
        }
        let read = |key: String| {
            let backend = backend.clone();
            async move { drop(try_read(&backend, &key).await) }
        };
        Self::start(keys.into_iter().map(read), || server.link.reply_bytes()).await
    }

    async fn start(
        calls: impl Iterator<Item: Future<Output = ()> + Send + 'static>,
        carried: impl Fn() -> u64,
    ) -> Self {
        let before = carried();
        let backlog = Self(calls.map(tokio::spawn).collect());
        let has_begun = || std::future::ready(carried() > before + 100_000);
        eventually("the values are on their way", has_begun).await;
        backlog
    }

    #[track_caller]
    fn assert_was_overtaken(&self) {
        assert!(!self.0.iter().any(JoinHandle::is_finished));
    }
}

async fn write_through(backend: &RedisBackend, key: &str, value: NewValue) -> Reply {
    let Reply::Raised { seal } = apply(backend, key, fence(1)).await else {
        panic!("no fence on {key}");
    };
    let release = Action::Evict {
        writer: Some(1),
        floor: None,
        write_through: Some(WriteThrough { seal, value }),
    };
    apply(backend, key, release).await
}

async fn small_writes_overtake(backlog: Backlog, backend: &RedisBackend) {
    assert_eq!(apply(backend, "key", put(1)).await, Reply::Stored);
    assert_eq!(write_through(backend, "key", value(2)).await, Reply::Stored);
    assert_eq!(apply(backend, "key", evict(None)).await, Reply::Done);
    backlog.assert_was_overtaken();
    assert_eq!(
        backend.reason_for_delay(Duration::from_secs(1)),
        Delay::Busy
    );
}

#[tokio::test]
async fn small_writes_overtake_large_fills_on_each_topology() {
    join_all(TOPOLOGIES.map(|topology| async move {
        let (server, backend) = limited(topology).await;
        small_writes_overtake(Backlog::of_fills(&server, &backend).await, &backend).await;
    }))
    .await;
}

#[tokio::test]
async fn small_writes_overtake_large_reads_on_each_topology() {
    join_all(TOPOLOGIES.map(|topology| async move {
        let (server, backend) = limited(topology).await;
        small_writes_overtake(Backlog::of_reads(&server, &backend).await, &backend).await;
    }))
    .await;
}

#[tokio::test]
async fn a_large_put_evicts_at_once_and_holds_up_no_other_write() {
    let (server, backend) = limited(Topology::Standalone).await;
    let direct = open(&server.redis().url());
    for key in ["put", "evicted"] {
        apply(&direct, key, put(1)).await;
    }
    let large_put = put_value(2, large_value(2, LARGE));
    let steps = vec![step("put", large_put), step("evicted", evict(None))];
    let sender = backend.clone();
    let call = async move { drop(sender.apply(steps).await) };
    let backlog = Backlog::start([call].into_iter(), || server.link.request_bytes()).await;
    for key in ["put", "evicted"] {
        assert_ne!(version_in(&read(&direct, key).await), Some(1));
    }
    small_writes_overtake(backlog, &backend).await;
}

#[tokio::test]
async fn a_large_write_through_drops_its_value_only_if_other_values_are_waiting() {
    let (server, backend) = limited(Topology::Standalone).await;
    let value = large_value(1, 100_000);
    let reply = write_through(&backend, "key", value.clone()).await;
    assert_eq!(reply, Reply::Stored);
    let backlog = Backlog::of_fills(&server, &backend).await;
    assert_eq!(write_through(&backend, "key", value).await, Reply::Done);
    assert!(!server.redis().query::<bool>(&["EXISTS", "key"]).await);
    backlog.assert_was_overtaken();
}

#[tokio::test]
async fn steps_on_one_key_keep_their_order_around_a_large_value() {
    let redis = Redis::start().await;
    let backend = open(&redis.url());
    let large_put = |version| put_value(version, large_value(version, MIB));
    let actions = [fence(1), large_put(1), evict(Some(1)), large_put(3), put(2)];
    let steps = actions.map(|action| step("key", action));
    let replies = backend.apply(steps.into()).await.unwrap();
    let expected = [Reply::Fenced, Reply::Done, Reply::Stored, Reply::Older];
    assert_eq!(replies[1..], expected);
    // The floor has lapsed, so only the value's own version refuses this one.
    tokio::time::sleep(Duration::from_millis(2)).await;
    assert_eq!(apply(&backend, "key", large_put(2)).await, Reply::Older);
    assert_eq!(version_in(&read(&backend, "key").await), Some(3));
}

#[tokio::test]
async fn a_value_may_take_longer_than_the_connection_timeout_in_either_direction() {
    join_all(TOPOLOGIES.map(|topology| async move {
        let server = Proxied::start(topology, Redis::builder()).await;
        server.link.limit_bandwidth(BANDWIDTH);
        let backend = RedisBackend::builder(&server.url).connection_timeout(Duration::from_secs(1));
        let backend = backend.build().unwrap();
        let fill = fill_action(&backend, "key", large_value(1, 6 * MIB)).await;
        assert!(matches!(
            apply(&backend, "key", fill).await,
            Reply::Filled(_)
        ));
        assert_eq!(version_in(&read(&backend, "key").await), Some(1));
        assert!(server.link.request_bytes() < 7 * MIB as u64, "sent twice");
    }))
    .await;
}

#[tokio::test]
async fn fills_whose_callers_gave_up_keep_a_bounded_number_of_bytes() {
    let redis = Redis::start().await;
    let link = Proxy::to(redis.port());
    let backend = open(&link.reroute(&redis.url()));
    // Each fill that is kept holds one reference.
    let body: std::sync::Arc<[u8]> = vec![0; MIB].into();
    let value = || NewValue {
        body: bytes::Bytes::from_owner(body.clone()),
        ..value(1)
    };
    let Action::Fill { token, .. } = fill_action(&backend, "key", value()).await else {
        unreachable!();
    };
    redis.freeze();
    for _ in 0..200 {
        let value = value();
        let mut call = backend.apply(vec![step("key", Action::Fill { token, value })]);
        assert!(poll!(&mut call).is_pending());
        tokio::task::yield_now().await;
    }
    let kept = std::sync::Arc::strong_count(&body) - 1;
    assert!(kept <= 8, "{kept} MiB are kept");
}

/// Loads `count` values of `bytes` at once with default settings, and writes while they are sent.
async fn a_cache_fills_and_writes(topology: Topology, count: usize, bytes: usize) {
    let server = Proxied::start(topology, Redis::builder()).await;
    server.link.limit_bandwidth(40 * MIB as u64);
    let shop = Shop::at(&server.url);
    let reader = shop.peer(Shop::patient(&server.url));
    reader.comes_to_hit(0).await;
    shop.comes_to_hit(0).await;
    let all_loading = std::sync::Arc::new(tokio::sync::Barrier::new(count));
    let load = |n| {
        let entry = shop.cache.entry::<String>(key!("large:{n}"));
        let all_loading = all_loading.clone();
        let text = async move {
            all_loading.wait().await;
            "x".repeat(bytes)
        };
        async move { assert_eq!(entry.or_load(text).await.len(), bytes) }
    };
    let fills = Backlog::start((0..count).map(load), || server.link.request_bytes()).await;

    shop.set_price(1).await;
    assert!(server.link.request_bytes() < (count * bytes) as u64);
    assert_eq!(shop.cache.stats().evictions_failed, 0);
    assert_eq!(reader.price().await, 1);
    for fill in fills.0 {
        fill.await.unwrap();
        assert!(shop.cache.stats().trusted);
    }
    let stored: Vec<String> = server.redis().query(&["KEYS", "shop:large:*"]).await;
    assert_eq!(stored.len(), count);
    // A fill that has waited for ten timeouts is given up, and leaves only its lease.
    let mut longest = 0;
    for key in &stored {
        longest = longest.max(server.redis().query(&["STRLEN", key]).await);
    }
    assert!(longest > bytes);
}

#[tokio::test]
async fn a_cache_writes_in_time_behind_eight_fills_of_16_mb() {
    a_cache_fills_and_writes(Topology::Standalone, 8, 16_000_000).await;
}

#[tokio::test]
async fn two_hundred_values_of_1_mib_do_not_switch_a_cache_off() {
    a_cache_fills_and_writes(Topology::Cluster, 200, MIB).await;
}
