//! The followed tables, as `information_schema` describes them now.
//!
//! By default the binlog names no columns, so rows are read by this description. That is safe
//! because any statement that could change it clears the namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::MySql;
use super::cascade::{self, Cascade};
use super::column::Kind;
use super::setup::{Server, quoted, typed};
use crate::error::{Error, Problem};
use crate::rule::{Rule, TableColumn};

const COLUMNS: &str = "
    SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, CHARACTER_SET_NAME, COLLATION_NAME, EXTRA
    FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?
    ORDER BY ORDINAL_POSITION";

const TABLE_TYPE: &str =
    "SELECT TABLE_TYPE FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Name {
    pub schema: String,
    pub table: String,
}

impl Name {
    /// Whether case matters depends on the server, and evicting too much is harmless.
    pub fn folded(&self) -> Self {
        Self {
            schema: self.schema.to_lowercase(),
            table: self.table.to_lowercase(),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", quoted(&self.schema), quoted(&self.table))
    }
}

#[derive(PartialEq, Hash)]
pub(super) struct Table {
    pub name: Name,
    /// Empty if the table does not exist, or the user cannot see it.
    pub columns: Vec<TableColumn<Kind>>,
    is_view: bool,
}

#[derive(PartialEq, Hash)]
pub(super) struct Catalog {
    /// One for each rule.
    pub tables: Vec<Table>,
    /// The tables whose changes reach a followed table through foreign keys, by folded name.
    pub cascades: BTreeMap<Name, Cascade>,
    /// Tables whose foreign keys the user may not read.
    hidden: Vec<Name>,
}

impl Catalog {
    pub async fn read(source: &mut MySql, server: &Server, rules: &[Rule]) -> Result<Self, Error> {
        let connection = &mut source.connection;
        let mut tables = Vec::new();
        for rule in rules {
            let schema = rule.table.schema.as_deref().or(source.address.database());
            let name = Name {
                schema: schema.unwrap_or_default().to_owned(),
                table: rule.table.name.clone(),
            };
            let kinds = connection
                .exec(TABLE_TYPE, (&name.schema, &name.table))
                .await?;
            tables.push(Table {
                is_view: typed::<String>(kinds)?
                    .iter()
                    .any(|kind| kind.contains("VIEW")),
                columns: read_columns(connection, &name).await?,
                name,
            });
        }
        let exposed = (tables.iter())
            .filter(|table| !table.columns.is_empty() && !table.is_view && !server.logs_cascades())
            .map(|table| table.name.clone());
        let (cascades, hidden) = cascade::trace(connection, exposed.collect()).await?;
        Ok(Self {
            tables,
            cascades,
            hidden,
        })
    }

    pub fn problems(&self, server: &Server, rules: &[Rule]) -> Vec<Problem> {
        let grant = |name: &Name| format!("GRANT SELECT ON {name} TO {};", server.account);
        let mut problems = Vec::new();
        for (rule, table) in rules.iter().zip(&self.tables) {
            if table.name.schema.is_empty() {
                let fault = "needs a database: write `database.table`, or put one in the URL";
                problems.push(rule.problem_with_table(fault));
            } else if table.columns.is_empty() {
                let problem = rule.problem_with_table("does not exist, or the user may not see it");
                problems.push(problem.fixed_by(grant(&table.name)));
            } else if table.is_view {
                problems.push(rule.problem_with_table("is a view, so it is not in the binlog"));
            } else {
                problems.extend(rule.problems_with(&table.columns));
            }
        }
        problems.extend(self.hidden.iter().map(|name| {
            Problem::new(format!("the user may not read the definition of {name}"))
                .fixed_by(grant(name))
        }));
        problems
    }

    pub fn schemas(&self) -> impl Iterator<Item = &str> {
        let schemas = self.tables.iter().map(|table| table.name.schema.as_str());
        schemas.collect::<BTreeSet<_>>().into_iter()
    }

    /// The folded name of every table whose changes matter.
    pub fn watched(&self) -> Vec<Name> {
        let followed = self.tables.iter().map(|table| table.name.folded());
        followed.chain(self.cascades.keys().cloned()).collect()
    }
}

pub(super) async fn read_columns(
    connection: &mut Conn,
    name: &Name,
) -> Result<Vec<TableColumn<Kind>>, Error> {
    type Fields = (
        String,
        String,
        String,
        Option<String>,
        Option<String>,
        String,
    );
    let rows = typed::<Fields>(
        connection
            .exec(COLUMNS, (&name.schema, &name.table))
            .await?,
    )?;
    let describe = |(name, data_type, type_name, charset, collation, extra): Fields| TableColumn {
        name,
        kind: Kind::of(&data_type, &type_name, charset, collation.as_deref()),
        type_name,
        logged: !extra.contains("VIRTUAL"),
    };
    Ok(rows.into_iter().map(describe).collect())
}
