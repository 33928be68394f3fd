//! Benchmarks of cachekit beside its peers.

fn main() {}
