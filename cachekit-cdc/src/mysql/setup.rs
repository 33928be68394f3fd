//! The server's settings and the user's privileges.

use std::collections::HashMap;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, Row};

use super::catalog::Catalog;
use super::position::{self, Position};
use super::{MySql, is_refusal};
use crate::error::{Error, Problem};

const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', 'server_id', \
    'server_uuid', 'log_bin', 'binlog_format', 'binlog_row_image', 'log_bin_compress', 'gtid_mode', \
    'read_only', 'log_slave_updates', 'log_replica_updates', 'innodb_native_foreign_keys')";

const TURN_ON_GTIDS: &str = "\
SET PERSIST enforce_gtid_consistency = ON;
SET GLOBAL gtid_mode = OFF_PERMISSIVE;
SET GLOBAL gtid_mode = ON_PERMISSIVE;
SET PERSIST gtid_mode = ON; -- with replicas, finish each step on every server first";

pub(super) struct Server {
    variables: HashMap<String, String>,
    /// As `GRANT` takes it.
    pub account: String,
}

impl Server {
    pub async fn read(source: &mut MySql) -> Result<Self, Error> {
        let connection = &mut source.connection;
        let variables = select::<(String, String)>(connection, VARIABLES).await?;
        let account: String = select_one(connection, "SELECT CURRENT_USER()").await?;
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        Ok(Self {
            variables: variables.into_iter().collect(),
            account: format!("{}@{}", quoted(user), quoted(host)),
        })
    }

    fn is(&self, variable: &str, value: &str) -> bool {
        self.variables
            .get(variable)
            .is_some_and(|held| held == value)
    }

    pub fn is_mariadb(&self) -> bool {
        self.variables
            .get("version")
            .is_some_and(|version| version.contains("MariaDB"))
    }

    /// Since 9.6, MySQL carries out foreign keys' actions where the binlog sees them.
    pub fn logs_cascades(&self) -> bool {
        self.is("innodb_native_foreign_keys", "OFF")
    }

    /// A position means nothing on any other server.
    pub fn identity(&self) -> [Option<&String>; 2] {
        ["server_id", "server_uuid"].map(|name| self.variables.get(name))
    }

    pub fn problems(&self) -> Vec<Problem> {
        if !self.is("log_bin", "ON") {
            let fault = "the binlog is off; restart the server with --log-bin --binlog-format=ROW";
            return vec![Problem::new(fault)];
        }
        let mut problems = Vec::new();
        let wanted = [
            ("binlog_format", "ROW"),
            ("binlog_row_image", "FULL"),
            ("log_bin_compress", "OFF"),
        ];
        for (name, value) in wanted {
            if let Some(held) = self.variables.get(name).filter(|held| *held != value) {
                let fix = match self.is_mariadb() {
                    true => {
                        format!("SET GLOBAL {name} = {value}; -- and in the server's option file")
                    }
                    false => format!("SET PERSIST {name} = {value};"),
                };
                problems.push(Problem::new(format!("{name} is {held}, not {value}")).fixed_by(fix));
            }
        }
        if !self.is_mariadb() && !self.is("gtid_mode", "ON") {
            let fault = "gtid_mode is not ON, so nothing tells when a change has become visible";
            problems.push(Problem::new(fault).fixed_by(TURN_ON_GTIDS));
        }
        let logs_replicated =
            self.is("log_replica_updates", "ON") || self.is("log_slave_updates", "ON");
        if self.is("read_only", "ON") && !logs_replicated {
            problems.push(Problem::new(
                "this replica does not log what it replicates; connect to the primary",
            ));
        }
        problems
    }
}

impl MySql {
    /// Tries what CDC will do, since grants through roles are hard to read.
    pub(super) async fn problems_with_access(
        &mut self,
        server: &Server,
        catalog: &Catalog,
    ) -> Result<Vec<Problem>, Error> {
        if !server.is("log_bin", "ON") {
            return Ok(Vec::new());
        }
        let trial = async {
            let status = binlog_status(&mut self.connection).await?;
            position::start_at(&self.address, &status.end).await?;
            Ok(status)
        };
        let status = match trial.await {
            Err(Error::Refused(_)) => {
                let grant = "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO";
                let problem = Problem::new("the user may not read the binlog");
                return Ok(vec![
                    problem.fixed_by(format!("{grant} {};", server.account)),
                ]);
            }
            result => result?,
        };
        let left_out = catalog.schemas().filter(|schema| !status.covers(schema));
        let fault = "is left out of the binlog by binlog-do-db or binlog-ignore-db";
        Ok(left_out
            .map(|schema| Problem::new(format!("the database {schema} {fault}")))
            .collect())
    }
}

pub(super) struct BinlogStatus {
    pub end: Position,
    only: String,
    ignored: String,
}

impl BinlogStatus {
    fn covers(&self, schema: &str) -> bool {
        let lists = |list: &str| list.split(',').any(|name| name == schema);
        if self.only.is_empty() {
            !lists(&self.ignored)
        } else {
            lists(&self.only)
        }
    }
}

pub(super) async fn binlog_status(connection: &mut Conn) -> Result<BinlogStatus, Error> {
    // MySQL 8.4 knows only the second, and MariaDB only the first.
    let row: Option<Row> = match connection.query_first("SHOW MASTER STATUS").await {
        Err(error) if !is_refusal(&error) => {
            connection.query_first("SHOW BINARY LOG STATUS").await?
        }
        result => result?,
    };
    let status = row.and_then(|row| {
        Some(BinlogStatus {
            end: Position::new(row.get_opt(0)?.ok()?, row.get_opt(1)?.ok()?),
            only: row.get_opt(2)?.ok()?,
            ignored: row.get_opt(3)?.ok()?,
        })
    });
    status.ok_or_else(|| Error::unavailable("its binlog is off"))
}

/// The driver's own typed queries panic on a row of other types.
pub(super) fn typed<T: FromRow>(rows: Vec<Row>) -> Result<Vec<T>, Error> {
    let rows = rows.into_iter().map(T::from_row_opt);
    let rows: Result<_, _> = rows.collect();
    rows.map_err(|_| Error::unavailable("it sent a row of unexpected types"))
}

pub(super) async fn select<T: FromRow>(connection: &mut Conn, sql: &str) -> Result<Vec<T>, Error> {
    typed(connection.query(sql).await?)
}

pub(super) async fn select_one<T: FromRow>(connection: &mut Conn, sql: &str) -> Result<T, Error> {
    let row = select(connection, sql).await?.pop();
    row.ok_or_else(|| Error::unavailable("it sent no row"))
}

pub(super) fn quoted(identifier: &str) -> String {
    format!("`{}`", identifier.replace('`', "``"))
}
