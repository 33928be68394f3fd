//! A backend with several instances on it, a row that stands in for the database, and gates.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use cachekit::backend::Backend;
use cachekit::{Cache, CacheBuilder, Entry, Eviction, Key, MemoryBackend, TemplateStats, key};
use cachekit_redis::RedisBackend;
use cachekit_tests::{PATIENCE, Redis, eventually};
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// Longer than any test runs.
pub const FOR_EVER: Duration = Duration::from_secs(3600);

/// Runs each `async fn(Rig)` once on the memory backend and once on Redis.
macro_rules! on_both_backends {
    ($(async fn $name:ident($rig:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn test($rig: Rig) $body

            #[tokio::test]
            async fn in_memory() {
                crate::support::in_time(test(Rig::memory())).await;
            }

            #[tokio::test]
            async fn on_redis() {
                crate::support::in_time(test(Rig::redis().await)).await;
            }
        }
    )*};
}

pub async fn in_time<T>(test: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE * 2, test)
        .await
        .expect("the test hung")
}

pub enum Rig {
    Memory(Arc<MemoryBackend>),
    Redis(Box<Redis>),
}

impl Rig {
    pub fn memory() -> Self {
        Self::Memory(Arc::default())
    }

    pub async fn redis() -> Self {
        Self::Redis(Redis::start().await.into())
    }

    pub fn backend(&self) -> Arc<dyn Backend> {
        match self {
            Self::Memory(backend) => backend.clone(),
            Self::Redis(redis) => Arc::new(RedisBackend::open(redis.url()).unwrap()),
        }
    }

    /// A busy machine must not pass for an outage.
    pub fn builder(&self) -> CacheBuilder {
        Cache::builder(self.backend()).timeout(PATIENCE)
    }

    pub fn instance(&self) -> Cache {
        self.builder().build()
    }
}

pub fn price_key() -> Key {
    key!("price")
}

/// The entry of the row. Its lease never runs out unless a test says so.
pub fn price(cache: &Cache) -> Entry<u64> {
    cache.entry(price_key()).lease(FOR_EVER)
}

pub fn tagged(cache: &Cache) -> Entry<u64> {
    price(cache).tag(key!("sale"))
}

pub fn evictions_of_every_kind() -> [Eviction; 3] {
    let tag = Eviction::new().tag(key!("sale"));
    [price_key().into(), tag, Eviction::new().all()]
}

pub fn runtime() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().build().unwrap()
}

pub fn stats(cache: &Cache) -> TemplateStats {
    cache.stats().templates.remove("price").unwrap_or_default()
}

pub async fn until_waiting(cache: &Cache, callers: u64) {
    eventually("callers wait", || async {
        stats(cache).lease_waits >= callers
    })
    .await;
}

/// One row of a database, which counts its reads.
#[derive(Clone, Default)]
pub struct Row {
    value: Arc<AtomicU64>,
    loads: Arc<AtomicU64>,
}

impl Row {
    pub fn new(value: u64) -> Self {
        let row = Self::default();
        row.set(value);
        row
    }

    pub fn set(&self, value: u64) {
        self.value.store(value, SeqCst);
    }

    pub fn loads(&self) -> u64 {
        self.loads.load(SeqCst)
    }

    pub fn select(&self) -> impl Future<Output = u64> + use<> {
        let row = self.clone();
        async move {
            row.loads.fetch_add(1, SeqCst);
            row.value.load(SeqCst)
        }
    }

    /// Reads the row, then stops at `gate`.
    pub fn select_slowly(&self, gate: &Gate) -> impl Future<Output = u64> + use<> {
        let (select, stop) = (self.select(), gate.stop());
        async move {
            let value = select.await;
            stop.await;
            value
        }
    }

    pub async fn read(&self, entry: Entry<u64>) -> u64 {
        entry.or_load(self.select()).await
    }

    /// Starts a reader, and returns once it has read the row and not yet filled.
    pub async fn slow_reader(&self, entry: Entry<u64>) -> Stopped<u64> {
        Stopped::start(|gate| entry.or_load(self.select_slowly(gate))).await
    }

    pub async fn update(&self, cache: &Cache, value: u64) {
        cache
            .write::<()>(price_key())
            .run(async { self.set(value) })
            .await;
    }

    /// Starts a writer, and returns once it has committed and not yet released its fence.
    pub async fn slow_writer(
        &self,
        cache: &Cache,
        eviction: impl Into<Eviction>,
        value: u64,
    ) -> Stopped<()> {
        let (row, write) = (self.clone(), cache.write::<()>(eviction));
        Stopped::start(|gate| {
            let stop = gate.stop();
            write.run(async move {
                row.set(value);
                stop.await;
            })
        })
        .await
    }
}

/// A barrier that tells when tasks have reached it.
#[derive(Clone, Default)]
pub struct Gate {
    arrivals: watch::Sender<u64>,
    is_open: watch::Sender<bool>,
}

impl Gate {
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        let gate = self.clone();
        async move {
            gate.arrivals.send_modify(|count| *count += 1);
            gate.is_open
                .subscribe()
                .wait_for(|open| *open)
                .await
                .unwrap();
        }
    }

    pub async fn reached(&self) {
        self.arrivals
            .subscribe()
            .wait_for(|count| *count > 0)
            .await
            .unwrap();
    }

    pub fn open(&self) {
        self.is_open.send_replace(true);
    }
}

/// A task that stands at a gate.
pub struct Stopped<T> {
    gate: Gate,
    task: JoinHandle<T>,
}

impl<T: Send + 'static> Stopped<T> {
    pub async fn start<F>(work: impl FnOnce(&Gate) -> F) -> Self
    where
        F: Future<Output = T> + Send + 'static,
    {
        let gate = Gate::default();
        let task = tokio::spawn(work(&gate));
        gate.reached().await;
        Self { gate, task }
    }

    pub async fn finish(self) -> T {
        self.gate.open();
        self.task.await.unwrap()
    }

    pub async fn cancel(self) {
        self.task.abort();
        assert!(self.task.await.is_err_and(|error| error.is_cancelled()));
    }
}
