//! A column's value, in every form that a Rust program may have put it into a key.
//!
//! The log does not say which Rust type a reader used. Evicting a key that nobody reads is
//! harmless and missing one is not, so where the usual types disagree a cell holds them all.

use chrono::{Datelike, NaiveDate};
use heck::ToPascalCase;
use serde::Serialize;
use uuid::Uuid;

/// One argument of a key, which serializes as the Rust value that it stands for.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum Spelling {
    Null(Option<()>),
    Bool(bool),
    Integer(i128),
    Text(String),
    /// `time::Date`, unless that crate's `serde-human-readable` feature is on.
    OrdinalDate(i32, u32),
    Bytes(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cell(Vec<Spelling>);

impl Cell {
    /// A value that the log left out, or that cannot be read.
    pub const UNKNOWN: Self = Self(Vec::new());

    pub fn spellings(&self) -> &[Spelling] {
        &self.0
    }

    pub fn null() -> Self {
        Spelling::Null(None).into()
    }

    pub fn text(text: &str) -> Self {
        Spelling::Text(text.to_owned()).into()
    }

    /// Text that the database matches in any case, and that callers therefore often lower.
    pub fn caseless_text(text: &str) -> Self {
        Self::text(text).or(Spelling::Text(text.to_lowercase()))
    }

    /// An enum's label: as it is, and as a Rust variant that only the database driver renames.
    pub fn label(label: &str) -> Self {
        Self::text(label).or(Spelling::Text(label.to_pascal_case()))
    }

    pub fn date(date: NaiveDate) -> Self {
        // Outside these years the date crates disagree on signs and padding.
        if !(0..=9999).contains(&date.year()) {
            return Self::UNKNOWN;
        }
        Self::text(&date.to_string()).or(Spelling::OrdinalDate(date.year(), date.ordinal()))
    }

    /// Bytes, which are a `Uuid` to most programs when there are sixteen.
    pub fn bytes(bytes: Vec<u8>) -> Self {
        match Uuid::from_slice(&bytes) {
            Ok(uuid) => Self::text(&uuid.to_string()).or(Spelling::Bytes(bytes)),
            Err(_) => Spelling::Bytes(bytes).into(),
        }
    }

    pub fn or(mut self, spelling: Spelling) -> Self {
        if !self.0.contains(&spelling) {
            self.0.push(spelling);
        }
        self
    }
}

impl From<Spelling> for Cell {
    fn from(spelling: Spelling) -> Self {
        Self(vec![spelling])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_in_any_convention_gives_its_variants_name() {
        for label in [
            "in_stock", "IN_STOCK", "in-stock", "inStock", "InStock", "in stock",
        ] {
            let variant = Spelling::Text("InStock".into());
            assert!(Cell::label(label).spellings().contains(&variant));
        }
    }
}
