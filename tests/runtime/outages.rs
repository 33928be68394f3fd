//! The cache's policy when its backend fails, on paused time. tests/redis has the real faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use cachekit::backend::{
    Backend, BackendError, BackendErrorKind, BackendFuture, Delay, Reading, Reply, Step,
};
use cachekit::{Cache, Eviction, MemoryBackend, NearCache, UnitOfWork, key};
use futures_util::future::{OptionFuture, join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::staged::staged;
use crate::support::{FOR_EVER, Row, price, price_key};

/// One instance's route to a shared backend.
#[derive(Default)]
struct Route {
    backend: Arc<MemoryBackend>,
    delay_ms: AtomicU64,
    /// What it says of a late call, if not that the backend is silent.
    reason: Mutex<Option<Delay>>,
    /// If set, calls take turns, as on a link that they fill.
    turns: Option<tokio::sync::Mutex<()>>,
    steps: AtomicU64,
}

impl Route {
    fn delay(&self, delay: Duration) {
        self.delay_ms.store(delay.as_millis() as u64, SeqCst);
    }

    fn carry<'a, T: 'a>(&'a self, call: BackendFuture<'a, T>) -> BackendFuture<'a, T> {
        Box::pin(async move {
            let _turn = OptionFuture::from(self.turns.as_ref().map(|turns| turns.lock())).await;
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
        self.steps.fetch_add(steps.len() as u64, SeqCst);
        self.carry(self.backend.apply(steps))
    }

    fn reason_for_delay(&self, _: Duration) -> Delay {
        self.reason.lock().unwrap_or(Delay::Silent)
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
            .evict(Eviction::new().keys((0..1_600).map(|id| key!("row:{id}"))))
            .await;
    }
    cache.evict(price_key()).await;
    assert_eq!(cache.stats().evictions_pending, 8_001);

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

fn rows(count: u32) -> Eviction {
    Eviction::new().keys((0..count).map(|id| key!("row:{id}")))
}

#[tokio::test(start_paused = true)]
async fn retries_of_many_keys_land_within_the_grace_and_keep_their_floors() {
    let ((route, writer, _), row) = (instances(), Row::new(1));
    let reader = Cache::builder(route.clone()).build();
    let versioned = || price(&reader).version(|row| *row);
    row.read(versioned()).await;
    route.delay(FOR_EVER);
    row.read(versioned()).await;
    for _ in 0..45 {
        writer.evict(rows(1000)).await;
    }
    row.set(2);
    writer.evict(Eviction::from(price_key()).version(2)).await;

    route.delay(Duration::from_millis(20));
    while !reader.stats().trusted {
        sleep(Duration::from_millis(1)).await;
    }
    assert_eq!(versioned().get().await, None);
    Row::new(1).read(versioned()).await;
    assert_eq!(row.read(versioned()).await, 2);
}

/// Commits `keys` other keys after the price, and is killed right after its COMMIT.
async fn a_large_commit_is_crash_safe(route: Route, keys: u32) {
    let (route, row) = (Arc::new(route), Row::new(1));
    let writer = Cache::builder(route.clone()).build();
    let reader = Cache::builder(route.backend.clone()).build();
    let versioned = || price(&reader).version(|row| *row);
    let work = UnitOfWork::new();
    work.evict(&writer, Eviction::from(price_key()).version(2));
    work.evict(&writer, rows(keys));
    let commit = work.commit(async {
        Row::new(1).read(price(&reader)).await;
        row.set(2);
        assert_eq!(row.read(price(&reader)).await, 2);
        Ok::<(), ()>(())
    });
    let (committed, millis) = timed(commit).await;
    committed.unwrap();
    assert!(millis < 20_000, "{millis} ms");
    assert!(route.steps.load(SeqCst) < u64::from(keys) * 3);
    Row::new(1).read(versioned()).await;
    assert_eq!(row.read(versioned()).await, 2, "the floor stands");
}

#[tokio::test(start_paused = true)]
async fn a_large_commit_is_fenced_until_it_commits() {
    let route = |turns: bool| Route {
        delay_ms: 150.into(),
        reason: Some(Delay::Busy).into(),
        turns: turns.then(Default::default),
        ..Route::default()
    };
    a_large_commit_is_crash_safe(route(false), 20_000).await;
    a_large_commit_is_crash_safe(route(true), 20_000).await;
    a_large_commit_is_crash_safe(route(false), 150_000).await;
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_makes_progress_is_not_down_and_has_ten_timeouts_for_each_call() {
    let ((route, cache, _), row) = (instances(), Row::new(1));
    row.read(price(&cache).near(false)).await;
    *route.reason.lock() = Some(Delay::Busy);
    route.delay(Duration::from_secs(2));
    assert_eq!(timed(row.read(price(&cache))).await, (1, 2000));
    assert_eq!((row.loads(), cache.stats().trusted), (1, true));

    route.delay(FOR_EVER);
    assert_eq!(timed(row.read(price(&cache))).await, (1, 5000));
    assert_eq!((row.loads(), cache.stats().trusted), (2, true));
}

#[tokio::test(start_paused = true)]
async fn a_writer_waits_for_a_connection_that_is_being_made_and_a_reader_does_not() {
    let ((route, cache, peer), row) = (instances(), Row::new(1));
    row.read(price(&peer)).await;
    *route.reason.lock() = Some(Delay::Connecting);
    route.delay(Duration::from_millis(700));
    assert_eq!(timed(row.read(price(&cache))).await, (1, 500));
    let write = cache.write::<()>(price_key());
    let fenced = write.run(async { assert_eq!(price(&peer).get().await, None) });
    fenced.await;
    let stats = cache.stats();
    assert_eq!((stats.trusted, stats.evictions_pending), (true, 0));
}

#[tokio::test(start_paused = true)]
async fn time_in_which_the_callers_runtime_stood_still_is_not_the_backends_fault() {
    let ((route, cache, _), row) = (instances(), Row::new(1));
    row.read(price(&cache)).await;
    // The answer comes just after the runtime is back.
    route.delay(Duration::from_millis(610));
    let mut read = Box::pin(row.read(price(&cache)));
    assert!(futures_util::poll!(&mut read).is_pending());
    tokio::time::advance(Duration::from_millis(600)).await;
    read.await;
    assert_eq!((row.loads(), cache.stats().trusted), (1, true));
}

#[tokio::test(start_paused = true)]
async fn retries_of_one_key_fence_it_once_and_leave_no_fence() {
    let (route, cache, peer) = instances();
    route.delay(FOR_EVER);
    for _ in 0..1000 {
        cache.evict(price_key()).await;
    }
    route.delay(Duration::ZERO);
    route.steps.store(0, SeqCst);
    cache.shutdown().await;
    assert!(route.steps.load(SeqCst) < 1100, "{:?}", route.steps);
    let state = peer.inspect(&price_key()).await.unwrap().state;
    assert_eq!(state, cachekit::EntryState::Absent);
}

#[tokio::test]
async fn a_redis_that_answers_only_heartbeats_is_not_busy() {
    let redis = cachekit_tests::Redis::start().await;
    let backend = cachekit_redis::RedisBackend::open(redis.url()).unwrap();
    Cache::builder(backend.clone())
        .timeout(FOR_EVER)
        .build()
        .ping()
        .await
        .unwrap();
    redis.run(&["CLIENT", "PAUSE", "60000", "WRITE"]).await;
    let (key, action) = (
        "cachekit:price".into(),
        cachekit::backend::Action::Floor(None),
    );
    let period = Duration::from_millis(600);
    let mut stuck = backend.apply(vec![Step { key, action }]);
    for _ in 0..3 {
        assert!(tokio::time::timeout(period, &mut stuck).await.is_err());
    }
    assert_eq!(backend.reason_for_delay(period), Delay::Silent);
}
