//! The Redis backend on real servers.

mod access;
mod batching;
mod conformance;
mod connections;
mod faults;
mod near;
mod repairs;
mod report;
mod script;
mod shop;
mod support;
mod topologies;
mod tracking;
