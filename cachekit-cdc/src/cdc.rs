//! The public API: checking, running, stopping and removing.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use cachekit::Cache;
use tokio::sync::watch;
use tokio::time::timeout;
use url::Url;

use crate::config::Config;
use crate::error::Error;
#[cfg(feature = "mysql")]
use crate::mysql;
#[cfg(feature = "postgres")]
use crate::postgres;
use crate::sample::Sample;
use crate::source::{Source, require_ready, with_timeout};
use crate::worker::{Status, Worker};

/// How long the current batch may take after a request to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// Evaluates `$body` with the address's [`Source`] as the type `$source`.
macro_rules! with_source {
    ($address:expr, |$source:ident, $at:ident| $body:expr) => {
        match $address {
            #[cfg(feature = "postgres")]
            Address::Postgres($at) => {
                type $source = postgres::Postgres;
                $body
            }
            #[cfg(feature = "mysql")]
            Address::MySql($at) => {
                type $source = mysql::MySql;
                $body
            }
        }
    };
}

/// Follows a database's log and evicts the entries of the rows that change.
///
/// Any number of copies may run: one follows, and the others wait to take over. See the
/// [crate's documentation](crate) for an example.
pub struct Cdc {
    cache: Cache,
    address: Address,
    config: Config,
    status: watch::Sender<Status>,
}

enum Address {
    #[cfg(feature = "postgres")]
    Postgres(Box<postgres::Address>),
    #[cfg(feature = "mysql")]
    MySql(mysql::Address),
}

impl Address {
    fn parse(url: &str) -> Result<Self, Error> {
        let url = Url::parse(url).map_err(|error| Error::Url(error.to_string()))?;
        match url.scheme() {
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => Ok(Self::Postgres(postgres::Address::new(&url)?.into())),
            #[cfg(feature = "mysql")]
            "mysql" | "mariadb" => Ok(Self::MySql(mysql::Address::new(&url)?)),
            #[cfg(not(feature = "postgres"))]
            "postgres" | "postgresql" => Err(Error::Url(
                "turn on cachekit-cdc's `postgres` feature".into(),
            )),
            #[cfg(not(feature = "mysql"))]
            "mysql" | "mariadb" => Err(Error::Url("turn on cachekit-cdc's `mysql` feature".into())),
            _ => Err(Error::Url(
                "change data capture needs a postgres://, mysql:// or mariadb:// URL".into(),
            )),
        }
    }
}

impl Cdc {
    /// Prepares to follow the database at `database_url`, a URL as sqlx takes it. It connects
    /// to nothing yet.
    pub fn new(cache: Cache, database_url: &str, config: Config) -> Result<Self, Error> {
        Ok(Self {
            cache,
            address: Address::parse(database_url)?,
            config,
            status: watch::Sender::new(Status::Starting),
        })
    }

    /// Reports what it is doing, for a readiness check or a test. The channel closes when it stops.
    ///
    /// ```no_run
    /// # use cachekit_cdc::{Cdc, Status};
    /// # async fn example(cdc: Cdc) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut status = cdc.status();
    /// tokio::spawn(cdc.run(std::future::pending()));
    /// status.wait_for(|status| *status == Status::Following).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Checks the server's settings, the privileges and the tables, and changes nothing.
    ///
    /// [`run`](Self::run) begins with the same check.
    pub async fn check(&self) -> Result<(), Error> {
        with_source!(&self.address, |S, at| {
            let mut source = with_timeout(S::connect(at, self.name())).await?;
            require_ready(&mut source, &self.config.rules).await
        })
    }

    /// Reads one row of each table in the config, and gives the keys and tags that a change to it
    /// would evict. If the service reads that row under none of them, its entry would stay stale.
    ///
    /// Keys hold the row's values, so treat them as you would the row.
    pub async fn samples(&self) -> Result<Vec<Sample>, Error> {
        let mut samples = Vec::new();
        with_source!(&self.address, |S, at| {
            let mut source = with_timeout(S::connect(at, self.name())).await?;
            for rule in &self.config.rules {
                let row = match with_timeout(source.sample(rule)).await {
                    // Following needs no right to read the rows.
                    Err(Error::Refused(_)) => None,
                    row => row?,
                };
                samples.push(Sample::of(rule, row.as_ref()));
            }
        });
        Ok(samples)
    }

    /// Follows the log until `stop` completes, then stores its position and returns.
    ///
    /// It fails only at the start, for a fault that will not pass by itself, and logs that too.
    /// After that it logs failures and tries again. Dropping the future loses nothing: some
    /// evictions are repeated.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        // A disabled cache confirms every eviction, and must not consume changes that others need.
        if !self.cache.is_enabled() {
            self.status.send_replace(Status::Standby);
            stop.await;
            return Ok(());
        }
        let (stopping, stopped) = watch::channel(false);
        let rules = &self.config.rules;
        let worker = Worker::new(&self.cache, self.name(), rules, &self.status, stopped);
        let mut work =
            pin!(async { with_source!(&self.address, |S, at| worker.run::<S>(at).await) });
        tokio::select! {
            result = &mut work => return result,
            () = stop => {}
        }
        stopping.send_replace(true);
        if *self.status.borrow() != Status::Following {
            return Ok(());
        }
        timeout(STOP_TIMEOUT, work).await.unwrap_or(Ok(()))
    }

    fn name(&self) -> &str {
        self.config.name().unwrap_or(self.cache.namespace())
    }
}

/// Leaves out the database's URL, which may hold a password.
impl fmt::Debug for Cdc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cdc")
            .field("name", &self.name())
            .field("status", &*self.status.borrow())
            .finish_non_exhaustive()
    }
}

/// Drops the Postgres replication slot and publication that were made for `name`, and
/// describes each thing that it dropped.
///
/// `name` is the config's [`name`](Config::name), or else the cache's namespace. A slot that
/// nobody reads keeps WAL until the disk is full, so call this when you stop using CDC. It
/// refuses while a copy is running. On MySQL and MariaDB there is nothing to drop.
pub async fn remove(database_url: &str, name: &str) -> Result<Vec<String>, Error> {
    with_source!(&Address::parse(database_url)?, |S, at| {
        with_timeout(S::remove(at, name)).await
    })
}
