//! MySQL's types, and their values as the binlog holds them.

use cachekit::Version;
use chrono::NaiveDate;
use mysql_async::Value;
use uuid::Uuid;

use crate::cell::{Cell, Spelling};
use crate::rule::ColumnType;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// The binlog does not say whether a number is signed.
    Integer {
        bits: u32,
        signed: bool,
    },
    /// `BOOLEAN` is an alias of `TINYINT(1)`, so either Rust type may stand for it.
    Flag {
        signed: bool,
    },
    Bits,
    Year,
    Text {
        charset: String,
    },
    Enum(Vec<String>),
    /// The binlog drops the zeros that pad a `BINARY(n)` to its width.
    Bytes {
        width: usize,
    },
    Uuid,
    Date,
    DateTime,
    Timestamp,
    /// MariaDB's format from before 10.1, whose width the binlog does not give.
    OldFractionalTime {
        width: usize,
    },
    Other,
}

impl Kind {
    pub fn of(data_type: &str, full_type: &str, charset: Option<String>) -> Self {
        let signed = !full_type.contains("unsigned");
        let arguments = full_type
            .split_once('(')
            .and_then(|(_, rest)| rest.rsplit_once(')'));
        let arguments = arguments.map_or("", |(arguments, _)| arguments);
        let integer = |bits| Self::Integer { bits, signed };
        if full_type.contains("mariadb-5.3")
            && let Ok(digits @ 1..=6) = arguments.parse::<usize>()
        {
            let widths = match data_type {
                "time" => [4, 4, 5, 5, 5, 6],
                "timestamp" => [5, 5, 6, 6, 7, 7],
                _ => [6, 6, 7, 7, 7, 8],
            };
            let width = widths[digits - 1];
            return Self::OldFractionalTime { width };
        }
        match data_type {
            "tinyint" if arguments == "1" => Self::Flag { signed },
            "tinyint" => integer(8),
            "smallint" => integer(16),
            "mediumint" => integer(24),
            "int" => integer(32),
            "bigint" => integer(64),
            "bit" => Self::Bits,
            "year" => Self::Year,
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => Self::Text {
                charset: charset.unwrap_or_default(),
            },
            "enum" => Self::Enum(labels(arguments)),
            "binary" => Self::Bytes {
                width: arguments.parse().unwrap_or(1),
            },
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => {
                Self::Bytes { width: 0 }
            }
            "uuid" => Self::Uuid,
            "date" => Self::Date,
            "datetime" => Self::DateTime,
            "timestamp" => Self::Timestamp,
            _ => Self::Other,
        }
    }

    /// SQL that selects `column` in the form that [`cell`](Self::cell) reads.
    pub fn as_in_the_binlog(&self, column: &str) -> String {
        match self {
            Self::Enum(_) => format!("CAST({column} + 0 AS SIGNED)"),
            Self::Year => format!("CAST({column} + 0 AS CHAR)"),
            Self::Uuid => format!("UNHEX(REPLACE({column}, '-', ''))"),
            _ => column.to_owned(),
        }
    }

    /// The character set of `value`, if it is text whose bytes are not its UTF-8.
    pub fn foreign_charset(&self, value: &Value) -> Option<&str> {
        let (Self::Text { charset, .. }, Value::Bytes(bytes)) = (self, value) else {
            return None;
        };
        let is_utf8 = match charset.as_str() {
            "utf8" | "utf8mb3" | "utf8mb4" => true,
            "ucs2" | "utf16" | "utf16le" | "utf32" | "swe7" => bytes.is_empty(),
            _ => bytes.is_ascii(),
        };
        (!is_utf8).then_some(charset)
    }

