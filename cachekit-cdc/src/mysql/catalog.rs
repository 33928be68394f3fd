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
use crate::rule::{Row, Rule, TableColumn};

const COLUMNS: &str = "
    SELECT ORDINAL_POSITION, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, CHARACTER_SET_NAME, EXTRA
    FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?
    ORDER BY ORDINAL_POSITION";

const TABLE: &str = "
    SELECT TABLE_SCHEMA, TABLE_NAME, TABLE_TYPE FROM information_schema.TABLES
    WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";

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
    /// In the case in which the server holds it.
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
        let mut tables = Vec::new();
        for rule in rules {
            tables.push(Table::read(source, rule).await?);
        }
        let exposed = (tables.iter())
            .filter(|table| !table.columns.is_empty() && !table.is_view && !server.logs_cascades())
            .map(|table| table.name.clone());
        let (cascades, hidden) = cascade::trace(&mut source.connection, exposed.collect()).await?;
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

impl Table {
    pub async fn read(source: &mut MySql, rule: &Rule) -> Result<Self, Error> {
        let schema = rule.table.schema.as_deref().or(source.address.database());
        let given = (
            schema.unwrap_or_default().to_owned(),
            rule.table.name.clone(),
        );
        let found =
            typed::<(String, String, String)>(source.connection.exec(TABLE, &given).await?)?;
        let (schema, table, kind) =
            (found.into_iter().next()).unwrap_or((given.0, given.1, String::new()));
        let name = Name { schema, table };
        Ok(Self {
            columns: read_columns(&mut source.connection, &name).await?,
            is_view: kind.contains("VIEW"),
            name,
        })
    }

    pub async fn sample(&self, rule: &Rule, connection: &mut Conn) -> Result<Option<Row>, Error> {
        if self.columns.is_empty() {
            return Ok(None);
        }
        let indexes = rule.indexes_in(&self.columns);
        let selected = self.columns.iter().enumerate().map(|(index, column)| {
            match indexes.cells.contains(&Some(index)) {
                true => column.kind.as_in_the_binlog(&quoted(&column.name)),
                false => "NULL".to_owned(),
            }
        });
        let selected = selected.collect::<Vec<_>>().join(", ");
        let sql = format!("SELECT {selected} FROM {} LIMIT 1", self.name);
        let row: Option<mysql_async::Row> = connection.exec_first(sql, ()).await?;
        Ok(row.map(|row| {
            let cell = |index: usize| self.columns[index].kind.cell(row.as_ref(index)?);
            rule.row(&indexes, cell, |_| None)
        }))
    }
}

/// The table's columns at their places in the binlog's rows. Those that the user may not see are
/// in the rows too, and get an entry with no name.
pub(super) async fn read_columns(
    connection: &mut Conn,
    name: &Name,
) -> Result<Vec<TableColumn<Kind>>, Error> {
    type Fields = (u16, String, String, String, Option<String>, String);
    let rows = connection.exec(COLUMNS, (&name.schema, &name.table));
    let hidden = TableColumn {
        name: String::new(),
        type_name: String::new(),
        kind: Kind::Other,
        logged: true,
    };
    let mut columns = Vec::new();
    for (ordinal, name, data_type, type_name, charset, extra) in typed::<Fields>(rows.await?)? {
        columns.resize(usize::from(ordinal).saturating_sub(1), hidden.clone());
        columns.push(TableColumn {
            name,
            kind: Kind::of(&data_type, &type_name, charset),
            type_name,
            logged: !extra.contains("VIRTUAL"),
        });
    }
    Ok(columns)
}
