//! Many callers of one cold key.

use std::time::Duration;

use cachekit::{Cache, Eviction, key};
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use crate::support::{Gate, Rig, Row, Stopped, price, price_key, stats, until_waiting};

const SLOW: Duration = Duration::from_secs(10);

on_both_backends! {
    async fn a_thousand_callers_on_four_instances_make_one_load(rig) {
        let instances = [(); 4].map(|()| rig.instance());
        let (row, gate) = (Row::new(7), Gate::default());
        let call = |n: usize| tokio::spawn(price(&instances[n % 4]).or_load(row.select_slowly(&gate)));
        let callers: Vec<_> = (0..1000).map(call).collect();
        let waiting = || instances.iter().map(|cache| stats(cache).lease_waits).sum::<u64>();
        cachekit_tests::eventually("all but one wait", || async { waiting() == 999 }).await;

        gate.open();
        assert_eq!(try_join_all(callers).await.unwrap(), [7; 1000]);
        assert_eq!(row.loads(), 1);
    }

    async fn a_failed_load_hands_over_at_once(rig) {
        let (a, b, row) = (rig.instance(), rig.instance(), Row::new(7));
        let failing = Stopped::start(|gate| {
            let stop = gate.stop();
            price(&a).or_load(async { stop.await; Err::<u64, _>("down") })
        })
        .await;
        let waiters = [&a, &b].map(|cache| tokio::spawn(price(cache).or_load(row.select())));
        until_waiting(&a, 1).await;
        until_waiting(&b, 1).await;

        assert_eq!(failing.finish().await, Err("down"));
        assert_eq!(try_join_all(waiters).await.unwrap(), [7, 7]);
        assert_eq!(row.loads(), 1);
    }

    async fn a_hung_load_is_overtaken_at_its_deadline(rig) {
        let (a, b, row) = (rig.instance(), rig.instance(), Row::new(7));
        let hung = row.slow_reader(price(&a).lease(Duration::from_millis(50))).await;
        assert_eq!(row.read(price(&b)).await, 7);
        assert_eq!(price(&a).get().await, Some(7));
        hung.cancel().await;
    }

    async fn a_slow_load_is_cached_although_a_second_one_has_started(rig) {
        let (cache, row) = (rig.instance(), Row::new(7));
        let slow = row.slow_reader(price(&cache).lease(Duration::from_millis(20))).await;
        let second = row.slow_reader(price(&cache)).await;
        let waiter = tokio::spawn(price(&cache).or_load(row.select()));
        until_waiting(&cache, 1).await;

        slow.finish().await;
        assert_eq!(waiter.await.unwrap(), 7);
        assert_eq!(price(&cache).get().await, Some(7));
        assert_eq!(row.loads(), 2);
        second.cancel().await;
    }

    async fn a_load_that_reads_its_own_key_does_not_wait_for_itself(rig) {
        let cache = rig.instance();
        // The first load only marks the other key, on which it depends.
        for _ in 0..2 {
            let through_another = cache.entry::<u64>(key!("other")).or_load(price(&cache).or_load(async { 1 }));
            assert_eq!(price(&cache).or_load(async { through_another.await + 1 }).await, 2);
        }
        assert_eq!(price(&cache).get().await, Some(2));
    }

    async fn callers_of_different_types_do_not_share_a_load(rig) {
        let (cache, row) = (rig.instance(), Row::new(7));
        let number = row.slow_reader(price(&cache)).await;
        let text = cache.entry::<String>(key!("price")).or_load(async { "seven".to_owned() });
        let text = tokio::spawn(text);
        until_waiting(&cache, 1).await;
        number.finish().await;
        assert_eq!(text.await.unwrap(), "seven");
    }

    async fn a_missing_row_is_not_given_to_a_caller_that_needs_one(rig) {
        let cache = rig.instance();
        let absent = Stopped::start(|gate| {
            let stop = gate.stop();
            price(&cache).or_load(async { stop.await; None::<u64> })
        })
        .await;
        let needs_one = tokio::spawn(price(&cache).or_load(async { 7 }));
        until_waiting(&cache, 1).await;
        assert_eq!(absent.finish().await, None);
        assert_eq!(needs_one.await.unwrap(), 7);
    }
}

