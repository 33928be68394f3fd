//! Many ids, one load.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use cachekit::{Cache, Entries, Entry, key};
use parking_lot::Mutex;

use crate::support::{FOR_EVER, Rig, Row, Stopped};

type Rows = BTreeMap<u64, u64>;

fn many(cache: &Cache, ids: impl IntoIterator<Item = u64>) -> Entries<u64, u64> {
    cache.entries(ids, |id| key!("row:{id}")).lease(FOR_EVER)
}

fn one(cache: &Cache, id: u64) -> Entry<u64> {
    cache.entry(key!("row:{id}")).lease(FOR_EVER)
}

/// Returns the rows, and the ids that the load was asked for. Rows with even ids exist.
async fn read(entries: Entries<u64, u64>) -> (Rows, Option<Vec<u64>>) {
    let asked = Mutex::new(None);
    let load = async |ids: Vec<u64>| {
        *asked.lock() = Some(ids.clone());
        ids.into_iter()
            .filter(|id| id % 2 == 0)
            .map(|id| (id, id * 10))
            .collect()
    };
    (entries.or_load(load).await, asked.into_inner())
}

async fn slow_batch(cache: &Cache, ids: [u64; 2], value: u64) -> Stopped<Rows> {
    Stopped::start(|gate| {
        let stop = gate.stop();
        many(cache, ids).or_load(move |ids| async move {
            stop.await;
            ids.into_iter().map(|id| (id, value)).collect()
        })
    })
    .await
}

on_both_backends! {
    async fn the_load_gets_only_the_distinct_missing_ids_or_does_not_run(rig) {
        let cache = rig.instance();
        Row::new(21).read(one(&cache, 2)).await;
        let rows = Rows::from([(2, 21), (4, 40)]);
        assert_eq!(read(many(&cache, [4, 2, 3, 4, 3])).await, (rows.clone(), Some(vec![4, 3])));
        for _ in 0..2 {
            assert_eq!(read(many(&cache, [2, 3, 4])).await, (rows.clone(), None));
        }
        assert_eq!(read(many(&cache, [])).await, (Rows::new(), None));
    }

    async fn entries_are_shared_with_the_single_reader_absent_rows_included(rig) {
        let cache = rig.instance();
        read(many(&cache, [1, 2])).await;
        assert_eq!(one(&cache, 1).or_load(async { Some(99) }).await, None);
        assert_eq!(one(&cache, 2).or_load(async { Some(99) }).await, Some(20));
    }

    async fn an_eviction_during_the_load_spoils_only_its_own_id(rig) {
        let cache = rig.instance();
        let batch = slow_batch(&cache, [2, 4], 1).await;
        rig.instance().evict(key!("row:2")).await;
        batch.finish().await;
        assert_eq!(read(many(&cache, [2, 4])).await, (Rows::from([(2, 20), (4, 1)]), Some(vec![2])));
    }

    async fn a_batch_that_holds_leases_waits_for_nobody(rig) {
        let cache = rig.instance();
        let first = slow_batch(&cache, [2, 4], 1).await;
        assert_eq!(read(many(&cache, [4, 6])).await.1, Some(vec![4, 6]));
        first.finish().await;
        assert_eq!(read(many(&cache, [2, 4, 6])).await, (Rows::from([(2, 1), (4, 1), (6, 60)]), None));
    }

    async fn a_batch_with_nothing_of_its_own_to_load_waits(rig) {
        let (a, b) = (rig.instance(), rig.instance());
        let first = slow_batch(&a, [2, 4], 1).await;
        let waiters = [&a, &b].map(|cache| tokio::spawn(read(many(cache, [4, 2]))));
        for cache in [&a, &b] {
            let waits = || cache.stats().templates.get("row:{id}").map(|stats| stats.lease_waits);
            cachekit_tests::eventually("it waits", || async { waits() == Some(1) }).await;
        }
        first.finish().await;
        for waiter in waiters {
            assert_eq!(waiter.await.unwrap(), (Rows::from([(2, 1), (4, 1)]), None));
        }
    }

    async fn a_batch_may_call_the_single_reader_for_its_own_ids(rig) {
        let cache = rig.instance();
        let each = async |ids: Vec<u64>| {
            let mut rows = Rows::new();
            for id in ids {
                rows.insert(id, one(&cache, id).or_load(async { id }).await);
            }
            rows
        };
        assert_eq!(many(&cache, [1, 2]).or_load(each).await, Rows::from([(1, 1), (2, 2)]));
    }

    async fn a_failed_batch_stores_nothing_and_frees_its_leases(rig) {
        let cache = rig.instance();
        let failed: Result<HashMap<u64, u64>, _> = many(&cache, [2, 4]).or_load(async |_| Err("down")).await;
        assert_eq!(failed, Err("down"));
        assert_eq!(read(many(&cache, [2, 4])).await.1, Some(vec![2, 4]));
    }

    async fn each_id_may_carry_a_tag_of_its_own(rig) {
        let cache = rig.instance();
        let shelved = || many(&cache, [2, 4, 12]).tag_each(|id| { let shelf = id / 10; key!("shelf:{shelf}") });
        read(shelved()).await;
        assert_eq!(one(&cache, 12).tag(key!("shelf:1")).get().await, Some(120));
        cache.evict_tag(key!("shelf:0")).await;
        assert_eq!(read(shelved()).await.1, Some(vec![2, 4]));
    }

    async fn a_batch_of_many_chunks_is_loaded_once_and_evicted_whole(rig) {
        let (cache, count) = (rig.instance(), 5_000);
        let (rows, asked) = read(many(&cache, 0..count)).await;
        assert_eq!((rows.len(), asked.unwrap().len()), (2_500, 5_000));
        assert_eq!(read(many(&cache, 0..count)).await, (rows, None));

        let all = cachekit::Eviction::new().keys((0..count).map(|id| key!("row:{id}")));
        cache.write::<()>(all).run(async {}).await;
        assert_eq!(read(many(&cache, 0..count)).await.1.unwrap().len(), 5_000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_falls_back_only_if_every_id_can() {
    let cache = Cache::memory();
    let entries = |ids: &[u64]| many(&cache, ids.to_vec()).ttl(Duration::from_secs(1));
    let loaded = entries(&[2]).or_load_fail_safe(FOR_EVER, async |_| Rows::from([(2, 20)]));
    loaded.await;
    tokio::time::advance(Duration::from_secs(2)).await;

    let failing = |ids| entries(ids).or_load_fail_safe(FOR_EVER, async |_| Err::<Rows, _>("down"));
    assert_eq!(failing(&[2]).await, Ok(Rows::from([(2, 20)])));
    assert_eq!(failing(&[2, 4]).await, Err("down"));
}
