//! `cachekit outbox`.

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use cachekit::Driver;
use cachekit::backend::BackendErrorKind;
use cachekit::outbox::{self, OutboxError, Relay};
use clap::{Subcommand, ValueEnum};
use serde::Serialize;
use sqlx::pool::PoolOptions;
use sqlx::{ConnectOptions, Connection, MySql, Pool, Postgres, Sqlite};

use crate::daemon;
use crate::failure::Failure;
use crate::options::Options;
use crate::output::Report;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum Outbox {
    /// Create the table cache_invalidation, unless it exists
    Migrate {
        /// Print the SQL instead, for this kind of database or for that of --database
        #[arg(long, value_name = "KIND")]
        print: Option<Option<Kind>>,
    },
    /// Evict whatever the table holds, until SIGTERM
    Relay {
        /// How long to wait after finding nothing to do
        #[arg(long, value_name = "TIME", default_value = "250ms", value_parser = duration)]
        interval: Duration,
        /// Relay the rows that are due now, and exit
        #[arg(long, conflicts_with = "interval")]
        once: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    #[value(alias = "postgresql")]
    Postgres,
    #[value(alias = "mariadb")]
    Mysql,
    Sqlite,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let signed = text.parse::<jiff::SignedDuration>().ok();
    signed
        .and_then(|signed| signed.try_into().ok())
        .ok_or("write a time such as 250ms or 2s")
}

impl Outbox {
    pub fn keeps_running(&self) -> bool {
        matches!(self, Self::Relay { once: false, .. })
    }

    pub async fn run(self, options: &Options) -> Result<ExitCode, Failure> {
        let kind = match self {
            Self::Migrate {
                print: Some(Some(kind)),
            } => kind,
            _ => {
                let (scheme, _) = options.database()?.split_once(':').unwrap_or_default();
                let unknown =
                    "the database URL must begin with postgres://, mysql://, mariadb:// or sqlite:";
                Kind::from_str(scheme, true).map_err(|_| Failure::usage(unknown))?
            }
        };
        match kind {
            Kind::Postgres => self.run_on::<Postgres>(options).await,
            Kind::Mysql => self.run_on::<MySql>(options).await,
            Kind::Sqlite => self.run_on::<Sqlite>(options).await,
        }
    }

    async fn run_on<DB: Driver>(self, options: &Options) -> Result<ExitCode, Failure> {
        let output = options.output();
        match self {
            Self::Migrate { print: Some(_) } => output.print(&Done::Printed {
                sql: outbox::schema::<DB>(),
            }),
            Self::Migrate { print: None } => {
                outbox::migrate(&connected::<DB>(options).await?).await?;
                output.print(&Done::Migrated {
                    table: "cache_invalidation",
                })
            }
            Self::Relay { once: true, .. } => {
                let relay = Relay::new(options.cache()?, connected::<DB>(options).await?);
                output.print(&Done::Relayed {
                    rows: relay.drain().await?,
                })
            }
            Self::Relay { interval, .. } => {
                let stop = daemon::stop_signal()?;
                tokio::select! {
                    result = relay_until_stopped::<DB>(options, interval) => result?,
                    // A row is deleted only after its eviction, so it is safe to stop at any time.
                    () = stop => tracing::info!("stopped"),
                }
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

async fn relay_until_stopped<DB: Driver>(
    options: &Options,
    interval: Duration,
) -> Result<(), Failure> {
    let (cache, pool) = (options.cache()?, pool::<DB>(options)?);
    // The relay retries every error, so a refused login would go unnoticed. Exit for it here.
    if let Err(error) = try_connecting(&pool).await
        && is_a_refusal(&error)
    {
        return Err(OutboxError::Database(error).into());
    }
    if let Err(error) = cache.ping().await
        && matches!(
            error.kind(),
            BackendErrorKind::Authentication | BackendErrorKind::Permission
        )
    {
        return Err(error.into());
    }
    tracing::info!(namespace = options.namespace(), "relaying the outbox");
    let relay = Relay::new(cache.clone(), pool).interval(interval);
    let relaying = relay.run(std::future::pending());
    Ok(daemon::with_progress_log(&cache, |stats| stats.outbox_lag, relaying).await?)
}

/// Whether connecting again would fail in the same way.
fn is_a_refusal(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Database(error) => !error.is_transient_in_connect_phase(),
        sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => true,
        _ => false,
    }
}

fn pool<DB: Driver>(options: &Options) -> Result<Pool<DB>, Failure> {
    let settings = PoolOptions::new()
        .max_connections(1)
        .acquire_timeout(CONNECT_TIMEOUT);
    let unusable = |error| Failure::usage(format!("the database URL cannot be used: {error}"));
    settings.connect_lazy(options.database()?).map_err(unusable)
}

async fn connected<DB: Driver>(options: &Options) -> Result<Pool<DB>, Failure> {
    let pool = pool(options)?;
    try_connecting(&pool).await.map_err(OutboxError::Database)?;
    Ok(pool)
}

/// Connects without the pool, which would report only its own timeout and not the cause.
async fn try_connecting<DB: Driver>(pool: &Pool<DB>) -> sqlx::Result<()> {
    let settings = pool.connect_options();
    let trial = async { settings.connect().await?.close().await };
    tokio::time::timeout(CONNECT_TIMEOUT, trial)
        .await
        .map_err(std::io::Error::from)?
}

impl From<OutboxError> for Failure {
    fn from(error: OutboxError) -> Self {
        match error {
            OutboxError::Database(cause) => Self::failed(format!("the database failed: {cause}")),
            OutboxError::Cache(cause) => cause.into(),
            other => Self::failed(other),
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Done {
    Printed { sql: String },
    Migrated { table: &'static str },
    Relayed { rows: u64 },
}

impl Report for Done {}

impl fmt::Display for Done {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Printed { sql } => f.write_str(sql),
            Self::Migrated { table } => write!(f, "the table {table} is ready"),
            Self::Relayed { rows } => write!(f, "rows relayed: {rows}"),
        }
    }
}
