//! The options of `#[cached]`.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use cachekit::{Cache, Eviction, Key, cached, key};
use tokio::time::{Instant, advance};

use crate::support::{Failure, Product, is_cached, isolated, run, runs};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn a_ttl_is_a_literal_a_duration_or_a_closure() {
    #[cached(key = "literal", ttl = "1m30s")]
    async fn literal() -> u32 {
        run()
    }
    #[cached(key = "expression:{seconds}", ttl = SECOND * seconds)]
    async fn expression(seconds: u32) -> u32 {
        run()
    }
    #[cached(key = "closure:{factor}", ttl = |number| SECOND * *number * factor)]
    async fn closure(factor: u32) -> u32 {
        run()
    }

    isolated(async {
        let all = async || (literal().await, expression(90).await, closure(30).await);
        assert_eq!(all().await, (1, 2, 3));
        advance(SECOND * 89).await;
        assert_eq!(all().await, (1, 2, 3));
        advance(SECOND * 2).await;
        assert_eq!(all().await, (4, 5, 6));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn none_lasts_for_none_ttl_and_not_at_all_for_zero() {
    #[cached(key = "short", none_ttl = "2s")]
    async fn short() -> Option<u32> {
        run();
        None
    }
    #[cached(key = "never", none_ttl = "0s")]
    async fn never() -> Option<u32> {
        run();
        None
    }

    isolated(async {
        assert_eq!((short().await, short().await, runs()), (None, None, 1));
        advance(SECOND * 3).await;
        assert_eq!((short().await, runs()), (None, 2));
        assert_eq!((never().await, never().await, runs()), (None, None, 4));
    })
    .await;
}

#[tokio::test]
async fn a_new_schema_does_not_read_the_old_ones_entries() {
    #[cached(key = "meaning")]
    async fn old() -> u32 {
        run()
    }
    #[cached(key = "meaning", schema = 2)]
    async fn new() -> u32 {
        run()
    }

    isolated(async { assert_eq!((old().await, new().await, new().await), (1, 2, 2)) }).await;
}

#[tokio::test]
async fn a_version_below_the_floor_is_returned_and_not_stored() {
    #[cached(key = "product:{id}", version = |p| p.version, skip(version))]
    async fn find(id: i64, version: i64) -> Result<Option<Product>, Failure> {
        Ok(Some(Product { id, version }))
    }

    isolated(async {
        Cache::installed()
            .evict(Eviction::from(key!("product:1")).version(5))
            .await;
        assert_eq!(find(1, 4).await, Ok(Some(Product { id: 1, version: 4 })));
        assert!(!is_cached("product:1").await);
        find(1, 5).await.unwrap();
        assert!(is_cached("product:1").await);
    })
    .await;
}

#[tokio::test]
async fn when_goes_around_the_cache_and_unless_keeps_a_value_out() {
    #[cached(key = "page", when = !fresh, skip(fresh))]
    async fn page(fresh: bool) -> u32 {
        run()
    }
    #[cached(key = "small:{limit}", unless = |number| *number < limit)]
    async fn small(limit: u32) -> u32 {
        run()
    }

    isolated(async {
        assert_eq!(
            (page(false).await, page(true).await, page(false).await),
            (1, 2, 1)
        );
        assert_eq!((small(4).await, small(4).await, small(4).await), (3, 4, 4));
    })
    .await;
}

#[tokio::test]
async fn a_key_may_be_an_expression_or_read_fields() {
    struct Request {
        id: u8,
    }
    fn key_of(id: u8) -> Key {
        key!("made:{id}")
    }

    #[cached(key = key_of(id))]
    async fn by_function(id: u8) -> u32 {
        run()
    }
    #[cached(key = key!("made:{id}"))]
    async fn by_macro(id: u8) -> u32 {
        run()
    }
    #[cached(key = "made:{request.id}", skip(request))]
    async fn by_field(request: Request) -> u32 {
        run()
    }
    #[cached(key = key!("type:{name}", name = std::any::type_name::<T>()))]
    async fn by_type<T>() -> u32 {
        run()
    }

    isolated(async {
        assert_eq!(
            (
                by_function(1).await,
                by_macro(1).await,
                by_field(Request { id: 1 }).await
            ),
            (1, 1, 1)
        );
        assert_eq!(
            (
                by_type::<u8>().await,
                by_type::<i8>().await,
                by_type::<u8>().await
            ),
            (2, 3, 2)
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn refresh_after_reloads_before_the_entry_expires() {
    #[cached(key = "ahead", ttl = "10s", refresh_after = "8s")]
    async fn ahead() -> u32 {
        run()
    }

    isolated(async {
        assert_eq!(ahead().await, 1);
        advance(SECOND * 7).await;
        assert_eq!(ahead().await, 1);
        advance(SECOND * 2).await;
        assert_eq!(ahead().await, 2);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn stale_if_error_serves_an_expired_entry_but_not_an_evicted_one() {
    #[cached(key = "safe", ttl = "1s", stale_if_error = "1h")]
    async fn safe() -> Result<u32, Failure> {
        Some(run()).filter(|&number| number == 1).ok_or(Failure)
    }

    isolated(async {
        assert_eq!(safe().await, Ok(1));
        advance(SECOND * 2).await;
        assert_eq!((safe().await, runs()), (Ok(1), 2));
        Cache::installed().evict(key!("safe")).await;
        assert_eq!(safe().await, Err(Failure));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_second_load_starts_when_the_lease_ends() {
    #[cached(key = "hung", lease = "20s")]
    async fn hung() -> u32 {
        let number = run();
        if number == 1 {
            std::future::pending::<()>().await;
        }
        number
    }

    isolated(async {
        let began = Instant::now();
        let (first, second) = (Box::pin(hung()), Box::pin(hung()));
        assert_eq!(
            futures_util::future::select(first, second)
                .await
                .factor_first()
                .0,
            2
        );
        assert_eq!(began.elapsed().as_secs(), 20);
    })
    .await;
}

#[tokio::test]
async fn a_near_hit_evaluates_no_settings_and_near_false_opts_out() {
    static EVALUATED: AtomicU32 = AtomicU32::new(0);
    fn ttl() -> Duration {
        EVALUATED.fetch_add(1, Relaxed);
        SECOND * 600
    }

    #[cached(key = "near", ttl = ttl())]
    async fn near() -> u32 {
        run()
    }
    #[cached(key = "far", ttl = ttl(), near = false)]
    async fn far() -> u32 {
        run()
    }

    isolated(async {
        for _ in 0..3 {
            assert_eq!((near().await, far().await), (1, 2));
        }
        EVALUATED.store(0, Relaxed);
        assert_eq!((near().await, EVALUATED.load(Relaxed)), (1, 0));
        assert_eq!((far().await, EVALUATED.load(Relaxed)), (2, 1));
    })
    .await;
}

#[tokio::test]
async fn a_value_that_would_come_back_different_is_not_stored() {
    #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Lossy(u8, #[serde(skip)] u32);

    #[cached(key = "lossy")]
    async fn lossy() -> Lossy {
        Lossy(0, run())
    }

    isolated(async { assert_eq!((lossy().await.1, lossy().await.1), (1, 2)) }).await;
}

#[tokio::test]
async fn a_batch_loads_only_the_distinct_missing_ids_and_shares_entries() {
    #[cached(key = "row:{shop}:{id}")]
    async fn one(shop: &str, id: u8) -> Option<Vec<u8>> {
        run();
        Some(vec![id])
    }
    /// Each row is the list that the body was given. There is no row 0.
    #[cached(for id in ids, key = "row:{shop}:{id}")]
    async fn slice(shop: &str, ids: &[u8]) -> Result<HashMap<u8, Vec<u8>>, Failure> {
        run();
        Ok(ids
            .iter()
            .filter(|&&id| id != 0)
            .map(|&id| (id, ids.to_vec()))
            .collect())
    }

    isolated(async {
        one("a", 1).await;
        let rows = slice("a", &[1, 2, 0, 2]).await.unwrap();
        assert_eq!(rows, [(1, vec![1]), (2, vec![2, 0])].into());
        assert_eq!(
            (one("a", 2).await, one("a", 0).await),
            (Some(vec![2, 0]), None)
        );
        assert_eq!(slice("a", &[2, 1]).await.unwrap(), rows);
        assert!(slice("a", &[]).await.unwrap().is_empty());
        assert_eq!(runs(), 2);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_batch_takes_the_options_of_a_single_reader() {
    type Pairs<'a> = &'a Vec<(u8, String)>;

    #[cached(
        for (shop, name) in pairs,
        key = "pair:{shop}:{name}",
        tags = ["shop:{shop}", "pairs"],
        when = pairs.len() < 3,
        ttl = "5s",
        stale_if_error = "1m",
        schema = 2,
        near = false
    )]
    async fn numbers(pairs: Pairs<'_>) -> Result<BTreeMap<(u8, String), u32>, Failure> {
        let number = Some(run()).filter(|&number| number < 5).ok_or(Failure)?;
        Ok(pairs.iter().map(|pair| (pair.clone(), number)).collect())
    }

    isolated(async {
        let of = async |shops: &[u8]| -> Vec<u32> {
            let pairs = shops.iter().map(|&shop| (shop, "n".to_owned())).collect();
            numbers(&pairs).await.unwrap().into_values().collect()
        };
        assert_eq!(of(&[1, 2]).await, [1, 1]);
        assert_eq!(of(&[1, 2, 3]).await, [2, 2, 2]);
        Cache::installed().evict_tag(key!("shop:2")).await;
        assert_eq!(of(&[1, 2]).await, [1, 3]);
        Cache::installed().evict_tag(key!("pairs")).await;
        assert_eq!(of(&[1, 2]).await, [4, 4]);
        advance(SECOND * 6).await;
        assert_eq!((of(&[1, 2]).await, runs()), (vec![4, 4], 5));
    })
    .await;
}

#[tokio::test]
#[should_panic(expected = "no cache is installed")]
async fn with_no_cache_a_reader_panics_before_its_body() {
    #[cached(key = "nowhere")]
    async fn nowhere() -> u32 {
        unreachable!()
    }

    nowhere().await;
}

#[tokio::test]
async fn a_reader_takes_one_or_many_tags_from_its_result() {
    #[cached(key = "pair:{id}", tags = [
        "pairs",
        |pair| "first:{pair.0}",
        |(_, rest)| rest.iter().map(|n| key!("rest:{id}:{n}")),
    ])]
    async fn pair(id: u8) -> Option<(u8, Vec<u8>)> {
        run();
        Some((7, vec![8, 9]))
    }
    async fn loads_after_evicting(tag: &str) -> bool {
        // The first load leaves its marks, and the second is stored.
        pair(1).await;
        pair(1).await;
        let (before, tag) = (runs(), Key::parse(tag).unwrap());
        Cache::installed().evict_tag(tag).await;
        pair(1).await;
        runs() > before
    }

    isolated(async {
        for tag in ["pairs", "first:7", "rest:1:8", "rest:1:9"] {
            assert!(loads_after_evicting(tag).await, "{tag}");
        }
        assert!(!loads_after_evicting("first:8").await);
    })
    .await;
}

#[tokio::test]
async fn each_row_of_a_batch_takes_tags_from_its_own_value() {
    #[cached(for id in ids, key = "row:{id}", tags = [|row| "author:{row.0}"])]
    async fn rows(ids: &[u8]) -> HashMap<u8, (u8, u32)> {
        let run = run();
        ids.iter().map(|&id| (id, (id + 10, run))).collect()
    }

    isolated(async {
        rows(&[1, 2]).await;
        let stored = rows(&[1, 2]).await;
        assert_eq!(rows(&[1, 2]).await, stored);
        let tag = key!("author:11");
        Cache::installed().evict_tag(tag).await;
        let after = rows(&[1, 2]).await;
        assert_ne!(after[&1], stored[&1]);
        assert_eq!(after[&2], stored[&2]);
    })
    .await;
}

#[tokio::test]
async fn a_load_depends_on_the_tags_of_an_inner_call_that_goes_around_the_cache() {
    #[cached(key = "inner", when = false, tags = ["given", |id| "found:{id}"])]
    async fn inner() -> u8 {
        7
    }
    #[cached(key = "outer")]
    async fn outer() -> u32 {
        inner().await;
        run()
    }

    isolated(async {
        for tag in [key!("given"), key!("found:7")] {
            outer().await;
            let stored = outer().await;
            assert_eq!(outer().await, stored);
            Cache::installed().evict_tag(tag.clone()).await;
            assert_ne!(outer().await, stored, "{tag}");
        }
    })
    .await;
}
