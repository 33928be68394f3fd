//! Declarative caching for Rust, tied to your database transactions.
//!
//! Once a write has returned, no call that begins later gets the old value from the cache, on any
//! instance. A failing cache makes no call fail or hang.
//!
//! ```
//! use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
//!
//! use cachekit::{Cache, cache_config, cached, evicts};
//!
//! struct Prices {
//!     cache: Cache,
//!     database: AtomicI64,
//! }
//!
//! #[cache_config(cache = self.cache, key = "price:{id}", ttl = "10m")]
//! impl Prices {
//!     #[cached]
//!     async fn get(&self, id: i64) -> i64 {
//!         self.database.load(SeqCst)
//!     }
//!
//!     #[evicts]
//!     async fn set(&self, id: i64, cents: i64) {
//!         self.database.store(cents, SeqCst);
//!     }
//! }
//!
//! # #[tokio::main] async fn main() {
//! let prices = Prices { cache: Cache::memory(), database: 1000.into() };
//! assert_eq!(prices.get(42).await, 1000);
//! prices.set(42, 900).await;
//! assert_eq!(prices.get(42).await, 900);
//! # }
//! ```
//!
//! | To | See |
//! |---|---|
//! | Annotate functions | [`cached`], [`evicts`], [`puts`], [`cache_config`], [`key!`] |
//! | Make a cache | [`Cache::builder`] with `cachekit_redis::RedisBackend`, or [`Cache::memory`] |
//! | Follow the rows of a join | [`depends_on`], [`depends_on_tag`], [`untracked`], [`in_this_load`] |
//! | Evict at commit | [`#[commits]`](macro@commits), `Tx` (features `postgres`, `mysql`, `sqlite`), [`UnitOfWork`], [`EventBus`] |
//! | Do without attributes | [`Cache::entry`], [`Cache::entries`], [`Cache::write`], [`Cache::evict`] |
//! | Call it from code that is not async | The same attributes, and [`block_on`] |
//! | Serve hits from process memory | [`NearCache`] |
//! | Test your own code | [`Cache::scope`], [`Cache::record`], [`Cache::check_hits`], [`KeyCheck`] |
//! | Write a backend | [`backend`] |

// The modules, lowest first. Each imports only those above it. See docs/architecture.md.

mod key;
mod returned;
mod settings;
mod sources;
mod task;
mod value;
mod version;

mod erased;
mod namespace;
mod protocol;

mod context;

pub mod backend;

mod memory;
mod observe;
mod once_map;

mod client;
mod near;

mod evict;

mod commit;
mod read;

mod inspect;
mod write;

mod cache;

#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;
mod check;
mod few;
mod handle;
mod macros;
#[cfg(feature = "__sqlx")]
mod sqlx;

#[cfg(feature = "__sqlx")]
pub use self::sqlx::{Driver, Savepoint, Tx, outbox};
pub use cache::{Cache, CacheBuilder, Entries, Entry, Many, in_this_load};
pub use check::{KeyCheck, KeyProblem, TemplateUse};
pub use commit::{
    CommitError, DatabaseTransaction, EventBus, ListenerError, ListenerResult, Outcome,
    QueuedEvictions, Transactional, UnitOfWork, commits,
};
pub use context::{bypass, depends_on, depends_on_tag, reload, untracked};
pub use evict::Eviction;
pub use handle::Handle;
pub use inspect::{EntryState, InspectedDependency, InspectedValue, Inspection};
pub use key::{Key, KeyError, KeyTemplate};
pub use macros::{cache_config, cached, commits, evicts, puts};
pub use memory::MemoryBackend;
pub use observe::{Follower, HitCheck, Recording, Stats, TemplateStats};
pub use returned::{Returned, ReturnedRows};
pub use settings::NearCache;
pub use task::block_on;
pub use value::Value;
pub use version::Version;
pub use write::{Put, Write};
