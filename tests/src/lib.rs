//! Tests of cachekit on real servers.