    /// Text must be UTF-8 by now.
    pub fn cell(&self, value: &Value) -> Option<Cell> {
        let flag_or_number = |number: i128| {
            let cell = Cell::from(Spelling::Integer(number));
            cell.or(Spelling::Bool(number != 0))
        };
        Some(match (self, value) {
            (_, Value::NULL) => Cell::null(),
            (&Self::Integer { bits, signed }, _) => {
                Spelling::Integer(integer(value, bits, signed)?).into()
            }
            (&Self::Flag { signed }, _) => flag_or_number(integer(value, 8, signed)?),
            (Self::Bits, Value::Bytes(bytes)) => flag_or_number(
                bytes
                    .iter()
                    .fold(0, |sum, &byte| sum << 8 | i128::from(byte)),
            ),
            // The zero year is stored as 1900, which is not a year that the type allows.
            (Self::Year, Value::Bytes(digits)) if digits == b"1900" => Spelling::Integer(0).into(),
            (Self::Year, Value::Bytes(digits)) => Cell::text(str::from_utf8(digits).ok()?),
            (Self::Text { .. }, Value::Bytes(bytes)) => Cell::text(str::from_utf8(bytes).ok()?),
            (Self::Enum(_), Value::Int(0)) => Cell::text(""),
            (Self::Enum(labels), &Value::Int(number)) => {
                let label = labels.get(usize::try_from(number).ok()? - 1)?;
                // `information_schema` shows this for a character that it cannot hold.
                (!label.contains('?')).then(|| Spelling::Label(label.clone()).into())?
            }
            (&Self::Bytes { width }, Value::Bytes(bytes)) => {
                let bytes = padded(bytes, width);
                let text = str::from_utf8(&bytes)
                    .ok()
                    .map(|text| Spelling::Text(text.into()));
                let swapped = swapped_uuid(&bytes).map(|uuid| Spelling::Text(uuid.to_string()));
                (text.into_iter().chain(swapped)).fold(Cell::bytes(bytes), Cell::or)
            }
            (Self::Uuid, Value::Bytes(bytes)) => {
                Cell::text(&Uuid::from_slice(&padded(bytes, 16)).ok()?.to_string())
            }
            (Self::Date, &Value::Date(year, month, day, ..)) => match date(year, month, day) {
                Some(date) => Cell::date(date),
                None => Cell::text(&format!("{year:04}-{month:02}-{day:02}")),
            },
            _ => return None,
        })
    }

    pub fn version(&self, value: &Value) -> Option<Version> {
        let number = match (self, value) {
            (&Self::Integer { bits, signed }, _) => integer(value, bits, signed)?,
            (Self::DateTime, &Value::Date(year, month, day, hour, minute, second, micros)) => {
                let day = date(year, month, day)?;
                let time =
                    day.and_hms_micro_opt(hour.into(), minute.into(), second.into(), micros)?;
                time.and_utc().timestamp_micros().into()
            }
            (Self::Timestamp, &Value::Int(seconds)) => i128::from(seconds) * 1_000_000,
            (Self::Timestamp, Value::Bytes(text)) => {
                let text = str::from_utf8(text).ok()?;
                let (seconds, micros) = text.split_once('.').unwrap_or((text, "0"));
                // The driver reads the seconds as signed, and MariaDB counts past 2038.
                let seconds = seconds.parse::<i64>().ok()? as u32;
                i128::from(seconds) * 1_000_000 + micros.parse::<i128>().ok()?
            }
            _ => return None,
        };
        Some(u64::try_from(number).unwrap_or(0).into())
    }
}

impl ColumnType for Kind {
    fn suits_a_key(&self) -> bool {
        !matches!(
            self,
            Self::DateTime | Self::Timestamp | Self::OldFractionalTime { .. } | Self::Other
        )
    }

    fn suits_a_version(&self) -> bool {
        matches!(
            self,
            Self::Integer { .. } | Self::DateTime | Self::Timestamp
        )
    }
}

/// Reads the low `bits` of a number that the driver may have given the wrong sign.
fn integer(value: &Value, bits: u32, signed: bool) -> Option<i128> {
    let raw = match *value {
        Value::Int(number) => number.cast_unsigned(),
        Value::UInt(number) => number,
        _ => return None,
    };
    let spare = 64 - bits;
    Some(match signed {
        true => ((raw << spare).cast_signed() >> spare).into(),
        false => (raw << spare >> spare).into(),
    })
}

fn date(year: u16, month: u8, day: u8) -> Option<NaiveDate> {
    NaiveDate::from_ymd_opt(year.into(), month.into(), day.into())
}

/// The UUID that `UUID_TO_BIN(uuid, 1)` stores as these bytes, with its time's high part first.
fn swapped_uuid(bytes: &[u8]) -> Option<Uuid> {
    let bytes: &[u8; 16] = bytes.try_into().ok()?;
    Uuid::from_slice(&[&bytes[4..8], &bytes[2..4], &bytes[..2], &bytes[8..]].concat()).ok()
}

fn padded(bytes: &[u8], width: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes.resize(width.max(bytes.len()), 0);
    bytes
}

/// Reads `'a','it''s','back\\slash'`.
fn labels(list: &str) -> Vec<String> {
    let (mut labels, mut label) = (Vec::new(), String::new());
    let mut letters = list.chars().skip(1);
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => label.extend(letters.next().map(|escaped| match escaped {
                'n' => '\n',
                'r' => '\r',
                '0' => '\0',
                other => other,
            })),
            '\'' if letters.next() == Some('\'') => label.push('\''),
            '\'' => {
                labels.push(std::mem::take(&mut label));
                letters.next();
            }
            _ => label.push(letter),
        }
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_keep_their_commas_quotes_and_backslashes() {
        assert_eq!(
            labels(r"'a,b','it''s','','back\\slash','''x)'"),
            ["a,b", "it's", "", r"back\slash", "'x)"]
        );
    }
}
