//! MySQL and MariaDB, through the binlog.
//!
//! `setup` checks the server, `catalog` reads the schema, `binlog` follows the stream, and `rows`
//! and `statement` turn its events into evictions. Nothing is ever written to the database.

mod address;
mod binlog;
mod cascade;
mod catalog;
mod column;
mod layout;
mod position;
mod rows;
mod setup;
mod statement;
mod visibility;

use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::checkpoint::Checkpoints;
use crate::error::{Error, Problem};
use crate::rule::{Row, Rule};
use crate::source::{Source, object_name};
pub(crate) use address::Address;
use binlog::Binlog;
use catalog::{Catalog, Table};
use setup::{Server, select_one};

/// The timeout frees the lock of a copy that has hung or vanished, so that a standby takes over.
/// The rest makes the description of tables predictable and complete.
const SETTINGS: &str = "SET NAMES utf8mb4, wait_timeout = 30, autocommit = 1, sql_mode = '', \
                        sql_quote_show_create = 1, time_zone = '+00:00' \
                        /*!80030 , show_gipk_in_create_table_and_information_schema = ON */";

/// The server's errors for a bad login, no such database, and missing privileges.
const REFUSALS: [u16; 8] = [1044, 1045, 1049, 1130, 1142, 1143, 1227, 1698];

pub(crate) struct MySql {
    address: Address,
    connection: Conn,
    lock: String,
}

impl Source for MySql {
    type Address = Address;
    type Log<'a> = Binlog<'a>;

    async fn connect(address: &Address, name: &str) -> Result<Self, Error> {
        let mut connection = address.connect().await?;
        connection.query_drop(SETTINGS).await?;
        Ok(Self {
            address: address.clone(),
            connection,
            lock: object_name(address.database().unwrap_or_default(), name),
        })
    }

    async fn server_id(&mut self) -> Result<String, Error> {
        // Only MySQL runs the comment.
        let id =
            "SELECT CONCAT_WS(' ', @@hostname, @@port, @@server_id /*!80000 , @@server_uuid */)";
        select_one(&mut self.connection, id).await
    }

    async fn check(&mut self, rules: &[Rule]) -> Result<Vec<Problem>, Error> {
        let server = Server::read(self).await?;
        let catalog = Catalog::read(self, &server, rules).await?;
        let mut problems = server.problems();
        problems.extend(self.problems_with_access(&server, &catalog).await?);
        problems.extend(catalog.problems(&server, rules));
        Ok(problems)
    }

    async fn sample(&mut self, rule: &Rule) -> Result<Option<Row>, Error> {
        let table = Table::read(self, rule).await?;
        table.sample(rule, &mut self.connection).await
    }

    async fn try_lock(&mut self) -> Result<bool, Error> {
        let lock = self
            .connection
            .exec_first("SELECT GET_LOCK(?, 0) <=> 1", (&self.lock,));
        Ok(lock.await? == Some(true))
    }

    async fn open<'a>(
        self,
        rules: &'a [Rule],
        checkpoints: &mut Checkpoints,
    ) -> Result<Binlog<'a>, Error> {
        Binlog::open(self, rules, checkpoints).await
    }

    async fn close(self) {
        let _ = self.connection.disconnect().await;
    }
}

fn error_code(error: &mysql_async::Error) -> Option<u16> {
    match error {
        mysql_async::Error::Server(error) => Some(error.code),
        _ => None,
    }
}

fn is_refusal(error: &mysql_async::Error) -> bool {
    error_code(error).is_some_and(|code| REFUSALS.contains(&code))
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        use mysql_async::{Error as Cause, IoError};
        let refused = is_refusal(&error);
        match error {
            Cause::Server(error) if refused => Self::Refused(error.message),
            Cause::Server(error) => Self::Unavailable(error.message),
            Cause::Io(IoError::Io(cause)) => cause.into(),
            Cause::Io(IoError::Tls(cause)) => Self::Refused(format!("TLS: {cause}")),
            // Its text is the packet, which may hold a row.
            Cause::Driver(mysql_async::DriverError::UnexpectedPacket { .. }) => {
                Self::unavailable("it sent an unexpected packet")
            }
            other => Self::unavailable(other),
        }
    }
}
