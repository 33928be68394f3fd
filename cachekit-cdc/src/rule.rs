//! One `[[table]]` of the config, and the keys and tags that it gives a row.

use std::fmt;
use std::hash::{Hash, Hasher};

use cachekit::{Key, KeyTemplate, Version};

use crate::cell::Cell;
use crate::error::Problem;
use crate::spelling::Spellings;

/// The most keys that one template may give one row, over all spellings of its columns.
const MAX_SPELLINGS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Rule {
    pub table: TableName,
    pub line: usize,
    /// The columns that the templates name, each once.
    pub columns: Vec<Column>,
    pub keys: Vec<Template>,
    pub tags: Vec<Template>,
    pub version: Option<Column>,
}

/// A table's column, as the config names it.
#[derive(Debug)]
pub(crate) struct Column {
    pub name: String,
    pub line: usize,
    pub spellings: Spellings,
}

#[derive(Debug)]
pub(crate) struct Template {
    pub text: String,
    pub parsed: KeyTemplate,
    /// For each placeholder, its index in [`Rule::columns`].
    pub columns: Vec<usize>,
}

/// What a rule needs of a row, before or after a change.
#[derive(Debug, Default)]
pub(crate) struct Row {
    /// One for each of [`Rule::columns`].
    pub cells: Vec<Cell>,
    pub version: Option<Version>,
}

/// What a column's type allows.
pub(crate) trait ColumnType {
    fn suits_a_key(&self) -> bool;
    fn suits_a_version(&self) -> bool;
}

/// A table's column, as the database describes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TableColumn<T> {
    /// Empty for a column that the database hides.
    pub name: String,
    pub type_name: String,
    pub kind: T,
    /// Whether the log carries its values.
    pub logged: bool,
}

/// Where a rule's columns are in a table's rows. `None` for one that is missing.
#[derive(Debug)]
pub(crate) struct ColumnIndexes {
    pub cells: Vec<Option<usize>>,
    pub version: Option<usize>,
}

impl Rule {
    pub fn indexes_among(&self, names: &[&str]) -> ColumnIndexes {
        let find = |column: &Column| column.index_among(names);
        ColumnIndexes {
            cells: self.columns.iter().map(find).collect(),
            version: self.version.as_ref().and_then(find),
        }
    }

    pub fn indexes_in<T>(&self, columns: &[TableColumn<T>]) -> ColumnIndexes {
        self.indexes_among(&names_of(columns))
    }

    /// Builds a row from the columns at `indexes`, which `cell` and `version` read.
    pub fn row(
        &self,
        indexes: &ColumnIndexes,
        cell: impl Fn(usize) -> Option<Cell>,
        version: impl Fn(usize) -> Option<Version>,
    ) -> Row {
        let cells = self
            .columns
            .iter()
            .zip(&indexes.cells)
            .map(|(column, index)| {
                column
                    .spellings
                    .of(index.and_then(&cell).unwrap_or(Cell::UNKNOWN))
            });
        Row {
            cells: cells.collect(),
            version: indexes.version.and_then(version),
        }
    }

    /// Checks that each column exists and has a type that its use allows.
    pub fn problems_with<T: ColumnType>(&self, columns: &[TableColumn<T>]) -> Vec<Problem> {
        let names = names_of(columns);
        let shown = names.iter().copied().filter(|name| !name.is_empty());
        let shown = shown.collect::<Vec<_>>().join(", ");
        let check = |column: &Column, suits: fn(&T) -> bool, otherwise: &str| {
            let (line, name, table) = (column.line, &column.name, &self.table);
            let fault = match column.index_among(&names).map(|index| &columns[index]) {
                None => format!("does not exist; the columns are {shown}"),
                Some(found) if !found.logged => "is generated, so it is not in the log".to_owned(),
                Some(found) if suits(&found.kind) => return None,
                Some(found) => format!("has the type {}, {otherwise}", found.type_name),
            };
            Some(Problem::new(format!(
                "config line {line}: the column {name:?} of {table} {fault}"
            )))
        };
        let unspellable = "which Rust types write in too many ways to make a key from; \
            use an integer, text, uuid, boolean, enum or date column, or a tag without this one";
        let unordered = "and a version must be an integer or a timestamp";
        let in_keys = self.columns.iter();
        let as_version = self.version.iter();
        (in_keys.filter_map(|column| check(column, T::suits_a_key, unspellable)))
            .chain(as_version.filter_map(|column| check(column, T::suits_a_version, unordered)))
            .collect()
    }

