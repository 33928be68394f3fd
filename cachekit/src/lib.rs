//! Declarative caching for async Rust, tied to your database transactions.

#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;
pub mod backend;
mod builder;
mod cache;
mod check;
mod context;
mod events;
mod handle;
mod inspect;
mod key;
mod link;
mod macros;
mod namespace;
mod near;
mod observe;
#[cfg(feature = "__sqlx")]
pub mod outbox;
mod protocol;
mod read;
mod returned;
mod task;
#[cfg(feature = "__sqlx")]
mod tx;
mod value;
mod version;
mod work;
mod write;

pub use backend::memory::MemoryBackend;
pub use builder::CacheBuilder;
pub use cache::Cache;
pub use check::{KeyCheck, KeyProblem, TemplateUse};
pub use context::{bypass, reload};
pub use events::{EventBus, ListenerError, ListenerResult, Outcome};
pub use handle::Handle;
pub use inspect::{EntryState, InspectedValue, Inspection};
pub use key::{Key, KeyError, KeyTemplate};
pub use macros::{cache_config, cached, evicts, puts};
pub use near::NearCache;
pub use observe::{Follower, Recording, Stats, TemplateStats};
pub use read::{Entries, Entry, Many, Put};
pub use returned::{Returned, ReturnedRows};
#[cfg(feature = "__sqlx")]
pub use tx::{Driver, Savepoint, Tx};
pub use value::Value;
pub use version::Version;
pub use work::{CommitError, Transactional, UnitOfWork};
pub use write::{Eviction, Write};
