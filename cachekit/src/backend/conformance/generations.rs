//! The rules of generations, marks and heads.

use std::collections::HashSet;
use std::time::Duration;

use super::subject::{
    BRIEF, LONG, Subject, eventually, evict, fence, fill, floor, generation_in, lease, lease_over,
    mark, release, row,
};
use crate::backend::{Action, Floor, Generation, HEAD_LEN, Reply};

super::list_cases! {
    every_store_of_the_same_value_begins_a_new_generation,
    a_refresh_changes_the_generation_only_when_it_fills,
    a_mark_on_an_empty_key_lasts_until_an_eviction,
    a_mark_keeps_the_floor,
    a_mark_leaves_live_leases_and_fences_alone,
    a_mark_reports_the_age_of_its_generation,
    a_head_shows_the_generation_of_every_kind_of_record,
}

async fn marked(key: &Subject<'_>, life: Duration) -> (Generation, Duration) {
    match key.apply(mark(life)).await {
        Reply::Marked {
            generation,
            age,
            era,
        } => {
            assert_eq!(era, key.read().await.era);
            (generation, age)
        }
        other => panic!("expected a generation, got {other:?}"),
    }
}

async fn every_store_of_the_same_value_begins_a_new_generation(key: Subject<'_>) {
    let value = row(1);
    let mut serials = HashSet::new();
    let mut expect_new = async || {
        let generation = key.generation().await.expect("nothing was stored");
        assert!(serials.insert(generation.serial), "a serial came back");
    };
    for life in [Duration::ZERO, Duration::ZERO, Duration::ZERO, LONG] {
        // The first rounds leave no floor standing.
        let floor = Floor { life, ..floor(1) };
        let value = value.clone();
        key.apply(Action::Put {
            floor,
            value: value.clone(),
        })
        .await;
        expect_new().await;
        for _ in 0..3 {
            key.apply(evict(None)).await;
            key.load(&value).await;
            expect_new().await;
            let seal = key.fenced(1).await;
            key.apply(release(1, Some((seal, &value)))).await;
            expect_new().await;
        }
    }
}

async fn a_refresh_changes_the_generation_only_when_it_fills(key: Subject<'_>) {
    let Reply::Filled(first) = key.load(&row(1)).await else {
        panic!("expected a fill");
    };
    let seen = key.stored().await;
    let refresh = || lease_over(seen.as_ref(), true, LONG);
    let lease = key.leased(refresh()).await;
    assert_eq!(marked(&key, LONG).await.0, first);
    key.apply(Action::Abandon(lease)).await;
    assert_eq!(marked(&key, LONG).await.0, first);

    let lease = key.leased(refresh()).await;
    key.apply(mark(LONG)).await;
    let reply = key.apply(fill(lease, &row(1))).await;
    let (second, _) = marked(&key, LONG).await;
    assert_eq!(reply, Reply::Filled(second));
    assert_ne!(second, first);
}

async fn a_mark_on_an_empty_key_lasts_until_an_eviction(key: Subject<'_>) {
    let (first, age) = marked(&key, LONG / 4).await;
    assert_eq!((Some(first), age), (key.generation().await, Duration::ZERO));
    assert_eq!(marked(&key, LONG).await.0, first);
    let stamp = key.stamped(BRIEF).await;
    assert_eq!(stamp.generation(), first);
    assert!(stamp.until >= first.began + 2 * LONG.as_millis() as u64);
    key.apply(evict(None)).await;
    assert_ne!(marked(&key, LONG).await.0, first);
}

async fn a_mark_keeps_the_floor(key: Subject<'_>) {
    key.apply(evict(Some(floor(5)))).await;
    marked(&key, LONG).await;
    assert_eq!(key.load(&row(4)).await, Reply::Older);
}

async fn a_mark_leaves_live_leases_and_fences_alone(key: Subject<'_>) {
    let held = key.leased(lease(LONG)).await;
    let reply = key.apply(mark(LONG)).await;
    assert!(matches!(reply, Reply::Held { token, .. } if token == held.token));
    let reply = key.apply(fill(held, &row(1))).await;
    assert!(matches!(reply, Reply::Filled(_)));
    key.fenced(1).await;
    assert_eq!(key.apply(mark(LONG)).await, Reply::Fenced);
    assert_eq!(key.apply(release(1, None)).await, Reply::Done);

    // A reader that has died must not keep the key from having a generation.
    let overdue = key.leased(lease(Duration::ZERO)).await;
    assert!(matches!(key.apply(mark(LONG)).await, Reply::Marked { .. }));
    assert_eq!(key.apply(fill(overdue, &row(1))).await, Reply::Lost);
}

async fn a_mark_reports_the_age_of_its_generation(key: Subject<'_>) {
    let empty = key.another();
    key.load(&row(1)).await;
    for key in [key, empty] {
        let is_older = || async { Some(marked(&key, LONG).await.1).filter(|age| *age >= BRIEF) };
        assert!(eventually("the generation ages", is_older).await < LONG);
    }
}

async fn a_head_shows_the_generation_of_every_kind_of_record(key: Subject<'_>) {
    let keys: [_; 6] = std::array::from_fn(|_| key.another());
    let [_empty, stamped, leased, fenced, filled, refreshed] = &keys;
    stamped.stamped(LONG).await;
    leased.leased(lease(LONG)).await;
    for writer in 0..10 {
        fenced.apply(fence(writer, LONG)).await;
    }
    let mut large = row(1);
    large.body = large.body.repeat(100).into();
    filled.load(&large).await;
    refreshed.load(&large).await;
    let seen = refreshed.stored().await;
    refreshed
        .leased(lease_over(seen.as_ref(), true, LONG))
        .await;

    // Each key twice, as when two entries share a dependency.
    let asked = || keys.iter().chain(&keys);
    let names = asked().map(|key| key.key.clone()).collect();
    let heads = key.backend.read_heads(names).await.unwrap();
    assert_eq!(heads.len(), asked().count());
    for (key, head) in asked().zip(heads) {
        let whole = key.read().await;
        let start = |bytes: &bytes::Bytes| bytes.slice(..bytes.len().min(HEAD_LEN));
        assert_eq!(
            head.bytes.as_ref().map(start),
            whole.bytes.as_ref().map(start)
        );
        assert_eq!(head.era, whole.era);
        assert_eq!(generation_in(head), generation_in(whole));
    }
}
