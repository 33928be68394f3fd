//! A column's value, as each Rust type that may stand for the column writes it in a key.
//!
//! The log does not say which type a reader used, so where the usual ones disagree a cell holds
//! them all.

use chrono::{Datelike, NaiveDate};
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
    /// The text of an enum's value.
    Label(String),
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
        let is_known = |known: &Spelling| match (known, &spelling) {
            (Spelling::Label(label), Spelling::Text(text)) => label == text,
            _ => *known == spelling,
        };
        if !self.0.iter().any(is_known) {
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
