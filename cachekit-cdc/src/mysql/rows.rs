//! Turns an event of rows into evictions.

use std::collections::HashMap;

use mysql_async::binlog::events::{RowsEventData, TableMapEvent};
use mysql_async::{Conn, Value};

use super::cascade::Cascade;
use super::catalog::{Catalog, Name};
use super::column::Kind;
use super::layout::{Change, Field, Layout};
use super::setup::{quoted, select_one};
use crate::batch::Batch;
use crate::error::Error;
use crate::rule::{ColumnIndexes, Row, Rule, TableColumn};
use crate::source::with_timeout;

/// How many texts one query converts.
const CONVERSIONS: usize = 256;

/// The followed tables, by folded name. Several share one if they differ only in case.
pub(super) struct Tables<'a>(HashMap<Name, Vec<Followed<'a>>>);

struct Followed<'a> {
    name: Name,
    columns: Vec<TableColumn<Kind>>,
    rules: Vec<(&'a Rule, ColumnIndexes)>,
}

impl<'a> Tables<'a> {
    pub fn new(rules: &'a [Rule], catalog: &Catalog) -> Self {
        let mut tables = HashMap::<_, Vec<Followed>>::new();
        for (rule, table) in rules.iter().zip(&catalog.tables) {
            let namesakes = tables.entry(table.name.folded()).or_default();
            let rule = (rule, rule.indexes_in(&table.columns));
            match namesakes.iter_mut().find(|known| known.name == table.name) {
                Some(known) => known.rules.push(rule),
                None => namesakes.push(Followed {
                    name: table.name.clone(),
                    columns: table.columns.clone(),
                    rules: vec![rule],
                }),
            }
        }
        Self(tables)
    }

    fn find(&self, name: &Name) -> Option<&Followed<'a>> {
        let namesakes = self.0.get(&name.folded())?;
        let exact = namesakes.iter().find(|table| table.name == *name);
        exact.or(namesakes.first())
    }

    /// Adds the event's evictions to `batch`, and says whether it may have had any.
    pub async fn add(
        &self,
        (event, map): (&RowsEventData<'_>, &TableMapEvent<'_>),
        catalog: &Catalog,
        connection: &mut Conn,
        batch: &mut Batch,
    ) -> Result<bool, Error> {
        let name = Name {
            schema: map.database_name().into_owned(),
            table: map.table_name().into_owned(),
        };
        let (followed, cascade) = (self.find(&name), catalog.cascades.get(&name.folded()));
        let columns = followed.map(|table| &table.columns);
        let Some(columns) = columns.or(cascade.map(|parent| &parent.columns)) else {
            return Ok(false);
        };
        let layout = Layout::of(map, columns);
        let Some((changes, layout)) =
            layout.and_then(|layout| Some((layout.split(event)?, layout)))
        else {
            batch.clear(|| format!("a change to {name} could not be decoded"));
            return Ok(true);
        };
        let cascaded = cascade
            .is_some_and(|cascade| changes.iter().any(|change| may_cascade(cascade, change)));
        if cascaded {
            batch.clear(|| {
                format!("a change to {name} may have cascaded, which the binlog does not show")
            });
        }
        let Some(followed) = followed else {
            // Only a transaction that evicts is ever checked for visibility, and then forgotten.
            return Ok(cascaded);
        };
        let decode = |row: Option<Vec<Field>>| Some(followed.decode(&layout, row?));
        let mut changes: Vec<_> = changes.into_iter().map(|rows| rows.map(decode)).collect();
        followed.convert_text(&mut changes, connection).await?;
        for change in &changes {
            for (rule, indexes) in &followed.rules {
                let row = |values: &Vec<_>| followed.row(rule, indexes, values);
                let [old, new] = change.each_ref().map(|values| values.as_ref().map(row));
                batch.add_change(rule, old.as_ref(), new.as_ref());
            }
        }
        Ok(true)
    }
}

impl Followed<'_> {
    /// The values of the columns that the rules use, and `None` for the rest.
    fn decode(&self, layout: &Layout, fields: Vec<Field<'_>>) -> Vec<Option<Value>> {
        let mut values = vec![None; fields.len()];
        for (_, used) in &self.rules {
            for &index in used.cells.iter().chain([&used.version]).flatten() {
                if let Some(&field) = fields.get(index) {
                    values[index] = layout.value(index, field);
                }
            }
        }
        values
    }

    fn row(&self, rule: &Rule, indexes: &ColumnIndexes, values: &[Option<Value>]) -> Row {
        let value = |index: usize| values.get(index)?.as_ref();
        let cell = |index: usize| self.columns[index].kind.cell(value(index)?);
        let version = |index: usize| self.columns[index].kind.version(value(index)?);
        rule.row(indexes, cell, version)
    }

    /// Has the server turn text into UTF-8, exactly as it does for the application.
    async fn convert_text(
        &self,
        changes: &mut [Change<Option<Value>>],
        connection: &mut Conn,
    ) -> Result<(), Error> {
        let mut foreign: Vec<(&str, &mut Value)> = Vec::new();
        for values in changes.iter_mut().flatten().flatten() {
            for (column, value) in self.columns.iter().zip(values) {
                if let Some(value) = value
                    && let Some(charset) = column.kind.foreign_charset(value)
                {
                    foreign.push((charset, value));
                }
            }
        }
        for texts in foreign.chunks_mut(CONVERSIONS) {
            let conversions: Vec<_> = texts
                .iter()
                .map(|(charset, value)| conversion(charset, value))
                .collect();
            let sql = format!("SELECT {}", conversions.join(", "));
            let converted: mysql_async::Row = with_timeout(select_one(connection, &sql)).await?;
            for ((_, value), text) in texts.iter_mut().zip(converted.unwrap()) {
                **value = text;
            }
        }
        Ok(())
    }
}

fn conversion(charset: &str, value: &Value) -> String {
    let bytes = if let Value::Bytes(bytes) = value {
        bytes.as_slice()
    } else {
        &[]
    };
    let hex = hex::encode(bytes);
    format!(
        "CONVERT(CONVERT(X'{hex}' USING {}) USING utf8mb4) AS t",
        quoted(charset)
    )
}

fn may_cascade(cascade: &Cascade, change: &Change<Field<'_>>) -> bool {
    match change {
        [Some(_), None] => cascade.on_delete,
        [Some(old), Some(new)] => cascade
            .on_update
            .iter()
            .any(|&index| old.get(index) != new.get(index)),
        [None, _] => false,
    }
}
