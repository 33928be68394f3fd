//! The Redis backend on real servers.

mod conformance;
