//! Turns an event of rows into evictions.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mysql_async::binlog::events::{RowsEventData, TableMapEvent};
use mysql_async::binlog::row::BinlogRow;
use mysql_async::binlog::value::BinlogValue;
use mysql_async::{Conn, Value};

use super::cascade::Cascade;
use super::catalog::{Catalog, Name};
use super::column::Kind;
use super::setup::{quoted, select_one};
use crate::batch::Batch;
use crate::cell::Cell;
use crate::error::Error;
use crate::rule::{ColumnIndexes, Row, Rule, TableColumn};
use crate::source::with_timeout;

/// How many texts one query converts.
const CONVERSIONS: usize = 256;

/// A row by column, with `None` for what the event leaves out.
type Image = Vec<Option<Value>>;

/// A row before and after.
type Change = [Option<Image>; 2];

/// The followed tables, by folded name.
pub(super) struct Tables<'a>(HashMap<Name, Followed<'a>>);

struct Followed<'a> {
    columns: Vec<TableColumn<Kind>>,
    rules: Vec<(&'a Rule, ColumnIndexes)>,
}

impl<'a> Tables<'a> {
    pub fn new(rules: &'a [Rule], catalog: &Catalog) -> Self {
        let mut tables = HashMap::new();
        for (rule, table) in rules.iter().zip(&catalog.tables) {
            let followed = tables
                .entry(table.name.folded())
                .or_insert_with(|| Followed {
                    columns: table.columns.clone(),
                    rules: Vec::new(),
                });
            let indexes = rule.indexes_in(&followed.columns);
            followed.rules.push((rule, indexes));
        }
        Self(tables)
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
            schema: map.database_name().to_lowercase(),
            table: map.table_name().to_lowercase(),
        };
        let (followed, cascade) = (self.0.get(&name), catalog.cascades.get(&name));
        if followed.is_none() && cascade.is_none() {
            return Ok(false);
        }
        // The driver's decoder is not proof against every value of every server.
        let Ok(Some(mut changes)) = catch_unwind(AssertUnwindSafe(|| decode(event, map))) else {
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
        followed.convert_text(&mut changes, connection).await?;
        for change in &changes {
            for (rule, indexes) in &followed.rules {
                let [old, new] = change
                    .each_ref()
                    .map(|image| Some(followed.row(indexes, image.as_ref()?)));
                batch.add_change(rule, old.as_ref(), new.as_ref());
            }
        }
        Ok(true)
    }
}

impl Followed<'_> {
    fn row(&self, indexes: &ColumnIndexes, image: &Image) -> Row {
        let column =
            |index: Option<usize>| Some((&self.columns[index?].kind, image.get(index?)?.as_ref()?));
        let cell =
            |index: &Option<usize>| column(*index).and_then(|(kind, value)| kind.cell(value));
        Row {
            cells: indexes
                .cells
                .iter()
                .map(|index| cell(index).unwrap_or(Cell::UNKNOWN))
                .collect(),
            version: column(indexes.version).and_then(|(kind, value)| kind.version(value)),
        }
    }

    /// Has the server turn text into UTF-8, exactly as it does for the application.
    async fn convert_text(
        &self,
        changes: &mut [Change],
        connection: &mut Conn,
    ) -> Result<(), Error> {
        let is_used = |index| {
            self.rules
                .iter()
                .any(|(_, indexes)| indexes.cells.contains(&Some(index)))
        };
        let mut foreign: Vec<(&str, &mut Value)> = Vec::new();
        for image in changes.iter_mut().flatten().flatten() {
            for (index, (column, value)) in self.columns.iter().zip(image).enumerate() {
                if let Some(value) = value
                    && let Some(charset) = column.kind.foreign_charset(value)
                    && is_used(index)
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

fn decode(event: &RowsEventData<'_>, map: &TableMapEvent<'_>) -> Option<Vec<Change>> {
    let [before, after] =
        [event.columns_before_image(), event.columns_after_image()].map(|present| {
            present
                .into_iter()
                .flat_map(|bits| bits.iter().by_vals())
                .collect::<Vec<_>>()
        });
    let changes = event.rows(map).map(|change| {
        let (old, new) = change.ok()?;
        Some([
            old.map(|row| image(row, &before)),
            new.map(|row| image(row, &after)),
        ])
    });
    changes.collect()
}

fn image(row: BinlogRow, present: &[bool]) -> Image {
    let mut values = row.unwrap().into_iter();
    let mut next = || match values.next()? {
        BinlogValue::Value(value) => Some(value),
        BinlogValue::Jsonb(_) | BinlogValue::JsonDiff(_) => None,
    };
    present
        .iter()
        .map(|&present| if present { next() } else { None })
        .collect()
}

fn may_cascade(cascade: &Cascade, change: &Change) -> bool {
    match change {
        [Some(_), None] => cascade.on_delete,
        [Some(old), Some(new)] => cascade
            .on_update
            .iter()
            .any(|&index| old.get(index) != new.get(index)),
        [None, _] => false,
    }
}
