//! Narrow races, each held open at one answer of the backend.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use cachekit::backend::{Backend, BackendFuture, Reading, Reply, Step, Watcher};
use cachekit::{Cache, Entry, Eviction, MemoryBackend, NearCache, key};
use parking_lot::Mutex;

use crate::support::{FOR_EVER, Gate, Row, Stopped, price, price_key, stats, until_waiting};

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
