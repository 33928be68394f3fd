//! Narrow races, each held open at one answer of the backend.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use cachekit::backend::{Backend, BackendFuture, Reading, Reply, Step, Watcher};
use cachekit::{Cache, Entry, Eviction, MemoryBackend, NearCache, key};
use parking_lot::Mutex;

use crate::support::{
    FOR_EVER, Gate, Row, Stopped, in_time, price, price_key, stats, until_waiting,
};

/// A memory backend whose era can change, and whose next answer can be held at a gate.
#[derive(Default)]
struct Staged {
    backend: MemoryBackend,
    era: AtomicU64,
    hold: Mutex<Option<Gate>>,
}

impl Staged {
    /// Starts `call`, and returns once its first request has taken effect and is not yet answered.
    async fn held<T: Send + 'static>(
        &self,
        call: impl Future<Output = T> + Send + 'static,
    ) -> Stopped<T> {
        Stopped::start(|gate| {
            *self.hold.lock() = Some(gate.clone());
            call
        })
        .await
    }

    async fn answer<T>(&self, call: impl Future<Output = T>) -> T {
        let answer = call.await;
        let hold = self.hold.lock().take();
        if let Some(gate) = hold {
            gate.stop().await;
        }
        answer
    }
}

impl Backend for Staged {
    fn read(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        Box::pin(self.answer(async {
            let mut readings = self.backend.read(keys).await?;
            for reading in &mut readings {
                reading.era = self.era.load(SeqCst);
            }
            Ok(readings)
        }))
    }

    fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>> {
        Box::pin(self.answer(self.backend.apply(steps)))
    }

    fn ping(&self, key: Bytes) -> BackendFuture<'_, ()> {
        self.backend.ping(key)
    }

    fn watch(&self, watcher: Arc<dyn Watcher>) {
        self.backend.watch(watcher);
    }
}

fn staged(near: Option<NearCache>) -> (Arc<Staged>, Cache) {
    let backend = Arc::new(Staged::default());
    let builder = Cache::builder(backend.clone()).timeout(FOR_EVER);
    let builder = near.into_iter().fold(builder, |b, near| b.near_cache(near));
    (backend, builder.build())
}

fn tagged(cache: &Cache) -> Entry<u64> {
    price(cache).tag(key!("sale"))
}

fn evictions_of_every_kind() -> [Eviction; 3] {
    let tag = Eviction::new().tag(key!("sale"));
    [price_key().into(), tag, Eviction::new().all()]
}

#[tokio::test]
async fn a_hit_that_an_eviction_overtakes_does_not_enter_the_near_cache() {
    for eviction in evictions_of_every_kind() {
        let (backend, cache) = staged(MemoryBackend::new().default_near_cache());
        let row = Row::new(1);
        row.read(tagged(&cache)).await;
        let hit = backend.held(tagged(&cache).or_load(row.select())).await;
        row.set(2);
        cache.evict(eviction).await;
        assert_eq!(hit.finish().await, 1);
        assert_eq!(row.read(tagged(&cache)).await, 2);
    }
}

#[tokio::test]
async fn an_entry_from_another_era_is_a_miss() {
    let ((backend, cache), row) = (staged(None), Row::new(1));
    row.read(price(&cache)).await;
    row.set(2);
    backend.era.store(1, SeqCst);
    assert_eq!(row.read(price(&cache)).await, 2);
    assert_eq!(price(&cache).get().await, Some(2));
}

