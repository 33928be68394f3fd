//! Writers that fail or are dropped, and statements that land after them. Time is paused.

use std::time::Duration;

use cachekit::{
    Cache, CommitError, DatabaseTransaction, EntryState, Eviction, NearCache, QueuedEvictions,
    UnitOfWork, key,
};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{Rig, Row, price, price_key, runtime};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Ending {
    Dropped,
    FailedAfter(Duration),
    PutDropped,
    CommitFailed,
}

async fn end_a_writer(cache: &Cache, ending: Ending) {
    let hang = std::future::pending::<u64>();
    let write = cache.write::<u64>(price_key());
    match ending {
        Ending::Dropped => assert!(timeout(SECOND, write.run(hang)).await.is_err()),
        Ending::FailedAfter(ran) => assert!(write.run(timeout(ran, hang)).await.is_err()),
        Ending::PutDropped => {
            let put = price(cache).write_through(Eviction::new(), hang);
            assert!(timeout(SECOND, put).await.is_err());
        }
        Ending::CommitFailed => {
            let work = UnitOfWork::new();
            work.evict(cache, price_key());
            assert!(work.commit(async { Err::<(), ()>(()) }).await.is_err());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_statement_that_lands_late_is_stale_for_no_longer_than_it_was_late() {
    use Ending::*;
    let failures = [Duration::ZERO, SECOND, 30 * SECOND].map(FailedAfter);
    for ending in [Dropped, PutDropped, CommitFailed]
        .into_iter()
        .chain(failures)
    {
        for millis in [100, 700, 5_100, 6_000, 45_000, 599_000] {
            let (cache, row, late) = (Cache::memory(), Row::new(1), Duration::from_millis(millis));
            let read = || row.read(price(&cache).ttl(3600 * SECOND));
            end_a_writer(&cache, ending).await;
            sleep(late).await;
            read().await;
            row.set(2);
            sleep(late + Duration::from_millis(5)).await;
            assert_eq!(read().await, 2, "{ending:?}, {late:?} late");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_repeats_end_after_ten_minutes_and_do_not_hold_up_a_shutdown() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    end_a_writer(&cache, Ending::FailedAfter(Duration::ZERO)).await;
    sleep(20 * SECOND).await;
    row.read(price(&cache)).await;
    let began = Instant::now();
    cache.shutdown().await;
    assert!(began.elapsed() < SECOND / 10);
    assert_eq!(price(&cache).get().await, None, "it evicts once more");

    sleep(1200 * SECOND).await;
    let recording = cache.record();
    sleep(3600 * SECOND).await;
    assert!(recording.evictions().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_failed_writer_keeps_its_fence_for_as_long_as_it_ran_and_a_dropped_one_for_the_term() {
    for (ending, kept) in [(Ending::FailedAfter(SECOND), 1), (Ending::Dropped, 4)] {
        let cache = Cache::memory();
        let state = async || cache.inspect(&price_key()).await.unwrap().state;
        end_a_writer(&cache, ending).await;
        sleep(kept * SECOND - SECOND / 10).await;
        assert_eq!(state().await, EntryState::Fence, "{ending:?}");
        sleep(SECOND / 5).await;
        assert_eq!(state().await, EntryState::Absent, "{ending:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn failed_validations_on_a_tag_keep_nine_hits_in_ten() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    let (reads, between_failures) = (20_000, 2_000);
    for n in 0..reads {
        if n % between_failures == 0 {
            let write = cache.write::<()>(Eviction::new().tag(key!("sale")));
            assert!(write.run(async { Err::<(), _>("invalid") }).await.is_err());
        }
        let entry = cache.entry(key!("page:{id}", id = n % 20));
        row.read(entry.tag(key!("sale"))).await;
        sleep(4 * SECOND / between_failures).await;
    }
    assert!(row.loads() <= u64::from(reads) / 10, "{}", row.loads());
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_due_jobs_does_not_starve_the_repeats() {
    let mut seen = Vec::new();
    for other_writers in [false, true] {
        let cache = Rig::memory()
            .builder()
            .near_cache(NearCache::strict())
            .build();
        let row = Row::new(1);
        let read = || row.read(price(&cache).ttl(3_600_000 * MS));
        let others = cache.clone();
        let others = tokio::spawn(async move {
            for id in 0..if other_writers { 6_000 } else { 0 } {
                let cache = others.clone();
                tokio::spawn(async move {
                    let write = cache.write::<()>(key!("other:{id}"));
                    _ = write.run(async { Err::<(), _>("invalid") }).await;
                });
                sleep(5 * MS).await;
            }
        });
        sleep(100 * MS).await;
        let hang = std::future::pending::<u64>();
        let write = cache.write::<u64>(price_key()).run(hang);
        assert!(timeout(1000 * MS, write).await.is_err());
        sleep(6_000 * MS).await;
        read().await;
        row.set(2);
        sleep(20_000 * MS).await;
        seen.push(read().await);
        others.abort();
    }
    assert_eq!(seen, [2, 2]);
}

#[test]
fn a_statement_that_lands_just_after_a_clean_exit_leaves_nothing_stale() {
    let (rig, row) = (Rig::memory(), Row::new(1));
    runtime().block_on(async {
        let cache = rig.instance();
        let statement = timeout(100 * MS, std::future::pending::<u64>());
        assert!(
            cache
                .write::<u64>(price_key())
                .run(statement)
                .await
                .is_err()
        );
        cache.shutdown().await;
    });
    runtime().block_on(async {
        let peer = rig.instance();
        row.read(price(&peer)).await;
        row.set(2);
        assert_eq!(row.read(price(&peer)).await, 2);
    });
}

struct EndedEarly;

impl DatabaseTransaction for EndedEarly {
    type Output = ();
    type Error = ();
    async fn commit(self) -> Result<(), CommitError<()>> {
        Ok(())
    }
    async fn may_have_committed(&mut self) -> bool {
        true
    }
    async fn roll_back(self, _: QueuedEvictions<'_>) -> Result<(), ()> {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_rollback_still_evicts_what_it_owes() {
    let (cache, row, work) = (Cache::memory(), Row::new(1), UnitOfWork::new());
    row.read(price(&cache)).await;
    work.evict(&cache, price_key());
    row.set(2);
    assert!(
        timeout(100 * MS, work.rollback_with(EndedEarly))
            .await
            .is_err()
    );
    sleep(10_000 * MS).await;
    assert_eq!(row.read(price(&cache)).await, 2);
}
