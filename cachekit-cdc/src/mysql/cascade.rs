//! Foreign keys' actions, which InnoDB carries out without a trace in the binlog.
//!
//! All that can be seen is the change to the parent, so that change clears the namespace.

use std::collections::{BTreeMap, BTreeSet};

use mysql_async::Conn;

use super::catalog::{Name, read_columns};
use super::column::Kind;
use super::setup::select;
use crate::error::Error;
use crate::rule::{TableColumn, TableName};

/// Which changes to a parent table spread to its children.
#[derive(Default, PartialEq, Hash)]
pub(super) struct Cascade {
    pub on_delete: bool,
    /// The indexes of the columns whose updates do.
    pub on_update: BTreeSet<usize>,
    pub columns: Vec<TableColumn<Kind>>,
}

/// Finds every ancestor of `children` through acting foreign keys, and the tables on the way
/// that the user may not read.
pub(super) async fn trace(
    connection: &mut Conn,
    mut children: Vec<Name>,
) -> Result<(BTreeMap<Name, Cascade>, Vec<Name>), Error> {
    let (mut cascades, mut hidden) = (BTreeMap::<Name, Cascade>::new(), Vec::new());
    let mut visited = BTreeSet::new();
    while let Some(child) = children.pop() {
        if !visited.insert(child.clone()) {
            continue;
        }
        // MariaDB hides foreign keys in `information_schema` from a user who may only SELECT.
        let show = format!("SHOW CREATE TABLE {child}");
        let definitions = match select::<(String, Vec<u8>)>(connection, &show).await {
            Err(Error::Refused(_)) => {
                hidden.push(child);
                continue;
            }
            result => result?,
        };
        let definition = definitions
            .first()
            .map(|(_, text)| String::from_utf8_lossy(text));
        for line in definition.unwrap_or_default().lines() {
            let Some(key) = ForeignKey::acting(line, &child.schema) else {
                continue;
            };
            let columns = read_columns(connection, &key.parent).await?;
            let cascade = cascades.entry(key.parent.folded()).or_default();
            cascade.on_delete |= key.on_delete;
            let referenced = (columns.iter().enumerate())
                .filter(|(_, column)| key.on_update.contains(&column.name.to_lowercase()));
            cascade.on_update.extend(referenced.map(|(index, _)| index));
            if columns.is_empty() {
                hidden.push(key.parent);
            } else {
                children.push(key.parent);
            }
            cascade.columns = columns;
        }
    }
    Ok((cascades, hidden))
}

#[derive(Debug, PartialEq)]
struct ForeignKey {
    parent: Name,
    on_delete: bool,
    /// The parent's columns in lower case, if updating them acts.
    on_update: Vec<String>,
}

impl ForeignKey {
    /// Reads one line of `SHOW CREATE TABLE`, if it is a foreign key with an action.
    fn acting(line: &str, schema: &str) -> Option<Self> {
        let constraint = line.trim_start().strip_prefix("CONSTRAINT ")?;
        let (_, reference) = constraint.split_once("`) REFERENCES ")?;
        let (parent, rest) = reference.split_once(" (`")?;
        let (columns, actions) = rest.rsplit_once("`)")?;
        let acts = |event| {
            ["CASCADE", "SET"]
                .iter()
                .any(|action| actions.contains(&format!("ON {event} {action}")))
        };
        let columns = columns.split('`').step_by(2).filter(|_| acts("UPDATE"));
        let parent = TableName::parse(parent)?;
        (acts("DELETE") || acts("UPDATE")).then(|| Self {
            parent: Name {
                schema: parent.schema.unwrap_or_else(|| schema.to_owned()),
                table: parent.name,
            },
            on_delete: acts("DELETE"),
            on_update: columns.map(str::to_lowercase).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_foreign_keys_with_an_action_count() {
        let key = "  CONSTRAINT `fk` FOREIGN KEY (`a`, `b`) REFERENCES `crm`.`users` (`Org`, `id`)";
        let read = |actions| ForeignKey::acting(&format!("{key}{actions},"), "shop");
        assert_eq!(read(""), None);
        assert_eq!(read(" ON DELETE RESTRICT ON UPDATE NO ACTION"), None);
        let on_update = read(" ON DELETE RESTRICT ON UPDATE CASCADE").unwrap();
        assert_eq!(on_update.parent.to_string(), "`crm`.`users`");
        assert_eq!(
            (on_update.on_delete, on_update.on_update),
            (false, vec!["org".into(), "id".into()])
        );
        let on_delete = read(" ON DELETE SET NULL").unwrap();
        assert_eq!((on_delete.on_delete, on_delete.on_update), (true, vec![]));
    }
}
