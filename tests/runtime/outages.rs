//! The cache's policy when its backend fails, on paused time. tests/redis has the real faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use cachekit::backend::{
    Backend, BackendError, BackendErrorKind, BackendFuture, Reading, Reply, Step,
};
use cachekit::{Cache, Eviction, MemoryBackend, NearCache, key};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::staged::staged;
use crate::support::{FOR_EVER, Row, price, price_key};

/// One instance's route to a shared backend.
#[derive(Default)]
struct Route {
    backend: Arc<MemoryBackend>,
    delay_ms: AtomicU64,
}

impl Route {
    fn delay(&self, delay: Duration) {
        self.delay_ms.store(delay.as_millis() as u64, SeqCst);
    }

    fn carry<'a, T: 'a>(&'a self, call: BackendFuture<'a, T>) -> BackendFuture<'a, T> {
        Box::pin(async move {
            sleep(Duration::from_millis(self.delay_ms.load(SeqCst))).await;
            call.await
        })
    }
}

impl Backend for Route {
    fn read(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        self.carry(self.backend.read(keys))
    }

    fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>> {
        self.carry(self.backend.apply(steps))
    }

    fn ping(&self, key: Bytes) -> BackendFuture<'_, ()> {
        self.carry(self.backend.ping(key))
    }
}

/// A cache behind a route, and one on the backend itself.
fn instances() -> (Arc<Route>, Cache, Cache) {
    let route = Arc::new(Route::default());
    let (routed, direct) = (route.clone(), route.backend.clone());
    (
        route,
        Cache::builder(routed).build(),
        Cache::builder(direct).build(),
    )
}

async fn timed<T>(work: impl Future<Output = T>) -> (T, u128) {
    let began = Instant::now();
    (work.await, began.elapsed().as_millis())
}

#[tokio::test(start_paused = true)]
async fn only_the_first_calls_pay_the_timeout_and_they_share_one_load() {
    let ((route, cache, _), row) = (instances(), Row::new(1));
    route.delay(FOR_EVER);
    let slow_select = || async { tokio::join!(row.select(), sleep(Duration::from_millis(10))).0 };
    let herd = join_all((0..100).map(|_| price(&cache).or_load(slow_select())));
    assert_eq!(timed(herd).await, (vec![1; 100], 510));
    assert_eq!(row.loads(), 1);
    assert_eq!(timed(row.read(price(&cache))).await, (1, 0));
    assert_eq!(timed(row.update(&cache, 2)).await, ((), 200));
    assert_eq!(
        cache.ping().await.unwrap_err().kind(),
        BackendErrorKind::Timeout
    );
}

#[tokio::test(start_paused = true)]
async fn a_write_in_an_outage_is_evicted_before_its_instance_trusts_the_cache_again() {
    let ((route, cache, peer), row) = (instances(), Row::new(1));
    row.read(price(&cache)).await;
    route.delay(FOR_EVER);
    row.update(&cache, 2).await;
    sleep(Duration::from_secs(60)).await;
    let stats = cache.stats();
    assert_eq!(
        (
            stats.trusted,
            stats.evictions_failed,
            stats.evictions_pending
        ),
        (false, 1, 1)
    );

    route.delay(Duration::ZERO);
    for _ in 0..300 {
        assert_eq!(row.read(price(&cache)).await, 2);
        sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(price(&peer).get().await, Some(2));
    assert_eq!(
        (cache.stats().trusted, cache.stats().evictions_pending),
        (true, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn after_a_shared_outage_the_writers_retry_lands_before_any_reader_returns() {
    for offset in (0..1200).step_by(50) {
        let ((route, reader, _), row) = (instances(), Row::new(1));
        let writer = Cache::builder(route.clone()).build();
        row.read(price(&reader)).await;
        route.delay(FOR_EVER);
        row.read(price(&reader)).await;
        sleep(Duration::from_millis(offset)).await;
        row.update(&writer, 2).await;
        sleep(Duration::from_millis(offset * 7 % 600)).await;

        route.delay(Duration::ZERO);
        while !reader.stats().trusted {
            sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(row.read(price(&reader)).await, 2, "offset {offset}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_overflowing_backlog_stays_bounded_and_loses_nothing() {
    let ((route, cache, peer), row) = (instances(), Row::new(1));
    row.read(price(&peer)).await;
    route.delay(FOR_EVER);
    for _ in 0..6 {
        cache
            .evict(Eviction::new().keys((0..10_000).map(|id| key!("row:{id}"))))
            .await;
    }
    cache.evict(price_key()).await;
    assert_eq!(cache.stats().evictions_pending, 50_001);

    route.delay(Duration::ZERO);
    cache.shutdown().await;
    assert_eq!(price(&peer).get().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_distant_backend_recovers_although_hurried_writes_keep_failing() {
    let ((route, cache, _), row) = (instances(), Row::new(1));
    route.delay(FOR_EVER);
    row.read(price(&cache)).await;
    route.delay(Duration::from_millis(150));
    for _ in 0..250 {
        tokio::spawn(cache.write::<()>(price_key()).run(async {}));
        sleep(Duration::from_millis(20)).await;
    }
    assert!(cache.stats().trusted);
}

#[tokio::test(start_paused = true)]
async fn try_evict_reports_a_failure_and_retries_nothing() {
    let (route, cache, _) = instances();
    route.delay(FOR_EVER);
    assert!(cache.try_evict([price_key().into()]).await.is_err());
    assert_eq!(cache.stats().evictions_pending, 0);
}

#[tokio::test(start_paused = true)]
async fn shutdown_gives_up_on_a_backend_that_stays_down() {
    let (route, cache, _) = instances();
    route.delay(FOR_EVER);
    cache.evict(price_key()).await;
    assert_eq!(timed(cache.shutdown()).await, ((), 5000));
    assert_eq!(cache.stats().evictions_pending, 1);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_answers_nonsense_fails_no_call() {
    struct Silent;
    impl Backend for Silent {
        fn read(&self, _: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
            Box::pin(async { Ok(Vec::new()) })
        }
        fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>> {
            Box::pin(async move { Ok(vec![Reply::Changed; steps.len()]) })
        }
        fn ping(&self, _: Bytes) -> BackendFuture<'_, ()> {
            Box::pin(async { Err(BackendError::new(BackendErrorKind::Other, "no")) })
        }
    }
    let (cache, row) = (Cache::builder(Silent).build(), Row::new(1));
    assert_eq!(row.read(price(&cache)).await, 1);
    row.update(&cache, 2).await;
    assert!(cache.inspect(&price_key()).await.is_err());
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
