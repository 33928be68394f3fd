//! The rules of floors and puts.

use super::subject::{
    BRIEF, LONG, Subject, eventually, evict, fill, floor, lease, put, release, row, value,
};
use crate::backend::{Action, Floor, Rank, Reply};

super::list_cases! {
    a_floor_refuses_older_rows_and_missing_ones,
    a_floor_outlasts_leases_values_fences_and_evictions,
    a_floor_only_rises,
    a_floor_ends_with_its_life,
    versions_are_compared_in_all_their_bits,
    a_put_replaces_nothing_newer,
    a_put_destroys_a_lease,
    a_put_under_a_fence_is_refused_and_leaves_its_floor,
}

async fn floor_of(key: &Subject<'_>) -> Option<u64> {
    match key.apply(Action::Floor(None)).await {
        Reply::Floor(floor) => floor.map(|floor| floor.version.get()),
        other => panic!("expected a floor, got {other:?}"),
    }
}

async fn a_floor_refuses_older_rows_and_missing_ones(key: Subject<'_>) {
    for (value, is_stored) in [
        (row(4), false),
        (value(Rank::Absent), false),
        (value(Rank::Unversioned), true),
        (row(5), true),
    ] {
        key.apply(evict(Some(floor(5)))).await;
        let reply = key.load(&value).await;
        assert_eq!(
            reply,
            key.generation().await.map_or(Reply::Older, Reply::Filled)
        );
        assert_eq!(key.holds(&value).await, is_stored);
    }
}

async fn a_floor_outlasts_leases_values_fences_and_evictions(key: Subject<'_>) {
    let fence = Action::Fence {
        writer: 1,
        term: LONG,
        floor: Some(floor(5)),
    };
    key.apply(fence).await;
    key.apply(release(1, None)).await;
    key.load(&value(Rank::Unversioned)).await;
    key.apply(evict(None)).await;
    assert_eq!(key.load(&row(4)).await, Reply::Older);
    assert!(matches!(key.load(&row(5)).await, Reply::Filled(_)));
}

async fn a_floor_only_rises(key: Subject<'_>) {
    assert_eq!(floor_of(&key).await, None);
    for (given, standing) in [(0, 0), (5, 5), (3, 5), (6, 6)] {
        key.apply(Action::Floor(Some(floor(given)))).await;
        assert_eq!(floor_of(&key).await, Some(standing));
    }
}

async fn a_floor_ends_with_its_life(key: Subject<'_>) {
    // The lease keeps the key alive, so the floor cannot just vanish with it.
    let lease = key.leased(lease(LONG)).await;
    let brief = Floor {
        life: BRIEF,
        ..floor(5)
    };
    key.apply(Action::Floor(Some(brief))).await;
    let is_gone = || async { floor_of(&key).await.is_none().then_some(()) };
    eventually("the floor ends", is_gone).await;
    assert!(matches!(
        key.apply(fill(lease, &row(1))).await,
        Reply::Filled(_)
    ));
}

async fn versions_are_compared_in_all_their_bits(key: Subject<'_>) {
    for version in [256, 1 << 32, (1 << 53) + 1, 1 << 63, u64::MAX] {
        key.apply(evict(Some(floor(version)))).await;
        assert_eq!(floor_of(&key).await, Some(version));
        assert_eq!(key.load(&row(version - 1)).await, Reply::Older);
        assert!(matches!(key.load(&row(version)).await, Reply::Filled(_)));
    }
}

async fn a_put_replaces_nothing_newer(key: Subject<'_>) {
    key.load(&row(5)).await;
    for (value, reply) in [
        (row(4), Reply::Older),
        (row(5), Reply::Stored),
        (row(6), Reply::Stored),
    ] {
        assert_eq!(key.apply(put(&value)).await, reply);
        assert_eq!(key.holds(&value).await, reply == Reply::Stored);
    }
    key.apply(evict(None)).await;
    assert_eq!(key.apply(put(&row(5))).await, Reply::Older);
}

async fn a_put_destroys_a_lease(key: Subject<'_>) {
    let lease = key.leased(lease(LONG)).await;
    assert_eq!(key.apply(put(&row(1))).await, Reply::Stored);
    assert_eq!(key.apply(fill(lease, &row(2))).await, Reply::Lost);
}

async fn a_put_under_a_fence_is_refused_and_leaves_its_floor(key: Subject<'_>) {
    key.fenced(1).await;
    assert_eq!(key.apply(put(&row(5))).await, Reply::Fenced);
    key.apply(release(1, None)).await;
    assert_eq!(key.load(&row(4)).await, Reply::Older);
}
