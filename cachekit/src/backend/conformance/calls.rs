//! The rules of the calls themselves: order, batches and concurrency.

use futures_util::future::join_all;

use super::subject::{LONG, Subject, evict, fence, lease, put, release, row, stored_in};
use crate::backend::Reply;

super::list_cases! {
    calls_with_nothing_in_them_succeed,
    a_ping_leaves_its_key_empty,
    readings_and_replies_keep_the_order_of_a_mixed_batch,
    steps_on_one_key_take_effect_in_order,
    keys_and_values_may_hold_any_bytes,
    a_read_sees_every_step_that_returned_before_it,
}

async fn calls_with_nothing_in_them_succeed(key: Subject<'_>) {
    assert_eq!(key.backend.read(Vec::new()).await.unwrap(), []);
    assert_eq!(key.backend.apply(Vec::new()).await.unwrap(), []);
}

async fn a_ping_leaves_its_key_empty(key: Subject<'_>) {
    key.backend.ping(key.key.clone()).await.unwrap();
    assert!(key.is_empty().await);
}

async fn readings_and_replies_keep_the_order_of_a_mixed_batch(key: Subject<'_>) {
    let entries: Vec<_> = (0..500)
        .map(|n| (key.another(), (n % 3 != 0).then(|| row(n))))
        .collect();
    let (mut steps, mut expected) = (Vec::new(), Vec::new());
    for (key, value) in &entries {
        steps.push(key.step(value.as_ref().map_or(evict(None), put)));
        expected.push(value.as_ref().map_or(Reply::Done, |_| Reply::Stored));
    }
    assert_eq!(key.apply_all(steps).await, expected);

    let with_repeats: Vec<_> = entries.iter().chain(&entries[..10]).collect();
    let keys = with_repeats.iter().map(|(key, _)| key.key.clone());
    let readings = key.read_all(keys.collect()).await;
    assert_eq!(readings.len(), with_repeats.len());
    for (reading, (_, value)) in readings.into_iter().zip(with_repeats) {
        let body = stored_in(reading).map(|stored| stored.body().to_vec());
        assert_eq!(body, value.as_ref().map(|value| value.body.to_vec()));
    }
}

async fn steps_on_one_key_take_effect_in_order(key: Subject<'_>) {
    let request = lease(LONG);
    let actions = [
        fence(1, LONG),
        lease(LONG),
        release(1, None),
        request.clone(),
        evict(None),
        request,
        evict(None),
        evict(None),
    ];
    let steps = actions.map(|action| key.step(action));
    let replies = key.apply_all(steps.into()).await;
    let [
        _,
        Reply::Fenced,
        _,
        Reply::Leased(a),
        _,
        Reply::Leased(b),
        _,
        _,
    ] = replies[..]
    else {
        panic!("unexpected replies: {replies:?}");
    };
    assert_ne!(a.token, b.token);
    assert!(key.is_empty().await);
}

async fn keys_and_values_may_hold_any_bytes(mut key: Subject<'_>) {
    key.key = [&key.key[..], b" \r\n\0\xff'\"]]%s"].concat().into();
    let mut value = row(1);
    value.body = (0..=u8::MAX).cycle().take(1 << 20).collect();
    assert!(matches!(key.load(&value).await, Reply::Filled(_)));
    assert!(key.holds(&value).await);
    key.apply(evict(None)).await;
}

async fn a_read_sees_every_step_that_returned_before_it(key: Subject<'_>) {
    let writer = async {
        for version in 0..50 {
            let value = row(version);
            assert_eq!(key.apply(put(&value)).await, Reply::Stored);
            assert!(key.holds(&value).await, "shared an older read");
        }
    };
    let readers = (0..8).map(|_| async {
        for _ in 0..100 {
            key.read().await;
        }
    });
    tokio::join!(join_all(readers), writer);
}
