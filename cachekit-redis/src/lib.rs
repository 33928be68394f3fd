//! The Redis and Valkey backend of cachekit.
