//! Futures that are dropped or panic.

use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use cachekit::backend::Backend;
use cachekit::{Cache, EntryState, Eviction, key};
use cachekit_tests::eventually;
use futures_util::future::poll_fn;

use crate::staged::staged;
use crate::support::{Rig, Row, price, price_key, runtime, stats};

/// Drops `work` the `nth` time that it has to wait. Returns whether it finished sooner.
async fn drop_at(nth: usize, mut work: Pin<Box<impl Future>>) -> bool {
    let mut waits = 0;
    poll_fn(|context| {
        waits += 1;
        match work.as_mut().poll(context) {
            Poll::Ready(_) => Poll::Ready(true),
            Poll::Pending if waits > nth => Poll::Ready(false),
            Poll::Pending => Poll::Pending,
        }
    })
    .await
}

async fn slowly<T>(work: impl Future<Output = T>) -> T {
    tokio::task::yield_now().await;
    let output = work.await;
    tokio::task::yield_now().await;
    output
}

on_both_backends! {
    async fn a_reader_dropped_at_any_await_leaves_nobody_waiting(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        for nth in 0.. {
            cache.evict(price_key()).await;
            let finished = drop_at(nth, Box::pin(price(&cache).or_load(slowly(row.select())))).await;
            // A lease that was left behind would hold this up for an hour.
            assert_eq!(row.read(price(&rig.instance())).await, 1);
            if finished {
                assert!(nth >= 2);
                break;
            }
        }
        assert_eq!(stats(&cache).loading, 0);
    }

    async fn a_writer_dropped_at_any_await_leaves_nothing_stale(rig) {
        let (reader, row) = (rig.instance(), Row::new(0));
        for nth in 0.. {
            let writer = rig.builder().fence_term(Duration::from_millis(100)).build();
            eventually("the key is cached", || async {
                row.read(price(&reader)).await;
                price(&reader).get().await.is_some()
            })
            .await;
            let commit = slowly(async { row.set(nth as u64 + 1) });
            let finished = drop_at(nth, Box::pin(writer.write::<()>(price_key()).run(commit))).await;
            assert_eq!(row.read(price(&reader)).await, row.select().await);
            if finished {
                assert!(nth >= 2);
                break;
            }
        }
    }

    async fn an_eviction_dropped_at_any_await_lands_all_the_same(rig) {
        let cache = rig.instance();
        for nth in 0.. {
            Row::new(1).read(price(&cache)).await;
            let finished = drop_at(nth, Box::pin(cache.evict(price_key()))).await;
            cache.shutdown().await;
            assert_eq!(price(&cache).get().await, None);
            if finished {
                break;
            }
        }
    }

    async fn a_panic_in_the_load_or_in_a_closure_frees_the_lease(rig) {
        let cache = rig.instance();
        let in_load = price(&cache).or_load(async { "x".parse::<u64>().unwrap() });
        assert!(tokio::spawn(in_load).await.unwrap_err().is_panic());
        let in_closure = price(&cache).unless(|_| panic!("on purpose")).or_load(async { 1 });
        assert!(tokio::spawn(in_closure).await.unwrap_err().is_panic());
        assert_eq!(Row::new(2).read(price(&cache)).await, 2);
    }

    async fn a_writer_that_panics_leaves_its_fence(rig) {
        let cache = rig.builder().fence_term(crate::support::FOR_EVER).build();
        Row::new(1).read(price(&cache)).await;
        let write = price(&cache).write_through(Eviction::new(), async { "x".parse::<u64>().unwrap() });
        assert!(tokio::spawn(write).await.unwrap_err().is_panic());
        assert_eq!(cache.inspect(&price_key()).await.unwrap().state, EntryState::Fence);
    }
}

#[test]
fn a_double_delete_whose_runtime_ended_is_made_on_the_next() {
    let cache = Cache::memory();
    let recording = cache.record();
    runtime().block_on(
        cache.evict(Eviction::from(price_key()).double_delete(Duration::from_millis(50))),
    );
    runtime().block_on(eventually("the second delete", || async {
        Row::new(1).read(price(&cache)).await;
        recording.evictions() == ["price", "price"]
    }));
}

#[tokio::test]
async fn an_error_that_is_not_send_leaves_the_futures_send() {
    async fn fail() -> Result<u64, Box<dyn std::error::Error>> {
        Err("down".into())
    }
    let cache = Cache::memory();
    let calls = async move {
        assert!(price(&cache).or_load(fail()).await.is_err());
        assert!(
            price(&cache)
                .write_through(Eviction::new(), fail())
                .await
                .is_err()
        );
        assert!(cache.write::<u64>(price_key()).run(fail()).await.is_err());
    };
    tokio::spawn(calls).await.unwrap();
}

#[test]
fn a_cache_whose_runtime_ended_with_a_double_delete_pending_caches_on_the_next() {
    let cache = Cache::memory();
    let eviction = Eviction::from(key!("other")).double_delete(Duration::from_millis(500));
    runtime().block_on(cache.evict(eviction));
    let row = Row::new(1);
    for _ in 0..20 {
        runtime().block_on(async {
            row.read(price(&cache)).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        });
    }
    assert_eq!(row.loads(), 1);
}

#[test]
fn a_runtime_that_stands_idle_does_not_hold_up_the_backlog() {
    let (cache, idle) = (Cache::memory(), runtime());
    let eviction = || Eviction::from(price_key()).double_delete(Duration::from_millis(10));
    idle.block_on(cache.evict(eviction()));
    runtime().block_on(async {
        cache.evict(eviction()).await;
        cache.shutdown().await;
    });
    assert_eq!(cache.stats().evictions_pending, 0);
}

#[tokio::test(start_paused = true)]
async fn failed_writes_do_not_grow_a_fence_without_bound() {
    let (backend, cache) = staged(None);
    for _ in 0..1000 {
        let write = cache.write::<()>(price_key());
        assert!(write.run(async { Err::<(), ()>(()) }).await.is_err());
    }
    let fence = backend.read(vec!["cachekit:price".into()]).await.unwrap();
    let len = fence[0].bytes.as_ref().unwrap().len();
    assert!(len < 4000, "{len} bytes");
}
