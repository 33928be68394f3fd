//! The attribute macros of cachekit.
