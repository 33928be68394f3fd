//! The Redis backend on real servers.

mod access;
mod batching;
mod conformance;
mod connections;
mod report;
mod script;
mod support;
mod topologies;
mod tracking;
