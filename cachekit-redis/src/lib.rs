//! The Redis and Valkey backend of [cachekit]: one server, Sentinel or Cluster, with or without TLS.
//!
//! ```
//! use cachekit::Cache;
//! use cachekit_redis::RedisBackend;
//!
//! let backend = RedisBackend::open("redis://127.0.0.1")?;
//! let cache = Cache::builder(backend).namespace("shop").build();
//! # Ok::<(), cachekit_redis::OpenError>(())
//! ```

// Each module uses only those below it:
//
//   backend, builder   the public types
//   scan               `RedisBackend::scan`
//   report             `RedisBackend::servers`
//   session            one task for each runtime, which batches calls and reconnects
//   topology           finds the primaries of one server, Sentinel or Cluster
//   connection         the connections to one server, and their heartbeats
//   script, tracking   the Lua that applies steps; change reports for near caches
//   config, error
mod backend;
mod builder;
mod config;
mod connection;
mod error;
mod report;
mod scan;
mod script;
mod session;
mod topology;
mod tracking;

pub use backend::RedisBackend;
pub use builder::RedisBackendBuilder;
pub use config::credentials::Credentials;
pub use error::OpenError;
pub use report::{Concern, ServerReport};
