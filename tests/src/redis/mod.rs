//! Redis and Valkey servers, alone and in their topologies.

mod server;

pub use server::{Redis, RedisBuilder};