/// 1,000 callers of a load that takes 10 s, spread over `instances`. Returns how many loaded.
async fn slow_herd(instances: &[Cache]) -> u64 {
    let (row, began) = (Row::new(7), Instant::now());
    let call = |n: usize| {
        let entry = price(&instances[n % instances.len()]).lease(Duration::from_secs(3));
        let select = row.select();
        tokio::spawn(entry.or_load(async { tokio::join!(select, sleep(SLOW)).0 }))
    };
    assert_eq!(try_join_all((0..1000).map(call)).await.unwrap(), [7; 1000]);
    assert!(began.elapsed() <= 3 * SLOW, "{:?}", began.elapsed());
    row.loads()
}

#[tokio::test(start_paused = true)]
async fn a_slow_load_is_repeated_once_a_lease_however_many_callers_wait() {
    let rig = Rig::memory();
    let loads = slow_herd(&[rig.instance(), rig.instance()]).await;
    assert!((4..=6).contains(&loads), "{loads} loads");
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_longer_than_three_of_its_own_leases_for_another_instance() {
    let (rig, row, began) = (Rig::memory(), Row::new(7), Instant::now());
    let hung = row.slow_reader(price(&rig.instance())).await;
    row.read(price(&rig.instance()).lease(Duration::from_secs(3)))
        .await;
    assert_eq!(began.elapsed().as_secs(), 9);
    hung.cancel().await;
}

#[tokio::test(start_paused = true)]
async fn so_is_a_slow_load_under_a_fence() {
    let cache = Cache::memory();
    let writer = Row::new(1).slow_writer(&cache, price_key(), 1).await;
    let loads = slow_herd(&[cache]).await;
    assert!(loads <= 8, "{loads} loads");
    writer.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_load_that_writes_keep_overtaking_is_still_shared() {
    let rig = Rig::memory();
    let (instances, writer) = ([rig.instance(), rig.instance()], rig.instance());
    let writes = tokio::spawn(async move {
        for _ in 0..20 {
            sleep(Duration::from_secs(2)).await;
            writer.evict(price_key()).await;
        }
    });
    let loads = slow_herd(&instances).await;
    assert!(loads <= 20, "{loads} loads");
    writes.abort();
}

#[tokio::test(start_paused = true)]
async fn loads_that_are_cancelled_hand_over_to_no_herd() {
    let (cache, row) = (Cache::memory(), Row::new(7));
    let leader = row.slow_reader(price(&cache)).await;
    let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
    let call = |n: usize| {
        let started = started.clone();
        tokio::spawn(price(&cache).or_load(async move {
            started.send(n).unwrap();
            std::future::pending::<u64>().await
        }))
    };
    let callers: Vec<_> = (0..100).map(call).collect();
    until_waiting(&cache, 100).await;
    leader.cancel().await;
    for _ in 0..10 {
        sleep(Duration::from_millis(100)).await;
        // One with the lease, and one for the callers that have stopped counting on leases.
        assert!((1..=2).contains(&starts.len()), "{}", starts.len());
        while let Ok(leader) = starts.try_recv() {
            callers[leader].abort();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn callers_of_a_deleted_row_share_their_loads() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    cache.evict(Eviction::from(price_key()).version(2)).await;
    let call = |_| {
        let select = row.select();
        tokio::spawn(price(&cache).version(|row| *row).or_load(async {
            tokio::join!(select, sleep(Duration::from_millis(10)));
            None::<u64>
        }))
    };
    assert_eq!(
        try_join_all((0..1000).map(call)).await.unwrap(),
        [None; 1000]
    );
    assert!(row.loads() <= 2, "{} loads", row.loads());
}

#[tokio::test(start_paused = true)]
async fn batches_with_one_fenced_id_and_one_leased_share_their_loads() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    let writer = row.slow_writer(&cache, key!("row:1"), 1).await;
    let batch = || {
        let entries = cache.entries::<u32, u64>([1, 2], |id| key!("row:{id}"));
        entries.or_load(async |ids: Vec<u32>| {
            let value = tokio::join!(row.select(), sleep(Duration::from_millis(10))).0;
            let rows = ids.into_iter().map(|id| (id, value));
            rows.collect::<std::collections::HashMap<_, _>>()
        })
    };
    futures_util::future::join_all((0..100).map(|_| batch())).await;
    assert!(row.loads() <= 3, "{} loads", row.loads());
    writer.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_herd_does_not_take_turns_at_a_failing_database() {
    let (cache, began) = (Cache::memory(), Instant::now());
    let failing = || async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        Err::<u64, _>("down")
    };
    let callers = (0..100).map(|_| tokio::spawn(price(&cache).or_load(failing())));
    assert_eq!(try_join_all(callers).await.unwrap(), [Err("down"); 100]);
    assert!(
        began.elapsed() < Duration::from_secs(1),
        "{:?}",
        began.elapsed()
    );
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
