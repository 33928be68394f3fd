//! The Redis backend on real servers.

mod access;
mod batching;
mod blocked_runtime;
mod conformance;
mod connections;
mod faults;
mod heads;
mod large_values;
mod near;
mod repairs;
mod reply_shapes;
mod report;
mod script;
mod shop;
mod slow_connections;
mod support;
mod topologies;
mod tracking;
