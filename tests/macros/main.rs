//! The attributes, as users write them, on the memory backend and SQLite.

mod bodies;
mod check;
mod frameworks;
mod keys;
mod lints;
mod memory;
mod readers;
mod signatures;
mod support;
mod transactions;
mod values;
mod writers;
