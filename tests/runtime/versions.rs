//! Floors, which keep a lagging replica's rows out, and `put_if_newer`.

use std::time::Duration;

use cachekit::{Cache, Entry, Eviction, Put, UnitOfWork};

use crate::support::{Rig, Row, price, price_key, stats, until_waiting};

/// Each row is its own version.
fn versioned(cache: &Cache) -> Entry<u64> {
    price(cache).version(|row| *row)
}

async fn write(cache: &Cache, version: u64) {
    let write = cache.write::<u64>(price_key()).version(|row| *row);
    write.run(async { version }).await;
}

on_both_backends! {
    async fn a_replicas_old_version_goes_to_its_caller_and_is_not_stored(rig) {
        // Lua's numbers cannot tell these two apart.
        let (old, new) = (1 << 60, (1 << 60) + 1);
        let (cache, replica) = (rig.instance(), Row::new(old));
        write(&rig.instance(), new).await;

        assert_eq!(replica.read(versioned(&cache)).await, old);
        assert_eq!(versioned(&cache).get().await, None);
        assert_eq!(stats(&cache).refused_fills, 1);

        replica.set(new);
        replica.read(versioned(&cache)).await;
        assert_eq!(versioned(&cache).get().await, Some(new));
    }

    async fn a_floor_outlasts_values_fences_and_evictions(rig) {
        let cache = rig.instance();
        write(&cache, 5).await;
        Row::new(5).read(versioned(&cache)).await;
        cache.evict(price_key()).await;
        Row::new(0).update(&cache, 0).await;
        cache.clear().await;

        Row::new(4).read(versioned(&cache)).await;
        assert_eq!(versioned(&cache).get().await, None);
    }

    async fn a_missing_row_is_not_stored_under_a_floor(rig) {
        let cache = rig.instance();
        write(&cache, 1).await;
        assert_eq!(versioned(&cache).or_load(async { None }).await, None::<u64>);
        assert_eq!(versioned(&cache).or_load(async { Some(1) }).await, Some(1));
    }

    async fn a_waiter_is_not_given_a_replicas_old_version(rig) {
        let cache = rig.instance();
        write(&cache, 2).await;
        let lagging = Row::new(1).slow_reader(versioned(&cache)).await;
        let waiter = tokio::spawn(versioned(&cache).or_load(Row::new(2).select()));
        until_waiting(&cache, 1).await;
        lagging.finish().await;
        assert_eq!(waiter.await.unwrap(), 2);
    }

    async fn a_transaction_leaves_its_floor_before_it_commits(rig) {
        let (cache, work) = (rig.instance(), UnitOfWork::new());
        let write = cache.write::<u64>(price_key()).within(Some(&work)).version(|row| *row);
        write.run(async { 8 }).await;
        let floor = async { cache.inspect(&price_key()).await.map(|found| found.floor) };
        assert_eq!(work.commit(floor).await.unwrap().unwrap().0.get(), 8);
    }

    async fn put_if_newer_is_accepted_by_an_empty_key(rig) {
        let cache = rig.instance();
        assert_eq!(cache.put_if_newer(price_key(), &5_u64, 5).await, Put::Stored);
        assert_eq!(versioned(&rig.instance()).get().await, Some(5));
    }

    async fn put_if_newer_replaces_a_value_or_lease_when_equal_or_newer(rig) {
        let cache = rig.instance();
        let reader = Row::new(4).slow_reader(versioned(&cache)).await;
        assert_eq!(cache.put_if_newer(price_key(), &5_u64, 5).await, Put::Stored);
        reader.finish().await;
        for (value, version) in [(5_u64, 5), (55, 5), (6, 6)] {
            assert_eq!(cache.put_if_newer(price_key(), &value, version).await, Put::Stored);
            assert_eq!(price(&cache).get().await, Some(value));
            assert_eq!(price(&cache).get().await, Some(value));
        }
    }

    async fn put_if_newer_is_refused_when_older_under_a_floor_or_fenced(rig) {
        let cache = rig.instance();
        Row::new(5).read(versioned(&cache)).await;
        assert_eq!(cache.put_if_newer(price_key(), &4_u64, 4).await, Put::Older);
        assert_eq!(price(&cache).get().await, Some(5));

        cache.evict(Eviction::from(price_key()).version(9)).await;
        assert_eq!(cache.put_if_newer(price_key(), &8_u64, 8).await, Put::Older);

        let writer = Row::new(0).slow_writer(&cache, price_key(), 0).await;
        assert_eq!(cache.put_if_newer(price_key(), &10_u64, 10).await, Put::Fenced);
        writer.finish().await;
        assert_eq!(price(&cache).get().await, None);
    }

    async fn put_if_newer_evicts_when_its_value_cannot_be_stored(rig) {
        let cache = rig.builder().max_value_size(16).build();
        cache.put_if_newer(price_key(), &"short".to_owned(), 1).await;
        assert_eq!(cache.put_if_newer(price_key(), &"long".repeat(9), 2).await, Put::Evicted);
        assert_eq!(cache.get::<String>(price_key()).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_floor_ends_at_its_deadline() {
    let cache = Cache::memory();
    write(&cache, 5).await;
    for (seconds, cached) in [(29, None), (2, Some(1))] {
        tokio::time::advance(Duration::from_secs(seconds)).await;
        Row::new(1).read(versioned(&cache)).await;
        assert_eq!(versioned(&cache).get().await, cached);
    }
}