#[tokio::test]
async fn an_audit_that_races_with_a_write_of_any_kind_reports_nothing() {
    for eviction in evictions_of_every_kind() {
        let cache = Cache::builder(MemoryBackend::new()).audit(1.0).build();
        let row = Row::new(1);
        row.read(tagged(&cache)).await;
        let audit = Stopped::start(|gate| {
            let (stop, select) = (gate.stop(), row.select());
            tagged(&cache).or_load(async {
                stop.await;
                select.await
            })
        })
        .await;
        cache.write::<()>(eviction).run(async { row.set(2) }).await;
        assert_eq!(audit.finish().await, 2);
        let stats = stats(&cache);
        assert_eq!((stats.audits, stats.audit_mismatches), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_from_before_a_write_is_neither_stored_nor_shared_under_a_later_lease() {
    let (backend, row) = (Arc::new(MemoryBackend::new()), Row::new(1));
    let [here, there] = [(); 2].map(|()| Cache::builder(backend.clone()).build());
    let older = row.slow_reader(price(&here)).await;
    row.update(&there, 2).await;
    let newer = row.slow_reader(price(&there)).await;
    let waiter = tokio::spawn(price(&here).or_load(row.select()));
    until_waiting(&here, 1).await;

    assert_eq!(older.finish().await, 1);
    assert_eq!(price(&there).get().await, None);
    assert_eq!(newer.finish().await, 2);
    assert_eq!(waiter.await.unwrap(), 2);
}

#[tokio::test]
async fn a_load_does_not_copy_an_entry_that_the_same_eviction_has_yet_to_reach() {
    let ((backend, cache), row) = (staged(None), Row::new(1));
    let total = || {
        let entry = cache.entry::<u64>(key!("total"));
        entry.or_load(row.read(price(&cache)))
    };
    assert_eq!(total().await, 1);
    row.set(2);
    let others = (0..600).map(|id| key!("other:{id}"));
    let eviction = Eviction::from(key!("total")).keys(others).key(price_key());
    let writer = cache.clone();
    let evicting = backend.held(async move { writer.evict(eviction).await });
    let evicting = evicting.await;
    total().await;
    evicting.finish().await;
    assert_eq!(total().await, 2);
}

#[tokio::test]
async fn a_writer_whose_fence_was_lost_still_waits_for_strict_near_caches() {
    use cachekit_redis::RedisBackend;
    use cachekit_tests::{PATIENCE, Proxy, Redis, eventually};
    let (redis, row) = (Redis::start().await, Row::new(1));
    let (link, window) = (Proxy::to(redis.port()), Duration::from_millis(200));
    let on = |url: &str| Cache::builder(RedisBackend::open(url).unwrap()).timeout(PATIENCE);
    let near = NearCache::strict_within(window);
    let reader = on(&link.reroute(&redis.url())).near_cache(near).build();
    let writer = on(&redis.url()).fence_term(FOR_EVER).build();
    row.read(price(&reader)).await;

    let write = row.slow_writer(&writer, price_key(), 1).await;
    let fenced = std::time::Instant::now();
    redis.query::<u64>(&["DEL", "cachekit:price"]).await;
    eventually("a near hit, a window after the fence", || async {
        let before = stats(&reader).near_hits;
        row.read(price(&reader)).await;
        fenced.elapsed() > window && stats(&reader).near_hits > before
    })
    .await;
    link.hold_replies();
    row.set(2);
    write.finish().await;

    let mut read = Box::pin(futures_util::future::maybe_done(row.read(price(&reader))));
    _ = futures_util::poll!(&mut read);
    link.heal();
    in_time(&mut read).await;
    assert_eq!(read.as_mut().take_output(), Some(2));
}

#[tokio::test(start_paused = true)]
async fn shutdown_finishes_a_double_delete_that_takes_longer_than_its_poll() {
    let (_, cache) = staged(Some(NearCache::strict()));
    let eviction = Eviction::from(price_key()).double_delete(FOR_EVER);
    cache.evict(eviction).await;
    let began = tokio::time::Instant::now();
    cache.shutdown().await;
    assert_eq!(cache.stats().evictions_pending, 0);
    assert!(began.elapsed() < Duration::from_secs(3));
}

fn runtime() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().build().unwrap()
}

#[test]
fn a_cache_whose_runtime_ended_with_a_double_delete_pending_caches_on_the_next() {
    let cache = Cache::memory();
    let eviction = Eviction::from(key!("other")).double_delete(Duration::from_millis(500));
    runtime().block_on(cache.evict(eviction));
    let row = Row::new(1);
    for _ in 0..20 {
        runtime().block_on(async {
            row.read(price(&cache)).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        });
    }
    assert_eq!(row.loads(), 1);
}

#[test]
fn a_runtime_that_stands_idle_does_not_hold_up_the_backlog() {
    let (cache, idle) = (Cache::memory(), runtime());
    let eviction = || Eviction::from(price_key()).double_delete(Duration::from_millis(10));
    idle.block_on(cache.evict(eviction()));
    runtime().block_on(async {
        cache.evict(eviction()).await;
        cache.shutdown().await;
    });
    assert_eq!(cache.stats().evictions_pending, 0);
}

#[tokio::test(start_paused = true)]
async fn failed_writes_do_not_grow_a_fence_without_bound() {
    let (backend, cache) = staged(None);
    for _ in 0..1000 {
        let write = cache.write::<()>(price_key());
        assert!(write.run(async { Err::<(), ()>(()) }).await.is_err());
    }
    let fence = backend.read(vec!["cachekit:price".into()]).await.unwrap();
    let len = fence[0].bytes.as_ref().unwrap().len();
    assert!(len < 4000, "{len} bytes");
}

#[tokio::test]
async fn an_audit_does_not_give_its_caller_an_older_row_than_the_cache_holds() {
    let cache = Cache::builder(MemoryBackend::new()).audit(1.0).build();
    let versioned = || price(&cache).version(|value| *value);
    Row::new(7).read(versioned()).await;
    assert_eq!(Row::new(6).read(versioned()).await, 7);
}

#[tokio::test(start_paused = true)]
async fn batches_under_a_fence_share_their_loads() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    let writer = row.slow_writer(&cache, Eviction::new().all(), 1).await;
    let batch = || {
        let entries = cache.entries::<u32, u64>([1, 2], |id| key!("row:{id}"));
        entries.or_load(async |ids: Vec<u32>| {
            let value = row.select().await;
            tokio::time::sleep(Duration::from_millis(10)).await;
            let rows = ids.into_iter().map(|id| (id, value));
            rows.collect::<std::collections::HashMap<_, _>>()
        })
    };
    futures_util::future::join_all((0..100).map(|_| batch())).await;
    assert!(row.loads() <= 2, "{} loads", row.loads());
    writer.finish().await;
}

#[tokio::test]
async fn a_write_between_an_audits_read_and_its_lease_is_no_mismatch() {
    let mut mismatches = Vec::new();
    for eviction in evictions_of_every_kind() {
        let (backend, row) = (Arc::new(Staged::default()), Row::new(1));
        let cache = Cache::builder(backend.clone()).timeout(FOR_EVER);
        let cache = cache.audit(1.0).build();
        row.read(tagged(&cache)).await;
        // So long a life that the lease renews the stamps, and learns their new tokens.
        let audited = tagged(&cache).ttl(FOR_EVER * 1000);
        let audit = backend.held(audited.or_load(row.select())).await;
        cache.write::<()>(eviction).run(async { row.set(2) }).await;
        audit.finish().await;
        assert_eq!(row.read(tagged(&cache)).await, 2);
        mismatches.push(stats(&cache).audit_mismatches);
    }
    assert_eq!(mismatches, [0, 0, 0]);
}
