//! Declarative caching for async Rust, tied to your database transactions.

#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;
pub mod backend;
mod key;
mod macros;
mod protocol;
mod value;
mod version;

pub use key::{Key, KeyError, KeyTemplate};
pub use value::Value;
pub use version::Version;
