//! The Redis backend on real servers.

mod access;
mod batching;
mod blocked_runtime;
mod causes;
mod conformance;
mod connections;
mod eras;
mod faults;
mod heads;
mod large_values;
mod migrations;
mod near;
mod plain;
mod queued;
mod repairs;
mod reply_shapes;
mod report;
mod script;
mod sharded;
mod shop;
mod slow_connections;
mod support;
mod topologies;
mod tracking;
