//! The rules of leases and fills.

use futures_util::future::join_all;

use super::subject::{
    BRIEF, LONG, Subject, eventually, evict, fill, floor, lease, lease_over, row,
};
use crate::backend::{Action, Lease, Reply};

super::list_cases! {
    a_fill_under_its_lease_is_stored_once,
    one_of_many_callers_gets_the_lease,
    a_repeated_request_gets_the_same_lease,
    a_repeated_request_cannot_bring_back_a_destroyed_token,
    an_overdue_lease_is_extended_under_the_same_token,
    an_abandoned_lease_frees_the_key,
    a_lease_replaces_only_the_value_that_its_caller_saw,
    a_refresh_keeps_the_value_until_it_fills,
    values_and_leases_end_with_their_lives,
}

async fn a_fill_under_its_lease_is_stored_once(key: Subject<'_>) {
    let lease = key.leased(lease(LONG)).await;
    let mut forged = lease;
    forged.token.nonce ^= 1;
    assert_eq!(key.apply(fill(forged, &row(1))).await, Reply::Lost);
    let value = row(1);
    assert!(matches!(
        key.apply(fill(lease, &value)).await,
        Reply::Filled(_)
    ));
    assert_eq!(key.apply(fill(lease, &row(2))).await, Reply::Lost);
    assert!(key.holds(&value).await);
}

async fn one_of_many_callers_gets_the_lease(key: Subject<'_>) {
    let replies = join_all((0..50).map(|_| key.apply(lease(LONG)))).await;
    let (leased, held): (Vec<_>, Vec<_>) = replies
        .into_iter()
        .partition(|reply| matches!(reply, Reply::Leased(_)));
    let [Reply::Leased(lease)] = leased[..] else {
        panic!("expected one lease, got {leased:?}");
    };
    for reply in held {
        assert!(matches!(reply, Reply::Held { token, remaining }
            if token == lease.token && remaining <= LONG && !remaining.is_zero()));
    }
}

async fn a_repeated_request_gets_the_same_lease(key: Subject<'_>) {
    let request = lease(LONG);
    let first = key.leased(request.clone()).await;
    assert_eq!(key.leased(request).await.token, first.token);
}

async fn a_repeated_request_cannot_bring_back_a_destroyed_token(key: Subject<'_>) {
    let request = lease(LONG);
    let first = key.leased(request.clone()).await;
    key.apply(evict(None)).await;
    assert_eq!(key.apply(fill(first, &row(1))).await, Reply::Lost);
    key.leased(request).await;
    assert_eq!(key.apply(fill(first, &row(1))).await, Reply::Lost);
}

async fn next_lease(key: &Subject<'_>) -> Lease {
    eventually("a lease is granted", || async {
        match key.apply(lease(LONG)).await {
            Reply::Leased(lease) => Some(lease),
            _ => None,
        }
    })
    .await
}

async fn an_overdue_lease_is_extended_under_the_same_token(key: Subject<'_>) {
    let first = key.leased(lease(BRIEF)).await;
    let second = next_lease(&key).await;
    assert_eq!(second.token, first.token);
    assert!(second.deadline >= first.deadline + LONG.as_millis() as u64);
    // The first load's giving up must not cost the second its fill.
    key.apply(Action::Abandon(first)).await;
    assert!(matches!(
        key.apply(fill(second, &row(1))).await,
        Reply::Filled(_)
    ));
}

async fn an_abandoned_lease_frees_the_key(key: Subject<'_>) {
    let lease = key.leased(lease(LONG)).await;
    assert_eq!(key.apply(Action::Abandon(lease)).await, Reply::Done);
    assert!(key.is_empty().await);
}

async fn a_lease_replaces_only_the_value_that_its_caller_saw(key: Subject<'_>) {
    key.load(&row(1)).await;
    let old = key.stored().await;
    key.apply(evict(None)).await;
    key.load(&row(1)).await;
    let new = key.stored().await;
    for seen in [None, old.as_ref()] {
        let request = lease_over(seen, false, LONG);
        assert_eq!(key.apply(request).await, Reply::Changed);
    }
    key.leased(lease_over(new.as_ref(), false, LONG)).await;
    assert_eq!(key.stored().await, None);
}

async fn a_refresh_keeps_the_value_until_it_fills(key: Subject<'_>) {
    let (mut old, new) = (row(1), row(2));
    old.body = old.body.repeat(100).into();
    key.load(&old).await;
    let seen = key.stored().await;
    let lease = key.leased(lease_over(seen.as_ref(), true, LONG)).await;
    assert!(key.holds(&old).await);
    key.apply(Action::Abandon(lease)).await;
    key.apply(Action::Floor(Some(floor(1)))).await;
    assert_eq!(key.stored().await, seen);
    let lease = key.leased(lease_over(seen.as_ref(), true, LONG)).await;
    assert!(matches!(
        key.apply(fill(lease, &new)).await,
        Reply::Filled(_)
    ));
    assert!(key.holds(&new).await);

    let request = lease_over(key.stored().await.as_ref(), true, LONG);
    key.apply(evict(None)).await;
    assert_eq!(key.apply(request).await, Reply::Changed);
}

async fn values_and_leases_end_with_their_lives(key: Subject<'_>) {
    let mut value = row(1);
    value.life = BRIEF;
    assert!(matches!(key.load(&value).await, Reply::Filled(_)));
    let is_gone = || async { key.is_empty().await.then_some(()) };
    eventually("the value expires", is_gone).await;
    let short_lived = Action::Lease {
        nonce: 1,
        term: BRIEF,
        life: BRIEF,
        replaces: None,
        keep_value: false,
    };
    key.leased(short_lived).await;
    eventually("the lease expires", is_gone).await;
}
