//! The audit, which finds writes that do not evict.

use std::collections::HashSet;
use std::sync::Arc;

use cachekit::{Cache, Eviction, MemoryBackend, key};

use crate::staged::Staged;
use crate::support::{
    FOR_EVER, Rig, Row, Stopped, evictions_of_every_kind, price, price_key, stats, tagged,
};

fn audits(cache: &Cache) -> (u64, u64) {
    (stats(cache).audits, stats(cache).audit_mismatches)
}

on_both_backends! {
    async fn a_write_that_did_not_evict_is_counted_and_repaired(rig) {
        let (cache, row) = (rig.builder().audit(1.0).build(), Row::new(1));
        row.read(price(&cache)).await;
        row.read(price(&cache)).await;
        assert_eq!(audits(&cache), (1, 0));

        row.set(2);
        assert_eq!(row.read(price(&cache)).await, 2);
        assert_eq!(audits(&cache), (2, 1));
        assert_eq!(price(&rig.instance()).get().await, Some(2));
    }

    async fn a_write_that_races_with_the_audit_is_never_reported(rig) {
        let (cache, row) = (rig.builder().audit(1.0).build(), Row::new(0));
        let entry = || price(&cache).tag(key!("sale"));
        let evictions = [price_key().into(), Eviction::new().tag(key!("sale")), Eviction::new().all()];
        for (value, eviction) in (1..).zip(evictions) {
            row.read(entry()).await;
            let mut writer = None;
            let load = async {
                writer = Some(row.slow_writer(&rig.instance(), eviction, value).await);
                row.select().await
            };
            assert_eq!(entry().or_load(load).await, value);
            writer.unwrap().finish().await;
        }
        assert_eq!(audits(&cache), (3, 0));
    }

    async fn a_lagging_replica_or_a_failed_load_is_no_mismatch(rig) {
        let cache = rig.builder().audit(1.0).build();
        let entry = || price(&cache).version(|row| *row);
        Row::new(5).read(entry()).await;
        Row::new(4).read(entry()).await;
        assert_eq!(entry().or_load(async { Err("down") }).await, Ok::<u64, _>(5));
        assert_eq!(audits(&cache), (2, 0));
    }
}

#[tokio::test]
async fn a_sets_order_is_no_mismatch() {
    let cache = Rig::memory().builder().audit(1.0).build();
    for _ in 0..5 {
        cache
            .entry::<HashSet<u32>>(price_key())
            .or_load(async { (0..50).collect::<HashSet<_>>() })
            .await;
    }
    assert_eq!(audits(&cache), (4, 0));
}

#[tokio::test]
async fn the_given_share_of_hits_is_audited() {
    fastrand::seed(7);
    let (cache, row) = (Rig::memory().builder().audit(0.1).build(), Row::new(1));
    for _ in 0..5000 {
        row.read(price(&cache)).await;
    }
    assert!(
        (400..600).contains(&audits(&cache).0),
        "{:?}",
        audits(&cache)
    );
}

#[tokio::test]
async fn a_function_can_opt_out() {
    #[cachekit::cached(cache = cache, key = "price", skip(now), audit = false)]
    async fn clock(cache: &Cache, now: u64) -> u64 {
        now
    }
    let cache = Rig::memory().builder().audit(1.0).build();
    assert_eq!((clock(&cache, 1).await, clock(&cache, 2).await), (1, 1));
    assert_eq!(audits(&cache), (0, 0));
}

#[test]
#[should_panic = "for 5% write 0.05"]
fn a_percentage_is_refused() {
    _ = Rig::memory().builder().audit(5.0);
}

#[tokio::test]
async fn an_audit_that_races_with_a_write_of_any_kind_reports_nothing() {
    for eviction in evictions_of_every_kind() {
        let cache = Cache::builder(MemoryBackend::new()).audit(1.0).build();
        let row = Row::new(1);
        row.read(tagged(&cache)).await;
        let audit = Stopped::start(|gate| {
            let (stop, select) = (gate.stop(), row.select());
            tagged(&cache).or_load(async {
                stop.await;
                select.await
            })
        })
        .await;
        cache.write::<()>(eviction).run(async { row.set(2) }).await;
        assert_eq!(audit.finish().await, 2);
        let stats = stats(&cache);
        assert_eq!((stats.audits, stats.audit_mismatches), (1, 0));
    }
}

#[tokio::test]
async fn an_audit_does_not_give_its_caller_an_older_row_than_the_cache_holds() {
    let cache = Cache::builder(MemoryBackend::new()).audit(1.0).build();
    let versioned = || price(&cache).version(|value| *value);
    Row::new(7).read(versioned()).await;
    assert_eq!(Row::new(6).read(versioned()).await, 7);
}

#[tokio::test]
async fn a_write_between_an_audits_read_and_its_lease_is_no_mismatch() {
    let mut mismatches = Vec::new();
    for eviction in evictions_of_every_kind() {
        let (backend, row) = (Arc::new(Staged::default()), Row::new(1));
        let cache = Cache::builder(backend.clone()).timeout(FOR_EVER);
        let cache = cache.audit(1.0).build();
        row.read(tagged(&cache)).await;
        // So long a life that the lease renews the stamps, and learns their new tokens.
        let audited = tagged(&cache).ttl(FOR_EVER * 1000);
        let audit = backend.held(audited.or_load(row.select())).await;
        cache.write::<()>(eviction).run(async { row.set(2) }).await;
        audit.finish().await;
        assert_eq!(row.read(tagged(&cache)).await, 2);
        mismatches.push(stats(&cache).audit_mismatches);
    }
    assert_eq!(mismatches, [0, 0, 0]);
}
