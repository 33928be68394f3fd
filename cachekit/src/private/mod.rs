//! What the macros expand to. Not public API: it changes with `cachekit-macros`.

pub use cachekit_macros::key;

pub use crate::key::KeyBuilder;
