//! Entries that are built from other entries and rows.

mod edges;

use std::collections::HashMap;
use std::time::Duration;

use cachekit::{
    Cache, Entry, EntryState, Eviction, depends_on, depends_on_tag, in_this_load, key, untracked,
};
use tokio::time::{advance, sleep};

use crate::staged::staged;
use crate::support::{
    FOR_EVER, Rig, Row, Stopped, evictions_of_every_kind, price, price_key, tagged,
};

fn page(cache: &Cache) -> Entry<u64> {
    cache.entry(key!("page")).lease(FOR_EVER)
}

/// Reads the page until it is a hit, and returns how many loads that took.
async fn warm<F: Future<Output = u64>>(cache: &Cache, body: impl Fn() -> F) -> u64 {
    for loads in 1..=3 {
        let loaded = page(cache).or_load(body()).await;
        if let Some(hit) = page(cache).get().await {
            assert_eq!(hit, loaded);
            // Once more, from the near cache if there is one.
            assert_eq!(page(cache).get().await, Some(hit));
            return loads;
        }
    }
    panic!("the page is never stored");
}

async fn naming(row: &Row) -> u64 {
    let value = row.select().await;
    depends_on(price_key());
    depends_on_tag(key!("sale"));
    value
}

on_both_backends! {
    async fn an_entry_ends_with_an_inner_miss_hit_or_near_hit_and_with_its_tags(rig) {
        let (cache, writer, row) = (rig.instance(), rig.instance(), Row::new(0));
        let mut value = 0;
        for reads_before in 0..3 {
            for eviction in evictions_of_every_kind() {
                cache.clear().await;
                for _ in 0..reads_before {
                    row.read(tagged(&cache)).await;
                }
                assert_eq!(warm(&cache, || row.read(tagged(&cache))).await, 1);
                value += 1;
                writer.write::<()>(eviction).run(async { row.set(value) }).await;
                for cache in [&cache, &rig.instance()] {
                    assert_eq!(page(cache).or_load(row.read(tagged(cache))).await, value);
                }
            }
        }
    }

    async fn so_it_does_at_any_depth_through_batches_absent_rows_and_get(rig) {
        let cache = rig.instance();
        cache.put_if_newer(key!("seen"), &1_u64, 1).await;
        let rows = || {
            let entries = cache.entries::<u8, u64>([1, 2], |id| key!("row:{id}"));
            entries.or_load(async |_| HashMap::from([(1, 1)]))
        };
        let middle = || cache.entry::<u64>(key!("middle")).or_load(async {
            let (seen, unseen) = (cache.get::<u64>(key!("seen")), cache.get::<u64>(key!("unseen")));
            let (rows, seen, unseen) = tokio::join!(rows(), seen, unseen);
            rows[&1] + seen.unwrap_or(0) + unseen.unwrap_or(0)
        });
        for evicted in ["middle", "row:1", "row:2", "seen", "unseen"] {
            warm(&cache, middle).await;
            rig.instance().evict(key!("other")).await;
            assert!(page(&cache).get().await.is_some());
            rig.instance().evict(evicted.parse::<cachekit::Key>().unwrap()).await;
            assert_eq!(page(&cache).get().await, None, "{evicted}");
        }
    }

    async fn a_load_that_joined_an_inner_one_depends_on_it(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        let inner = row.slow_reader(price(&cache)).await;
        let outer = tokio::spawn(page(&cache).or_load(price(&cache).or_load(row.select())));
        crate::support::until_waiting(&cache, 1).await;
        inner.finish().await;
        assert_eq!((outer.await.unwrap(), page(&cache).get().await), (1, Some(1)));
        row.update(&cache, 2).await;
        assert_eq!(page(&cache).get().await, None);
    }

    async fn a_load_whose_dependency_was_written_is_neither_a_hit_nor_shared_with_later_callers(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        let older = Stopped::start(|gate| {
            let (inner, stop) = (price(&cache).or_load(row.select()), gate.stop());
            page(&cache).or_load(async { (inner.await, stop.await).0 })
        })
        .await;
        row.update(&rig.instance(), 2).await;
        let later = tokio::spawn(page(&cache).or_load(price(&cache).or_load(row.select())));
        let waits = || async { cache.stats().templates["page"].lease_waits == 1 };
        cachekit_tests::eventually("the later caller waits", waits).await;
        assert_eq!(older.finish().await, 1);
        assert_eq!(later.await.unwrap(), 2);
    }

    async fn a_named_key_or_tag_costs_one_more_load_once(rig) {
        let (cache, row) = (rig.instance(), Row::new(0));
        assert_eq!(warm(&cache, || naming(&row)).await, 2);
        for eviction in evictions_of_every_kind() {
            rig.instance().evict(eviction).await;
            assert_eq!(page(&cache).get().await, None);
            assert_eq!(warm(&cache, || naming(&row)).await, 1);
        }
    }

    async fn a_write_between_the_query_and_the_naming_is_never_lost(rig) {
        let row = Row::new(0);
        // Whether the instance has met the entry before, and whether the key is read again at once.
        for (is_known, is_refilled) in [(false, false), (false, true), (true, false), (true, true)] {
            let (cache, writer) = (rig.instance(), rig.instance());
            if is_known {
                warm(&cache, || naming(&row)).await;
            }
            writer.evict(key!("page")).await;
            let next = row.select().await + 1;
            let load = async {
                let value = row.select().await;
                row.update(&writer, next).await;
                if is_refilled {
                    untracked(row.read(price(&writer))).await;
                }
                depends_on(price_key());
                value
            };
            assert_eq!(page(&cache).or_load(load).await, next - 1);
            assert_eq!(page(&cache).get().await, None);
        }
    }

    async fn a_named_keys_own_reader_keeps_its_hits_and_does_not_end_the_dependents(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        warm(&cache, || naming(&row)).await;
        assert_eq!(cache.inspect(&price_key()).await.unwrap().state, EntryState::Mark);
        let own = Row::new(5);
        for cache in [&cache, &cache, &cache, &rig.instance()] {
            assert_eq!(own.read(price(cache)).await, 5);
        }
        assert_eq!((own.loads(), page(&cache).get().await), (1, Some(1)));
        own.update(&rig.instance(), 6).await;
        assert_eq!((own.read(price(&cache)).await, page(&cache).get().await), (6, None));
    }

    async fn tags_from_a_result_belong_to_each_row(rig) {
        let cache = rig.instance();
        let load = async |missing: Vec<u64>| HashMap::<_, _>::from_iter(missing.into_iter().map(|id| (id, id)));
        let rows = || {
            let entries = cache.entries::<u64, u64>([1, 2], |id| key!("row:{id}"));
            entries.tag_from(|author| key!("author:{author}")).or_load(load)
        };
        rows().await;
        rows().await;
        let recording = cache.record();
        rig.instance().evict_tag(key!("author:2")).await;
        rows().await;
        assert_eq!((recording.hits(), recording.loads()), (vec!["row:1".into()], vec!["row:2".into()]));
    }

    async fn an_inner_call_that_stores_nothing_is_a_dependency_all_the_same(rig) {
        let cache = rig.instance();
        for kind in 0..4 {
            let inner = || async {
                match kind {
                    0 => price(&cache).unless(|_| true).or_load(async { 1 }).await,
                    1 => price(&cache).bypass(true).or_load(async { 1 }).await,
                    2 => cachekit::bypass(price(&cache).or_load(async { 1 })).await,
                    _ => price(&cache).or_load(async { Err::<u64, _>("no such row") }).await.unwrap_or(1),
                }
            };
            warm(&cache, inner).await;
            rig.instance().evict(price_key()).await;
            assert_eq!(page(&cache).get().await, None, "{kind}");
        }
    }

    async fn a_fenced_row_or_an_old_replica_row_is_not_stored_by_the_outer_call(rig) {
        let (cache, replica) = (rig.instance(), Row::new(1));
        let inner = || replica.read(price(&cache).version(|row| *row));
        let writer = Row::new(0).slow_writer(&cache, Eviction::from(price_key()).version(2), 0).await;
        page(&cache).or_load(inner()).await;
        assert_eq!(page(&cache).get().await, None);
        writer.finish().await;
        for _ in 0..3 {
            assert_eq!(page(&cache).or_load(inner()).await, 1);
            assert_eq!((page(&cache).get().await, price(&cache).get().await), (None, None));
        }
        replica.set(2);
        warm(&cache, inner).await;
    }

    async fn a_spawned_task_adds_dependencies_only_in_this_load_and_untracked_adds_none(rig) {
        let cache = rig.instance();
        let number = |id: u8| cache.entry::<u64>(key!("row:{id}")).or_load(async { 1 });
        let body = || async {
            let carried = tokio::spawn(in_this_load(number(1))).await.unwrap();
            untracked(async { depends_on(key!("row:3")) }).await;
            carried + untracked(number(2)).await
        };
        warm(&cache, body).await;
        cache.evict(Eviction::from(key!("row:2")).key(key!("row:3"))).await;
        assert_eq!(page(&cache).get().await, Some(2));
        cache.evict(key!("row:1")).await;
        assert_eq!(page(&cache).get().await, None);
    }

    async fn a_written_through_value_ends_with_what_it_was_built_from(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        page(&cache).write_through(Eviction::new(), row.read(price(&cache))).await;
        assert_eq!(page(&cache).get().await, Some(1));
        row.update(&cache, 2).await;
        assert_eq!(page(&cache).get().await, None);
    }

    async fn a_batch_that_calls_the_reader_of_its_own_keys_is_stored(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        let one = async |id: u8| (id, row.read(cache.entry(key!("row:{id}"))).await);
        let batch = || {
            let entries = cache.entries::<u8, u64>([1, 2], |id| key!("row:{id}"));
            entries.or_load(async |_| HashMap::from([one(1).await, one(2).await]))
        };
        for _ in 0..4 {
            batch().await;
        }
        assert_eq!(row.loads(), 4);
        row.set(2);
        cache.evict(key!("row:2")).await;
        assert_eq!(batch().await[&2], 2);
    }

    async fn inspect_shows_which_dependency_ended_an_entry(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        warm(&cache, || naming(&row)).await;
        cache.evict_tag(key!("sale")).await;
        let found = cache.inspect(&key!("page")).await.unwrap();
        let used = found.value.unwrap().dependencies;
        let used = Vec::from_iter(used.iter().map(|used| (&used.name[..], used.is_current)));
        assert_eq!((found.state, used), (EntryState::Invalidated, vec![("#sale", false), ("price", true)]));
    }

    async fn two_shapes_of_one_key_keep_their_hits_and_end_together(rig) {
        let (old, new, row) = (rig.instance(), rig.instance(), Row::new(1));
        let read_both = async || (row.read(price(&old)).await, row.read(price(&new).schema(1)).await);
        for _ in 0..50 {
            assert_eq!(read_both().await, (1, 1));
        }
        assert_eq!(row.loads(), 2);
        let overtaken = row.slow_reader(price(&new).schema(2)).await;
        row.update(&old, 2).await;
        assert_eq!(read_both().await, (2, 2));
        overtaken.finish().await;
        assert_eq!(price(&new).schema(2).get().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_refilled_within_a_millisecond_has_a_new_generation() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    let inner = || row.read(price(&cache).ttl(FOR_EVER));
    warm(&cache, inner).await;
    row.update(&cache, 2).await;
    inner().await;
    assert_eq!(page(&cache).get().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_named_key_that_is_older_than_the_load_costs_no_load() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    row.read(tagged(&cache)).await;
    advance(Duration::from_millis(2)).await;
    assert_eq!(warm(&cache, || naming(&row)).await, 1);
}

#[tokio::test(start_paused = true)]
async fn an_entry_outlives_no_inner_entry_and_is_not_built_from_a_fallback() {
    let (cache, second) = (Cache::memory(), Duration::from_secs(1));
    let inner = |result: Result<u64, ()>| {
        let entry = price(&cache).ttl(10 * second);
        async move {
            entry
                .or_load_fail_safe(FOR_EVER, async move { result })
                .await
                .unwrap()
        }
    };
    inner(Ok(1)).await;
    sleep(4 * second).await;
    warm(&cache, || inner(Ok(2))).await;
    sleep(5 * second).await;
    assert_eq!(page(&cache).get().await, Some(1));
    sleep(2 * second).await;
    for _ in 0..3 {
        assert_eq!(page(&cache).get().await, None);
        assert_eq!(page(&cache).or_load(inner(Err(()))).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_entry_whose_dependency_was_evicted_is_no_fallback() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    let entry = || page(&cache).ttl(Duration::from_secs(1));
    let loaded = async { Ok::<_, ()>(row.read(price(&cache)).await) };
    entry().or_load_fail_safe(FOR_EVER, loaded).await.unwrap();
    sleep(Duration::from_secs(2)).await;
    let failing = || entry().or_load_fail_safe(FOR_EVER, async { Err::<u64, _>(()) });
    assert_eq!(failing().await, Ok(1));
    row.update(&cache, 2).await;
    assert_eq!(failing().await, Err(()));
}

#[tokio::test]
async fn a_value_from_another_cache_is_stored_only_if_untracked_or_that_cache_is_disabled() {
    let (cache, other, row) = (Cache::memory(), Cache::memory(), Row::new(1));
    for _ in 0..3 {
        page(&cache).or_load(row.read(price(&other))).await;
        assert_eq!(page(&cache).get().await, None);
    }
    warm(&cache, || untracked(row.read(price(&other)))).await;
    cache.clear().await;
    warm(&cache, || row.read(price(&Cache::disabled()))).await;
}

#[tokio::test]
async fn a_hit_is_one_round_trip_and_fetches_no_large_inner_value() {
    let (backend, cache) = staged(None);
    let part = |id: usize| {
        cache
            .entry(key!("part:{id}"))
            .or_load(async move { "x".repeat(id * 1000) })
    };
    let body = || async {
        futures_util::future::join_all((0..20).map(part))
            .await
            .len() as u64
    };
    warm(&cache, body).await;
    backend.reads.lock().clear();
    assert_eq!(page(&cache).get().await, Some(20));
    // The namespace's stamp, the page and the one short part; and beside that the others' heads.
    assert_eq!(*backend.reads.lock(), [("whole", 3), ("heads", 19)]);
}

#[tokio::test]
async fn ten_thousand_dependencies_are_followed_and_too_many_are_not_stored() {
    let cache = Cache::memory();
    let naming = |count: u64| async move {
        (0..count).for_each(|id| depends_on(key!("row:{id}")));
        count
    };
    warm(&cache, || naming(10_000)).await;
    cache.evict(key!("row:9999")).await;
    for _ in 0..3 {
        assert_eq!(page(&cache).or_load(naming(20_001)).await, 20_001);
        assert_eq!(page(&cache).get().await, None);
    }
}

#[tokio::test]
async fn checking_hits_passes_with_every_eviction_in_place() {
    let (cache, row) = (Cache::memory(), Row::new(0));
    let _check = cache.check_hits();
    for value in 1..5 {
        warm(&cache, || naming(&row)).await;
        // A write that lands during the check is no forgotten eviction.
        let racing = async {
            row.update(&cache, value).await;
            naming(&row).await
        };
        assert_eq!(page(&cache).or_load(racing).await, value);
    }
    assert_eq!(cache.stats().templates["page"].audits, 4);
}

#[tokio::test]
#[should_panic = "page, read by `shop::page`"]
async fn checking_hits_names_a_stale_entry_after_one_read_even_if_its_new_value_is_not_stored() {
    let cache = Cache::memory();
    let _check = cache.check_hits();
    for author in [1, 2] {
        let load = async {
            depends_on(key!("user:{author}"));
            author
        };
        let entry = page(&cache).unless(|author| *author == 2);
        entry.origin("shop::page").or_load(load).await;
    }
}

#[tokio::test]
async fn a_task_in_this_load_keeps_its_scope_and_its_mode() {
    let (cache, row) = (Cache::memory(), Row::new(1));
    let spawned = || {
        let select = row.select();
        let read = async move { price(&Cache::installed()).or_load(select).await };
        cache.scope(async { tokio::spawn(in_this_load(read)).await.unwrap() })
    };
    assert_eq!(spawned().await, 1);
    row.set(2);
    assert_eq!((spawned().await, cachekit::bypass(spawned()).await), (1, 2));
    assert_eq!((cachekit::reload(spawned()).await, spawned().await), (2, 2));
}
