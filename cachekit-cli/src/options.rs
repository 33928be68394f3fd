//! The options that every command takes, and the connections that they describe.

use std::time::Duration;

use cachekit::Cache;
use cachekit_redis::{RedisBackend, RedisBackendBuilder};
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
    #[command(flatten)]
    redis_settings: RedisSettings,
}

/// The settings of `RedisBackendBuilder` that a URL cannot carry.
#[derive(Args)]
#[command(next_help_heading = "Redis settings, the same as the service's")]
struct RedisSettings {
    /// Entries outlast a restart or a failover, as with keep_warm(true)
    #[arg(long, global = true, env = "CACHEKIT_KEEP_WARM", value_parser = flag)]
    keep_warm: bool,
    /// The certificate authorities to trust in place of the system's, in PEM
    #[arg(long, global = true, value_name = "FILE", env = "CACHEKIT_REDIS_CA")]
    redis_ca: Option<String>,
    /// The client's certificate chain, in PEM
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "CACHEKIT_REDIS_CERT",
        hide_env_values = true
    )]
    redis_cert: Option<String>,
    /// The client's private key, in PEM, if it is not in the certificate's file
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "CACHEKIT_REDIS_KEY",
        hide_env_values = true
    )]
    redis_key: Option<String>,
    /// The name to expect in the servers' certificates, in place of their host
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        env = "CACHEKIT_REDIS_TLS_NAME"
    )]
    redis_tls_name: Option<String>,
}

impl RedisSettings {
    fn apply(&self, builder: RedisBackendBuilder) -> Result<RedisBackendBuilder, Failure> {
        let read = |option: &str, path: &str| {
            // The other error would print the private key.
            if path.contains("-----BEGIN") {
                return Err(Failure::usage(format!(
                    "{option} takes a file's name, not its contents"
                )));
            }
            std::fs::read(path).map_err(|error| Failure::usage(format!("{option} {path}: {error}")))
        };
        let mut builder = builder.keep_warm(self.keep_warm);
        if let Some(path) = given(&self.redis_ca) {
            builder = builder.root_certificates(read("--redis-ca", path)?);
        }
        if let Some(name) = given(&self.redis_tls_name) {
            builder = builder.tls_server_name(name);
        }
        match (given(&self.redis_cert), given(&self.redis_key)) {
            (Some(chain), key) => Ok(builder.client_certificate(
                read("--redis-cert", chain)?,
                read("--redis-key", key.unwrap_or(chain))?,
            )),
            (None, Some(_)) => Err(Failure::usage("--redis-key needs --redis-cert")),
            (None, None) => Ok(builder),
        }
    }
}

/// Reads a flag's variable. Unlike clap's parsers, it accepts an empty one and refuses a typo.
fn flag(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" | "" => Ok(false),
        _ => Err("write true or false"),
    }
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
        let builder = self.redis_settings.apply(RedisBackend::builder(url))?;
        builder.build().map_err(Failure::usage)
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
