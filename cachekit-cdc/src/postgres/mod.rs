//! Postgres, through a logical replication slot and pgoutput.
//!
//! `catalog` reads the schema, `setup` checks it and keeps the publication and the slot, `stream`
//! is the replication connection, and `wal` turns what arrives on it into evictions.

mod catalog;
mod column;
mod setup;
mod snapshot;
mod stream;
mod transport;
mod wal;

use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, PgConnection};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use crate::checkpoint::Checkpoints;
use crate::error::{Error, Problem};
use crate::rule::{Row, Rule};
use crate::source::{Source, log_problems, object_name};
use catalog::Catalog;
use stream::Stream;
use wal::Wal;

/// How both connections appear in `pg_stat_activity` and `pg_stat_replication`.
const APPLICATION_NAME: &str = "cachekit-cdc";

/// The timeouts free the lock of a copy that has hung or vanished, so that a standby takes over.
/// Servers that lack a setting skip it.
const SETTINGS: &str = "
    SELECT current_database()::text, count(set_config(name, wanted, false))
    FROM pg_settings JOIN (VALUES
        ('idle_session_timeout', '30s'),
        ('tcp_keepalives_idle', '15'),
        ('tcp_keepalives_interval', '5'),
        ('tcp_keepalives_count', '3'),
        ('lock_timeout', '0'),
        ('statement_timeout', '100s'),
        ('synchronous_commit', 'local'),
        ('bytea_output', 'hex'),
        ('jit', 'off')
    ) AS settings (name, wanted) USING (name)";

#[derive(Clone)]
pub(crate) struct Address(PgConnectOptions);

impl Address {
    pub fn new(url: &Url) -> Result<Self, Error> {
        let options = PgConnectOptions::from_url(url).map_err(|e| Error::Url(e.to_string()))?;
        let options = options.application_name(APPLICATION_NAME);
        Ok(Self(options.disable_statement_logging()))
    }
}

pub(crate) struct Postgres {
    address: Address,
    connection: PgConnection,
    database: String,
    /// The name of both the slot and the publication. It never needs quoting.
    slot: String,
}

impl Source for Postgres {
    type Address = Address;
    type Log<'a> = Wal<'a>;

    async fn connect(address: &Address, name: &str) -> Result<Self, Error> {
        let mut connection = address.0.connect().await?;
        let settings = sqlx::query_scalar(SETTINGS);
        let database: String = settings.fetch_one(&mut connection).await?;
        Ok(Self {
            address: address.clone(),
            connection,
            slot: object_name(&database, name),
            database,
        })
    }

    async fn server_id(&mut self) -> Result<String, Error> {
        let started =
            sqlx::query_scalar("SELECT extract(epoch FROM pg_postmaster_start_time())::text");
        Ok(started.fetch_one(&mut self.connection).await?)
    }

    async fn repair(&mut self) -> Result<(), Error> {
        self.publish_generated_columns().await
    }

    async fn check(&mut self, rules: &[Rule]) -> Result<Vec<Problem>, Error> {
        let server = self.server().await?;
        let mut problems = server.problems();
        if server.is_supported() {
            let catalog = Catalog::read(self, rules).await?;
            problems.extend(catalog.problems(rules, &self.slot));
            problems.extend(catalog.problem_with_publishing(&server, &self.slot));
        }
        if problems.is_empty() {
            // A pooler may stand in the way, and a slot that cannot be read only keeps WAL.
            let _ = Stream::connect(self, server.has_encoding)
                .await?
                .close()
                .await;
        }
        Ok(problems)
    }

    async fn sample(&mut self, rule: &Rule) -> Result<Option<Row>, Error> {
        let catalog = Catalog::read(self, std::slice::from_ref(rule)).await?;
        match catalog.hierarchies.iter().flatten().next() {
            Some(table) => table.sample(rule, &mut self.connection).await,
            None => Ok(None),
        }
    }

    async fn try_lock(&mut self) -> Result<bool, Error> {
        let lock = sqlx::query_scalar("SELECT pg_try_advisory_lock($1)");
        let id = xxh3_64(self.slot.as_bytes()).cast_signed();
        Ok(lock.bind(id).fetch_one(&mut self.connection).await?)
    }

    async fn open<'a>(
        mut self,
        rules: &'a [Rule],
        checkpoints: &mut Checkpoints,
    ) -> Result<Wal<'a>, Error> {
        let server = self.server().await?;
        Error::unless_empty(server.problems())?;
        let catalog = Catalog::read(&mut self, rules).await?;
        log_problems(&catalog.problems(rules, &self.slot));
        // A slot cannot decode what was written while its publication did not exist.
        if catalog.publication.is_none() || !server.slot_is_usable {
            self.drop_slot().await?;
        }
        match catalog.problem_with_publishing(&server, &self.slot) {
            None => self.publish(&catalog, &server).await?,
            Some(problem) if catalog.publication.is_some() => log_problems(&[problem]),
            Some(problem) => return Err(Error::Setup(vec![problem])),
        }
        if self.server().await?.slot_position.is_none() {
            checkpoints.forget().await?;
            self.create_slot().await?;
        }
        Wal::open(self, rules, checkpoints).await
    }

    async fn close(self) {
        let _ = self.connection.close().await;
    }

    async fn remove(address: &Address, name: &str) -> Result<Vec<String>, Error> {
        let mut source = Self::connect(address, name).await?;
        if !source.try_lock().await? {
            let running = "a copy of change data capture is still running; stop every copy first";
            return Err(Error::Refused(running.into()));
        }
        let mut dropped = Vec::new();
        if source.drop_slot().await? {
            dropped.push(format!("replication slot {}", source.slot));
        }
        if source.drop_publication().await? {
            dropped.push(format!("publication {}", source.slot));
        }
        Ok(dropped)
    }
}

/// Sorts a server's error by its SQLSTATE.
fn server_error(code: &str, message: &str) -> Error {
    // Bad credentials, no such database, and missing privileges.
    if code.starts_with("28") || code == "3D000" || code == "42501" {
        Error::Refused(message.to_owned())
    } else {
        Error::unavailable(message)
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(error) => {
                server_error(&error.code().unwrap_or_default(), error.message())
            }
            sqlx::Error::Tls(cause) => Self::Refused(format!("TLS: {cause}")),
            sqlx::Error::Io(cause) => cause.into(),
            other => Self::unavailable(other),
        }
    }
}
