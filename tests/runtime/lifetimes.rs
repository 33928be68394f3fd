//! TTLs, refresh ahead, fail-safe and the double delete.

use std::time::Duration;

use cachekit::{Cache, Entry, EntryState, Eviction, key};
use cachekit_tests::eventually;
use tokio::time::{advance, sleep};

use crate::support::{FOR_EVER, Rig, Row, Stopped, price, price_key, stats};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// An entry that is always due for a refresh.
fn due(cache: &Cache) -> Entry<u64> {
    price(cache).refresh_after(Duration::ZERO)
}

async fn expired(cache: &Cache, value: u64) {
    let entry = price(cache).ttl(Duration::from_millis(1)).tag(key!("sale"));
    entry.or_load_fail_safe(FOR_EVER, async { value }).await;
    let state = || async { cache.inspect(&price_key()).await.unwrap().state };
    eventually("it expires", || async {
        state().await == EntryState::Expired
    })
    .await;
}

async fn failing(cache: &Cache) -> Stopped<Result<u64, &'static str>> {
    Stopped::start(|gate| {
        let stop = gate.stop();
        price(cache)
            .tag(key!("sale"))
            .or_load_fail_safe(FOR_EVER, async {
                stop.await;
                Err("down")
            })
    })
    .await
}

on_both_backends! {
    async fn one_caller_refreshes_while_the_others_keep_their_hits(rig) {
        let (a, b, row) = (rig.instance(), rig.instance(), Row::new(1));
        row.read(due(&a)).await;
        row.set(2);
        let refresher = row.slow_reader(due(&a)).await;
        for cache in [&a, &b, &b] {
            assert_eq!(row.read(due(cache)).await, 1);
        }
        assert_eq!(refresher.finish().await, 2);
        assert_eq!(price(&b).get().await, Some(2));
        assert_eq!((row.loads(), stats(&a).refreshes), (2, 1));
    }

    async fn a_refresh_that_a_write_overtakes_stores_nothing(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        row.read(due(&cache)).await;
        let refresher = row.slow_reader(due(&cache)).await;
        row.update(&rig.instance(), 2).await;
        assert_eq!(price(&cache).get().await, None);
        refresher.finish().await;
        assert_eq!(price(&cache).get().await, None);
    }

    async fn a_failed_refresh_gives_its_caller_the_hit(rig) {
        let cache = rig.instance();
        Row::new(1).read(due(&cache)).await;
        assert_eq!(due(&cache).or_load(async { Err("down") }).await, Ok::<u64, _>(1));
        assert_eq!(price(&cache).get().await, Some(1));
    }

    async fn an_expired_entry_stands_in_for_a_failed_load_only(rig) {
        let cache = rig.instance();
        expired(&cache, 1).await;
        for _ in 0..2 {
            assert_eq!(failing(&cache).await.finish().await, Ok(1));
        }
        let working = price(&cache).tag(key!("sale")).or_load_fail_safe(FOR_EVER, async { 2 });
        assert_eq!(working.await, 2);
    }

    async fn an_entry_evicted_before_or_during_a_failed_load_never_stands_in(rig) {
        let cache = rig.instance();
        for eviction in [price_key().into(), Eviction::new().tag(key!("sale")), Eviction::new().all()] {
            expired(&cache, 1).await;
            let during = failing(&cache).await;
            rig.instance().evict(eviction).await;
            assert_eq!(during.finish().await, Err("down"));
            assert_eq!(failing(&cache).await.finish().await, Err("down"));
        }
    }
}

/// How many of the calls, made `waits` apart, ran the load.
async fn loads<R: cachekit::Returned<u64> + Copy>(
    entry: impl Fn() -> Entry<u64>,
    value: R,
    waits: &[u64],
) -> Vec<bool> {
    let mut loaded = Vec::new();
    for &wait in waits {
        advance(seconds(wait)).await;
        let mut ran = false;
        entry()
            .or_load(async {
                ran = true;
                value
            })
            .await;
        loaded.push(ran);
    }
    loaded
}

#[tokio::test(start_paused = true)]
async fn by_default_a_value_lasts_nine_to_ten_minutes_and_a_missing_row_thirty_seconds() {
    let (a, b) = (Cache::memory(), Cache::memory());
    assert_eq!(
        loads(|| price(&a), 1, &[0, 0, 539, 62]).await,
        [true, false, false, true]
    );
    assert_eq!(
        loads(|| price(&b), None, &[0, 0, 29, 2]).await,
        [true, false, false, true]
    );
}

#[tokio::test(start_paused = true)]
async fn ttls_may_be_given_or_taken_from_the_value() {
    let caches = [(); 4].map(|()| Cache::memory());
    let expected = [true, false, false, true];
    let fixed = || price(&caches[0]).ttl(seconds(5));
    assert_eq!(loads(fixed, None, &[0, 0, 4, 2]).await, expected);
    let by_value = || price(&caches[1]).ttl_by(|row| seconds(*row));
    assert_eq!(loads(by_value, 100, &[0, 0, 99, 2]).await, expected);
    assert_eq!(loads(by_value, 0, &[200, 0]).await, [true, true]);
    let none = || price(&caches[2]).none_ttl(seconds(900));
    assert_eq!(loads(none, None, &[0, 0, 899, 2]).await, expected);
    let endless = || price(&caches[3]).ttl(Duration::MAX).lease(Duration::MAX);
    assert_eq!(
        loads(endless, 1, &[0, 0, 300_000_000, 20_000_000]).await,
        expected
    );
}

#[tokio::test(start_paused = true)]
async fn a_refresh_is_due_at_its_age_even_for_a_value_in_process_memory() {
    let cache = Cache::memory();
    let entry = || price(&cache).refresh_after(seconds(480));
    assert_eq!(
        loads(entry, 1, &[0, 0, 479, 2, 0]).await,
        [true, false, false, true, false]
    );
}

#[tokio::test(start_paused = true)]
async fn an_expired_entry_stands_in_for_no_longer_than_asked() {
    let cache = Cache::memory();
    let call = |result| {
        price(&cache)
            .ttl(seconds(10))
            .or_load_fail_safe(seconds(60), async move { result })
    };
    assert_eq!(call(Ok(1)).await, Ok::<u64, _>(1));
    for (wait, result) in [(69, Ok(1)), (2, Err("down"))] {
        advance(seconds(wait)).await;
        assert_eq!(call(Err("down")).await, result);
    }
}

#[tokio::test(start_paused = true)]
async fn the_double_delete_removes_what_a_lagging_replica_put_back() {
    let cache = Cache::memory();
    cache
        .evict(Eviction::from(price_key()).double_delete(Duration::from_millis(500)))
        .await;
    Row::new(1).read(price(&cache)).await;
    for (wait, cached, pending) in [(490, Some(1), 1), (20, None, 0)] {
        sleep(Duration::from_millis(wait)).await;
        assert_eq!(
            (price(&cache).get().await, cache.stats().evictions_pending),
            (cached, pending)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_writers_and_brings_distant_double_deletes_forward() {
    let (cache, began) = (Cache::memory(), tokio::time::Instant::now());
    let write = cache.write::<()>(Eviction::from(price_key()).double_delete(FOR_EVER));
    let recording = cache.record();
    tokio::spawn(write.run(sleep(seconds(1))));
    tokio::task::yield_now().await;

    cache.shutdown().await;
    assert_eq!(recording.evictions(), ["price", "price"]);
    assert_eq!(began.elapsed().as_secs(), 2);
}
