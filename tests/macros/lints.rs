//! Expansions pass the strictest lints, and need nothing from the prelude.

#![no_implicit_prelude]
#![forbid(unsafe_code, unreachable_code, unused_parens, unused_braces)]
#![deny(
    absolute_paths_not_starting_with_crate,
    elided_lifetimes_in_paths,
    let_underscore_drop,
    nonstandard_style,
    rust_2018_idioms,
    trivial_casts,
    unused,
    unused_qualifications,
    unused_results,
    clippy::all,
    clippy::nursery,
    clippy::pedantic,
    clippy::absolute_paths,
    clippy::allow_attributes,
    clippy::default_numeric_fallback,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::semicolon_inside_block,
    clippy::shadow_reuse,
    clippy::shadow_same,
    clippy::shadow_unrelated,
    clippy::unreachable,
    clippy::unwrap_used
)]

use ::cachekit::{Cache, UnitOfWork, cache_config, cached, evicts, key, puts};
use ::std::collections::BTreeMap;
use ::std::iter::{IntoIterator as _, Iterator as _};
use ::std::vec::Vec;

use crate::support::{isolated, run};

struct Strict {
    cache: Cache,
}

#[cache_config(cache = self.cache, key = "strict:{id}", ttl = "1m", version = |number| *number)]
impl Strict {
    #[cached(when = id > 0 && id < 9, unless = |number| *number == 0, tags = ["strict"])]
    async fn one(&self, id: u8) -> u32 {
        run()
    }

    #[cached(for id in ids, tags = ["strict:{id}", |number| "n:{number}"])]
    async fn many(&self, ids: Vec<u8>) -> BTreeMap<u8, u32> {
        ids.into_iter().map(|id| (id, run())).collect()
    }

    #[evicts(key = |number| key!("strict:{number}"), when = id > 0, double_delete = "1s")]
    async fn queued(&self, work: &UnitOfWork, id: u8) -> u32 {
        run()
    }

    #[evicts(for id in ids, version = None)]
    async fn each(&self, ids: &[u8]) {}

    #[puts(when = id > 0)]
    async fn put(&self, id: u8) -> u32 {
        run()
    }
}

#[cached]
async fn keyless(id: u8, name: &str) -> u32 {
    ::cachekit::untracked(async { ::cachekit::depends_on(key!("strict:{id}")) }).await;
    run()
}

#[::tokio::test(crate = "::tokio")]
async fn strict_code_is_cached_like_any_other() {
    isolated(async {
        let strict = Strict {
            cache: Cache::installed(),
        };
        ::std::assert_eq!((strict.one(1).await, strict.one(1).await), (1, 1));
        ::std::assert_eq!(strict.put(1).await, 2);
        strict.each(&[1]).await;
        ::std::assert_eq!(strict.many(::std::vec![1]).await.len(), 1);
        ::std::assert_eq!(strict.queued(&UnitOfWork::new(), 1).await, 4);
        ::std::assert_eq!(keyless(1, "a").await, keyless(1, "a").await);
    })
    .await;
}
