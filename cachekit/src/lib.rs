//! Declarative caching for async Rust, tied to your database transactions.

pub mod backend;
mod protocol;
mod version;

pub use version::Version;
