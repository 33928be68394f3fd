//! The command line.

use std::time::Duration;

use cachekit::Cache;
use cachekit_redis::RedisBackend;
use clap::{Args, Parser, Subcommand};

use crate::failure::Failure;
use crate::output::Output;
use crate::{cdc, doctor, evict, inspect, outbox, timeline};

const DEFAULT_NAMESPACE: &str = "cachekit";

/// No request waits on this command, so it can be more patient than a service.
const REDIS_TIMEOUT: Duration = Duration::from_secs(5);

/// Look into a cachekit cache, evict from it, and run its followers.
#[derive(Parser)]
#[command(
    name = "cachekit",
    version,
    after_help = "Exit codes: 0 done, 1 failed or found a fault, 2 bad arguments or config."
)]
pub struct Arguments {
    #[command(flatten)]
    pub options: Options,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show what a key holds
    Inspect(inspect::Inspect),
    /// Evict keys or tags
    Evict(evict::Evict),
    /// Evict every entry in the namespace
    Clear,
    /// Draw one key's history from the JSON logs of several instances
    Timeline(timeline::Timeline),
    /// Check the servers for anything that stops the cache or weakens its promise
    Doctor(doctor::Doctor),
    /// Create the outbox table, or relay its evictions
    #[command(subcommand)]
    Outbox(outbox::Outbox),
    /// Follow the database's log and evict the rows that change
    Cdc(cdc::Cdc),
}

impl Command {
    pub fn works_on_entries(&self) -> bool {
        match self {
            Self::Inspect(_) | Self::Evict(_) | Self::Clear => true,
            Self::Outbox(outbox) => matches!(outbox, outbox::Outbox::Relay { .. }),
            Self::Cdc(cdc) => cdc.keeps_running(),
            Self::Timeline(_) | Self::Doctor(_) => false,
        }
    }

    pub fn keeps_running(&self) -> bool {
        match self {
            Self::Outbox(outbox) => outbox.keeps_running(),
            Self::Cdc(cdc) => cdc.keeps_running(),
            _ => false,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// Redis, such as redis://127.0.0.1
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "REDIS_URL",
        hide_env_values = true
    )]
    redis: Option<String>,
    /// The database, such as postgres://localhost/shop
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "DATABASE_URL",
        hide_env_values = true
    )]
    database: Option<String>,
    /// The namespace that the service gave its cache [default: cachekit]
    #[arg(long, global = true, value_name = "NAME", env = "CACHEKIT_NAMESPACE")]
    namespace: Option<String>,
    /// Write results, errors and logs as JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Options {
    pub fn output(&self) -> Output {
        if self.json {
            Output::Json
        } else {
            Output::Text
        }
    }

    pub fn given_namespace(&self) -> Option<&str> {
        given(&self.namespace)
    }

    pub fn namespace(&self) -> &str {
        self.given_namespace().unwrap_or(DEFAULT_NAMESPACE)
    }

    pub fn database(&self) -> Result<&str, Failure> {
        given(&self.database).ok_or_else(|| {
            Failure::usage("no database is given: pass --database URL or set DATABASE_URL")
        })
    }

    pub fn backend(&self) -> Result<RedisBackend, Failure> {
        let url = given(&self.redis).ok_or_else(|| {
            Failure::usage("no Redis is given: pass --redis URL or set REDIS_URL")
        })?;
        RedisBackend::open(url).map_err(Failure::usage)
    }

    pub fn cache(&self) -> Result<Cache, Failure> {
        let builder = Cache::builder(self.backend()?).namespace(self.namespace());
        // The service may have raised its own limit, and `inspect` must still read its values.
        Ok(builder
            .timeout(REDIS_TIMEOUT)
            .max_value_size(usize::MAX)
            .build())
    }
}

/// Deployment templates often leave a variable set and empty.
fn given(option: &Option<String>) -> Option<&str> {
    option.as_deref().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_consistent() {
        super::Arguments::command().debug_assert();
    }
}
