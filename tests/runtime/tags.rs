//! Tags and `clear`.

use std::time::Duration;

use cachekit::{Cache, Entry, Eviction, key};

use crate::support::{Rig, Row, price, until_waiting};

fn tagged(cache: &Cache) -> Entry<u64> {
    price(cache).tag(key!("kitchen")).tag(key!("sale"))
}

on_both_backends! {
    async fn a_tag_evicts_its_entries_and_no_others(rig) {
        let (a, b, row) = (rig.instance(), rig.instance(), Row::new(1));
        let other = || a.entry::<u64>(key!("other")).tag(key!("garden"));
        for _ in 0..2 {
            row.read(tagged(&a)).await;
            row.read(other()).await;
        }
        b.evict(key!("sale")).await;
        assert_eq!(tagged(&a).get().await, Some(1), "a key is not the tag of the same name");
        b.evict_tag(key!("sale")).await;
        assert_eq!(tagged(&a).get().await, None);
        assert_eq!(other().get().await, Some(1));
        b.clear().await;
        assert_eq!(other().get().await, None);
    }

    async fn the_order_of_tags_does_not_matter_and_their_number_does(rig) {
        let cache = rig.instance();
        Row::new(1).read(tagged(&cache)).await;
        assert_eq!(price(&cache).tag(key!("sale")).get().await, None);
        assert_eq!(price(&cache).tag(key!("sale")).tag(key!("kitchen")).get().await, Some(1));
    }

    async fn a_load_that_a_tag_or_a_clear_overtakes_is_never_served(rig) {
        let (cache, row) = (rig.instance(), Row::new(0));
        for (old, eviction) in (0..).zip([Eviction::new().tag(key!("sale")), Eviction::new().all()]) {
            cache.clear().await;
            let reader = row.slow_reader(tagged(&cache)).await;
            row.set(old + 1);
            rig.instance().evict(eviction).await;
            assert_eq!(reader.finish().await, old);
            assert_eq!(row.read(tagged(&cache)).await, old + 1);
        }
    }

    async fn a_reader_does_not_join_a_load_from_before_a_tags_eviction(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        let older = row.slow_reader(tagged(&cache)).await;
        row.set(2);
        cache.evict_tag(key!("sale")).await;
        // Gives the tag a stamp again, so that only the stamps tell the two loads apart.
        cache.entry::<u64>(key!("other")).tag(key!("sale")).or_load(async { 0 }).await;

        let newer = tokio::spawn(tagged(&cache).or_load(row.select()));
        until_waiting(&cache, 1).await;
        older.finish().await;
        assert_eq!(newer.await.unwrap(), 2);
    }

    async fn a_fenced_tag_fences_its_entries(rig) {
        let (cache, row) = (rig.instance(), Row::new(1));
        row.read(tagged(&cache)).await;
        let writer = row.slow_writer(&rig.instance(), Eviction::new().tag(key!("sale")), 2).await;
        assert_eq!(row.read(tagged(&cache)).await, 2);
        assert_eq!(tagged(&cache).get().await, None);
        writer.finish().await;
        row.read(tagged(&cache)).await;
        assert_eq!(tagged(&cache).get().await, Some(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tag_lasts_as_long_as_its_longest_lived_entry() {
    let (cache, month) = (Cache::memory(), Duration::from_secs(30 * 24 * 3600));
    let brief = cache.entry::<u64>(key!("brief")).tag(key!("sale"));
    brief.ttl(Duration::from_secs(1)).or_load(async { 0 }).await;
    Row::new(1)
        .read(tagged(&cache).ttl_by(move |_| month))
        .await;

    tokio::time::advance(month - Duration::from_secs(1)).await;
    assert_eq!(tagged(&cache).get().await, Some(1));
}

#[tokio::test]
async fn a_tagged_hit_is_one_command_and_a_tags_eviction_scans_nothing() {
    let rig = Rig::redis().await;
    let (Rig::Redis(redis), cache) = (&rig, rig.instance()) else {
        unreachable!()
    };
    Row::new(1).read(tagged(&cache)).await;
    redis.run(&["CONFIG", "RESETSTAT"]).await;

    assert_eq!(tagged(&cache).get().await, Some(1));
    let commands: String = redis.query(&["INFO", "commandstats"]).await;
    assert!(
        commands.contains("cmdstat_mget:calls=1,") && !commands.contains("eval"),
        "{commands}"
    );

    cache.evict_tag(key!("sale")).await;
    cache.clear().await;
    let commands: String = redis.query(&["INFO", "commandstats"]).await;
    assert!(
        !commands.contains("scan") && !commands.contains("cmdstat_keys"),
        "{commands}"
    );
}
