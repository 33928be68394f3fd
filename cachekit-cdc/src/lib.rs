//! Change data capture for cachekit: evicts entries when their rows change, whoever changed them.
//!
//! [`Cdc`] follows Postgres's write-ahead log (feature `postgres`, on by default) or the binlog of
//! MySQL or MariaDB (feature `mysql`). A [`Config`] says which keys and tags each table's rows have.
//!
//! ```no_run
//! use cachekit::Cache;
//! use cachekit_cdc::{Cdc, Config};
//!
//! # async fn example(cache: Cache) -> Result<(), Box<dyn std::error::Error>> {
//! let config: Config = r#"
//!     [[table]]
//!     name = "products"
//!     keys = ["product:{id}"]
//! "#
//! .parse()?;
//! let cdc = Cdc::new(cache, "postgres://localhost/shop", config)?;
//!
//! let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
//! let running = tokio::spawn(cdc.run(async { _ = stopped.await }));
//! // ...
//! drop(stop);
//! running.await??;
//! # Ok(())
//! # }
//! ```

#[cfg(not(any(feature = "postgres", feature = "mysql")))]
compile_error!("cachekit-cdc needs its `postgres` feature, its `mysql` feature, or both");

mod batch;
mod cdc;
mod cell;
mod checkpoint;
mod config;
mod error;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod rule;
mod sample;
mod source;
mod spelling;
mod tls;
mod worker;

pub use cdc::{Cdc, remove};
pub use config::{Config, ConfigError};
pub use error::{Error, Problem};
pub use sample::Sample;
pub use worker::Status;
