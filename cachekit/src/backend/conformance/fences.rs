//! The rules of fences, evictions, writing through and stamps.

use super::subject::{
    BRIEF, LONG, Subject, eventually, evict, fence, fill, lease, put, release, row, stamp,
};
use crate::backend::Reply;

super::list_cases! {
    a_fence_destroys_a_value_or_a_lease,
    a_fence_stands_until_its_last_writer_releases,
    a_plain_eviction_leaves_a_fence_standing,
    a_crowded_fence_merges_its_oldest_writers_and_still_stands,
    releasing_a_key_with_no_fence_evicts_it,
    a_fence_ends_at_its_deadline,
    a_renewed_fence_keeps_its_seal_and_writes_through,
    a_fence_that_anything_touched_does_not_write_through,
    a_later_fence_does_not_honour_an_earlier_seal,
    a_stamp_stays_the_same_until_it_is_evicted,
    a_stamp_that_is_running_out_is_extended,
}

async fn a_fence_destroys_a_value_or_a_lease(key: Subject<'_>) {
    key.load(&row(1)).await;
    key.fenced(1).await;
    assert_eq!(key.stored().await, None);
    assert_eq!(key.apply(release(1, None)).await, Reply::Done);
    let lease = key.leased(lease(LONG)).await;
    key.fenced(2).await;
    key.apply(release(2, None)).await;
    assert_eq!(key.apply(fill(lease, &row(1))).await, Reply::Lost);
}

async fn a_fence_stands_until_its_last_writer_releases(key: Subject<'_>) {
    let writers = (0..30).map(|n| u64::MAX - n);
    for writer in writers.clone() {
        key.fenced(writer).await;
    }
    for writer in writers {
        assert_eq!(key.apply(lease(LONG)).await, Reply::Fenced);
        key.apply(release(writer, None)).await;
    }
    assert!(key.is_empty().await);
}

async fn a_plain_eviction_leaves_a_fence_standing(key: Subject<'_>) {
    key.fenced(0).await;
    assert_eq!(key.apply(evict(None)).await, Reply::Done);
    assert_eq!(key.apply(release(1, None)).await, Reply::Lost);
    assert_eq!(key.apply(lease(LONG)).await, Reply::Fenced);
}

async fn a_crowded_fence_merges_its_oldest_writers_and_still_stands(key: Subject<'_>) {
    for writer in 1..=258 {
        key.fenced(writer).await;
    }
    for writer in 1..=258 {
        let expected = if writer <= 3 {
            Reply::Lost
        } else {
            Reply::Done
        };
        assert_eq!(key.apply(release(writer, None)).await, expected);
    }
    assert_eq!(key.apply(lease(LONG)).await, Reply::Fenced);
}

async fn releasing_a_key_with_no_fence_evicts_it(key: Subject<'_>) {
    key.load(&row(1)).await;
    assert_eq!(key.apply(release(1, None)).await, Reply::Lost);
    assert!(key.is_empty().await);
}

async fn a_fence_ends_at_its_deadline(key: Subject<'_>) {
    key.fenced(1).await;
    key.apply(fence(2, BRIEF)).await;
    key.apply(release(1, None)).await;
    let is_gone = || async { key.is_empty().await.then_some(()) };
    eventually("the fence expires", is_gone).await;
}

async fn a_renewed_fence_keeps_its_seal_and_writes_through(key: Subject<'_>) {
    let seal = key.fenced(1).await;
    assert_ne!(seal, 0);
    assert_eq!(key.fenced(1).await, seal);
    let value = row(1);
    let write_through = release(1, Some((seal, &value)));
    assert_eq!(key.apply(write_through.clone()).await, Reply::Stored);
    assert!(key.holds(&value).await);
    // Arriving a second time, it may evict and may not store.
    assert_eq!(key.apply(write_through).await, Reply::Lost);
    assert!(key.is_empty().await);
}

async fn a_fence_that_anything_touched_does_not_write_through(key: Subject<'_>) {
    let touches = [
        vec![evict(None)],
        vec![put(&row(1))],
        vec![fence(2, LONG), release(2, None)],
    ];
    for touch in touches {
        let key = key.another();
        let first_seal = key.fenced(1).await;
        for action in touch {
            key.apply(action).await;
        }
        assert_eq!(key.fenced(1).await, 0);
        let write_through = release(1, Some((first_seal, &row(2))));
        assert_eq!(key.apply(write_through).await, Reply::Done);
        assert_eq!(key.stored().await, None);
    }
}

async fn a_later_fence_does_not_honour_an_earlier_seal(key: Subject<'_>) {
    let seal = key.fenced(1).await;
    key.apply(release(1, None)).await;
    key.fenced(1).await;
    let write_through = release(1, Some((seal, &row(1))));
    assert_eq!(key.apply(write_through).await, Reply::Done);
}

async fn a_stamp_stays_the_same_until_it_is_evicted(key: Subject<'_>) {
    let request = stamp(LONG);
    let first = key.apply(request.clone()).await;
    assert_eq!(key.apply(stamp(LONG)).await, first);
    key.fenced(1).await;
    assert_eq!(key.apply(stamp(LONG)).await, Reply::Fenced);
    key.apply(release(1, None)).await;
    let (Reply::Stamp(first), Reply::Stamp(second)) = (first, key.apply(request).await) else {
        panic!("expected two stamps");
    };
    assert_ne!(first.token, second.token);
}

async fn a_stamp_that_is_running_out_is_extended(key: Subject<'_>) {
    let first = key.stamped(LONG / 4).await;
    let second = key.stamped(LONG).await;
    assert_eq!(second.token, first.token);
    assert!(second.until >= first.until + LONG.as_millis() as u64);
}
