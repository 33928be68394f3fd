//! The keys of one real row, for a person to compare with the keys that the service reads.

use crate::rule::{Row, Rule, Template};

/// What a change to one row of a table would evict. See [`Cdc::samples`](crate::Cdc::samples).
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Sample {
    /// The table, as the config names it.
    pub table: String,
    /// Whether it has a row that the user may read. If not, the lists are empty.
    pub has_row: bool,
    /// The row's keys, in every spelling.
    pub keys: Vec<String>,
    /// The row's tags, in every spelling.
    pub tags: Vec<String>,
    /// Whether some of its keys cannot be known, so that the change would clear the namespace.
    pub clears: bool,
}

impl Sample {
    pub(crate) fn of(rule: &Rule, row: Option<&Row>) -> Self {
        let mut clears = false;
        let mut render = |templates: &[Template]| {
            let mut texts = Vec::new();
            for keys in templates.iter().filter_map(|one| Some(one.keys_of(row?))) {
                clears |= keys.is_none();
                texts.extend(keys.into_iter().flatten().map(|key| key.to_string()));
            }
            texts
        };
        Self {
            table: rule.table.to_string(),
            has_row: row.is_some(),
            keys: render(&rule.keys),
            tags: render(&rule.tags),
            clears,
        }
    }
}
