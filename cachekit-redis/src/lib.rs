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

// A call goes from `backend` to its runtime's `session`, joins a batch in a `lane`, and reaches a
// `server` over a `link`. Steps run in steps.lua.
mod backend;
mod builder;
mod clock;
mod cluster;
mod credentials;
mod error;
mod info;
mod lane;
mod link;
mod overlap;
mod report;
mod requests;
mod script;
mod sentinel;
mod server;
mod session;
mod settle;
mod tls;
mod tracking;
mod url;
mod wire;

pub use backend::RedisBackend;
pub use builder::RedisBackendBuilder;
pub use credentials::Credentials;
pub use error::OpenError;
pub use report::{Concern, ServerReport};
