//! The options that every command takes, and the connections that they describe.

use std::time::Duration;

use cachekit::Cache;
use cachekit_redis::RedisBackend;
use clap::Args;

use crate::failure::Failure;
use crate::output::Output;

const DEFAULT_NAMESPACE: &str = "cachekit";

/// Longer than a service's timeout, because no user's request waits for this command.
const REDIS_TIMEOUT: Duration = Duration::from_secs(5);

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