    pub fn problem_with_table(&self, fault: &str) -> Problem {
        let (line, table) = (self.line, &self.table);
        Problem::new(format!("config line {line}: the table {table} {fault}"))
    }
}

/// Leaves out line numbers, so that editing a comment does not clear the cache.
impl Hash for Rule {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.table.hash(state);
        for templates in [&self.keys, &self.tags] {
            let texts: Vec<_> = templates.iter().map(|template| &template.text).collect();
            texts.hash(state);
        }
        self.version.as_ref().map(|column| &column.name).hash(state);
        for column in &self.columns {
            column.spellings.hash(state);
        }
    }
}

fn names_of<T>(columns: &[TableColumn<T>]) -> Vec<&str> {
    columns.iter().map(|column| column.name.as_str()).collect()
}

impl Column {
    pub fn new(name: &str, line: usize) -> Self {
        Self {
            name: name.to_owned(),
            line,
            spellings: Spellings::Usual(Default::default()),
        }
    }

    fn index_among(&self, names: &[&str]) -> Option<usize> {
        let in_any_case = |name: &&str| name.eq_ignore_ascii_case(&self.name);
        let exact = names.iter().position(|name| *name == self.name);
        exact.or_else(|| names.iter().position(in_any_case))
    }
}

impl Template {
    /// Every key that a reader of `row` may have used, or `None` if they cannot be known.
    pub fn keys_of(&self, row: &Row) -> Option<impl Iterator<Item = Key>> {
        let spellings = |column: &usize| row.cells[*column].spellings();
        let count = (self.columns.iter())
            .try_fold(1_usize, |count, column| {
                count.checked_mul(spellings(column).len())
            })
            .filter(|count| (1..=MAX_SPELLINGS).contains(count))?;
        Some((0..count).map(move |mut combination| {
            let choose = |column| {
                let choices = spellings(column);
                let chosen = &choices[combination % choices.len()];
                combination /= choices.len();
                chosen
            };
            let values: Vec<_> = self.columns.iter().map(choose).collect();
            self.parsed.render(&values)
        }))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

impl TableName {
    /// Reads `table` or `schema.table`. Either part may be in double quotes or backticks.
    pub fn parse(text: &str) -> Option<Self> {
        let (first, rest) = identifier(text.trim())?;
        if rest.is_empty() {
            return Some(Self {
                schema: None,
                name: first.to_owned(),
            });
        }
        let (second, rest) = identifier(rest.strip_prefix('.')?)?;
        rest.is_empty().then(|| Self {
            schema: Some(first.to_owned()),
            name: second.to_owned(),
        })
    }
}

fn identifier(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = match text.chars().next()? {
        quote @ ('"' | '`') => text[1..].split_once(quote)?,
        _ => text.split_at(text.find('.').unwrap_or(text.len())),
    };
    (!name.is_empty() && !name.contains(char::is_control)).then_some((name, rest))
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(schema) = &self.schema {
            write!(f, "{schema}.")?;
        }
        f.write_str(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_name_may_be_qualified_and_quoted() {
        let parts = |text| TableName::parse(text).map(|table| (table.schema, table.name));
        assert_eq!(parts("products"), Some((None, "products".into())));
        assert_eq!(parts("`a.b`"), Some((None, "a.b".into())));
        assert_eq!(
            parts("shop.\"Order Lines\""),
            Some((Some("shop".into()), "Order Lines".into()))
        );
        for bad in ["", ".", "a.", ".a", "a.b.c", "\"a", "\"a\"b", "a\0"] {
            assert_eq!(parts(bad), None, "{bad:?}");
        }
    }
}
