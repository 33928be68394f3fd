//! The cachekit operator's command.

fn main() {}
