//! Postgres's types, and their text as pgoutput sends it.

use cachekit::Version;
use chrono::NaiveDateTime;

use crate::cell::{Cell, Spelling};
use crate::rule::ColumnType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Integer,
    Bool,
    Text,
    PaddedText,
    Enum,
    Date,
    Bytes,
    Timestamp,
    #[default]
    Other,
}

impl Kind {
    pub fn of(type_name: &str, is_enum: bool) -> Self {
        match type_name {
            _ if is_enum => Self::Enum,
            "int2" | "int4" | "int8" | "oid" => Self::Integer,
            "bool" => Self::Bool,
            "text" | "varchar" | "citext" | "name" | "uuid" => Self::Text,
            "bpchar" => Self::PaddedText,
            "date" => Self::Date,
            "bytea" => Self::Bytes,
            "timestamp" | "timestamptz" => Self::Timestamp,
            _ => Self::Other,
        }
    }

    pub fn cell(self, text: &str) -> Option<Cell> {
        Some(match self {
            Self::Integer => Spelling::Integer(text.parse().ok()?).into(),
            Self::Bool => Spelling::Bool(text == "t").into(),
            Self::Text => Cell::text(text),
            // A value that was read back is padded, and one that a caller typed is not.
            Self::PaddedText => {
                Cell::text(text).or(Spelling::Text(text.trim_end_matches(' ').to_owned()))
            }
            Self::Enum => Spelling::Label(text.to_owned()).into(),
            Self::Date => Cell::date(text.parse().ok()?),
            Self::Bytes => Cell::bytes(hex::decode(text.strip_prefix("\\x")?).ok()?),
            Self::Timestamp | Self::Other => return None,
        })
    }

    pub fn version(self, text: &str) -> Option<Version> {
        match self {
            Self::Integer => text.parse::<i64>().ok().map(Version::from),
            Self::Timestamp => {
                // The stream's time zone is UTC.
                let text = text.strip_suffix("+00").unwrap_or(text);
                let time = NaiveDateTime::parse_from_str(text, "%F %T%.f").ok()?;
                Some(time.and_utc().timestamp_micros().into())
            }
            _ => None,
        }
    }
}

impl ColumnType for Kind {
    fn suits_a_key(&self) -> bool {
        !matches!(self, Self::Timestamp | Self::Other)
    }

    fn suits_a_version(&self) -> bool {
        matches!(self, Self::Integer | Self::Timestamp)
    }
}
