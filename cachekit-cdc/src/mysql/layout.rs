//! Cuts the rows of an event into their columns' bytes.
//!
//! The driver's own reader decodes every column, and fails on some values and on MariaDB's
//! `COMPRESSED` types. This one needs only each column's width, so unused columns cannot fail.

use std::io::Read;

use flate2::read::{DeflateDecoder, ZlibDecoder};
use mysql_async::Value;
use mysql_async::binlog::events::{RowsEventData, TableMapEvent};
use mysql_async::binlog::value::BinlogValue;
use mysql_async::consts::ColumnType::{self, *};
use mysql_common::io::ParseBuf;
use mysql_common::proto::{MyDeserialize, MySerialize};

use super::column::Kind;
use crate::rule::TableColumn;

const MARIADB_BLOB_COMPRESSED: u8 = 140;
const MARIADB_VARCHAR_COMPRESSED: u8 = 141;

/// A compressed value that is longer than this is not made into a key.
const LONGEST_INFLATED: u64 = 1 << 24;

/// A row before and after. An insert has only the second, and a delete only the first.
pub(super) type Change<T> = [Option<Vec<T>>; 2];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field<'a> {
    /// The event leaves this column out.
    Absent,
    Null,
    Bytes(&'a [u8]),
}

/// How each column of a table is written in its row events.
pub(super) struct Layout(Vec<Encoding>);

struct Encoding {
    column_type: ColumnType,
    metadata: [u8; 2],
    width: Width,
    is_compressed: bool,
}

#[derive(Clone, Copy)]
enum Width {
    Fixed(usize),
    /// The value starts with its length, in this many bytes.
    Prefixed(usize),
}

impl Layout {
    pub fn of(map: &TableMapEvent<'_>, columns: &[TableColumn<Kind>]) -> Option<Self> {
        // The driver gives out no metadata past a type that it does not know.
        let mut bytes = Vec::new();
        map.serialize(&mut bytes);
        let mut event = ParseBuf(&bytes);
        let names = map.database_name_raw().len() + map.table_name_raw().len();
        // The table's id, the flags, and a length and a zero for each name.
        event.checked_eat(6 + 2 + names + 4)?;
        let types = event.checked_eat_lenenc_str()?;
        let mut metadata = ParseBuf(event.checked_eat_lenenc_str()?);
        let encodings = types.iter().enumerate().map(|(index, &code)| {
            let mut encoding = Encoding::read(code, &mut metadata)?;
            if let Some(&Kind::OldFractionalTime { width }) = columns.get(index).map(|c| &c.kind)
                && matches!(
                    encoding.column_type,
                    MYSQL_TYPE_TIME | MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP
                )
            {
                encoding.width = Width::Fixed(width);
            }
            Some(encoding)
        });
        encodings.collect::<Option<_>>().map(Self)
    }

    pub fn split<'a>(&self, event: &'a RowsEventData<'a>) -> Option<Vec<Change<Field<'a>>>> {
        let [before, after] = [event.columns_before_image(), event.columns_after_image()]
            .map(|present| Some(present?.iter().by_vals().collect::<Vec<_>>()));
        let mut data = ParseBuf(event.rows_data());
        let mut changes = Vec::new();
        while !data.is_empty() {
            let (left, mut change) = (data.len(), [None, None]);
            if let Some(present) = &before {
                change[0] = Some(self.split_row(present, &mut data)?);
            }
            if matches!(event, RowsEventData::PartialUpdateRowsEvent(_))
                && data.checked_eat_lenenc_int()? & 1 == 1
            {
                // One bit for each JSON column, set if it holds only a difference.
                let json = self.0.iter().filter(|e| e.column_type == MYSQL_TYPE_JSON);
                data.checked_eat(json.count().div_ceil(8))?;
            }
            if let Some(present) = &after {
                change[1] = Some(self.split_row(present, &mut data)?);
            }
            changes.push((data.len() < left).then_some(change)?);
        }
        Some(changes)
    }

    fn split_row<'a>(&self, present: &[bool], data: &mut ParseBuf<'a>) -> Option<Vec<Field<'a>>> {
        let count = present.iter().filter(|&&present| present).count();
        let nulls = data.checked_eat(count.div_ceil(8))?;
        let mut is_null = (0..count).map(|bit| nulls[bit / 8] >> (bit % 8) & 1 == 1);
        let fields = present.iter().enumerate().map(|(index, &present)| {
            if !present {
                return Some(Field::Absent);
            } else if is_null.next()? {
                return Some(Field::Null);
            }
            let length = match self.0.get(index)?.width {
                Width::Fixed(length) => length,
                Width::Prefixed(prefix) => {
                    let digits = data.0.get(..prefix)?.iter().rev();
                    let length = digits.fold(0, |sum, &byte| sum << 8 | usize::from(byte));
                    length.checked_add(prefix)?
                }
            };
            data.checked_eat(length).map(Field::Bytes)
        });
        fields.collect()
    }

    /// Decodes the column at `index`, if it has a type that a key or a version may have.
    pub fn value(&self, index: usize, field: Field<'_>) -> Option<Value> {
        let encoding = self.0.get(index)?;
        let bytes = match field {
            Field::Absent => return None,
            Field::Null => return Some(Value::NULL),
            Field::Bytes(bytes) => bytes,
        };
        match (encoding.width, encoding.column_type) {
            (_, MYSQL_TYPE_TIME2 | MYSQL_TYPE_NEWDECIMAL) => None,
            (Width::Prefixed(prefix), _) if encoding.is_compressed => {
                inflate(bytes.get(prefix..)?).map(Value::Bytes)
            }
            (Width::Prefixed(prefix), _) => Some(Value::Bytes(bytes.get(prefix..)?.into())),
            (Width::Fixed(_), column_type) => {
                let context = (column_type, &encoding.metadata[..], false, false);
                match BinlogValue::deserialize(context, &mut ParseBuf(bytes)) {
                    Ok(BinlogValue::Value(value)) => Some(value),
                    _ => None,
                }
            }
        }
    }
}

impl Encoding {
    /// Takes this column's share of the table's `metadata`.
    fn read(code: u8, metadata: &mut ParseBuf<'_>) -> Option<Self> {
        let logged_type = match code {
            MARIADB_BLOB_COMPRESSED => MYSQL_TYPE_BLOB,
            MARIADB_VARCHAR_COMPRESSED => MYSQL_TYPE_VARCHAR,
            _ => ColumnType::try_from(code).ok()?,
        };
        let length = match logged_type {
            // A multi-valued index's hidden column: its elements' type, then their metadata.
            MYSQL_TYPE_TYPED_ARRAY => {
                match ColumnType::try_from(metadata.checked_eat_u8()?).ok()? {
                    MYSQL_TYPE_VARCHAR => 3,
                    element => metadata_length(element),
                }
            }
            other => metadata_length(other),
        };
        let own = metadata.checked_eat(length)?;
        let metadata = [0, 1].map(|at| own.get(at).copied().unwrap_or(0));
        let [first, second] = metadata.map(usize::from);
        let column_type = match logged_type {
            MYSQL_TYPE_DATE => MYSQL_TYPE_NEWDATE,
            // Enums and sets are logged as strings, with their real type in the metadata.
            MYSQL_TYPE_STRING => ColumnType::try_from(metadata[0] | 0x30).ok()?,
            other => other,
        };
        let up_to = |longest: usize| Width::Prefixed(if longest < 256 { 1 } else { 2 });
        let width = match column_type {
            MYSQL_TYPE_TINY | MYSQL_TYPE_YEAR => Width::Fixed(1),
            MYSQL_TYPE_SHORT => Width::Fixed(2),
            MYSQL_TYPE_INT24 | MYSQL_TYPE_NEWDATE | MYSQL_TYPE_TIME => Width::Fixed(3),
            MYSQL_TYPE_LONG | MYSQL_TYPE_FLOAT | MYSQL_TYPE_TIMESTAMP => Width::Fixed(4),
            MYSQL_TYPE_LONGLONG | MYSQL_TYPE_DOUBLE | MYSQL_TYPE_DATETIME => Width::Fixed(8),
            // One more byte for each two digits of a second's fraction.
            MYSQL_TYPE_TIME2 => Width::Fixed(3 + first.div_ceil(2)),
            MYSQL_TYPE_TIMESTAMP2 => Width::Fixed(4 + first.div_ceil(2)),
            MYSQL_TYPE_DATETIME2 => Width::Fixed(5 + first.div_ceil(2)),
            MYSQL_TYPE_NEWDECIMAL => {
                Width::Fixed(decimal_width(first.checked_sub(second)?) + decimal_width(second))
            }
            MYSQL_TYPE_BIT => Width::Fixed(second + first.div_ceil(8)),
            MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => Width::Fixed(second),
            // Two more bits of the longest length are folded, inverted, into the type.
            MYSQL_TYPE_STRING => up_to((!first & 0x30) << 4 | second),
            MYSQL_TYPE_VARCHAR => up_to(second << 8 | first),
            MYSQL_TYPE_BLOB | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_JSON | MYSQL_TYPE_VECTOR => {
                Width::Prefixed(first)
            }
            MYSQL_TYPE_TYPED_ARRAY => Width::Prefixed(4),
            _ => return None,
        };
        Some(Self {
            column_type,
            metadata,
            width,
            is_compressed: matches!(code, MARIADB_BLOB_COMPRESSED | MARIADB_VARCHAR_COMPRESSED),
        })
    }
}

fn metadata_length(column_type: ColumnType) -> usize {
    match column_type {
        MYSQL_TYPE_FLOAT | MYSQL_TYPE_DOUBLE => 1,
        MYSQL_TYPE_TIME2 | MYSQL_TYPE_TIMESTAMP2 | MYSQL_TYPE_DATETIME2 => 1,
        MYSQL_TYPE_BLOB | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_JSON | MYSQL_TYPE_VECTOR => 1,
        MYSQL_TYPE_NEWDECIMAL | MYSQL_TYPE_BIT | MYSQL_TYPE_STRING | MYSQL_TYPE_VARCHAR => 2,
        _ => 0,
    }
}

/// Four bytes for each nine digits, and one for each two of the rest.
fn decimal_width(digits: usize) -> usize {
    digits / 9 * 4 + (digits % 9).div_ceil(2)
}

/// A `COMPRESSED` value starts with a zero if it is stored as it is. Otherwise that byte's low
/// three bits count the bytes of a length that follows, and the next bit means no zlib wrapper.
fn inflate(stored: &[u8]) -> Option<Vec<u8>> {
    let (header, rest) = match stored {
        [] => return Some(Vec::new()),
        [0, plain @ ..] => return Some(plain.into()),
        [header, rest @ ..] => (header, rest.get(usize::from(header & 7)..)?),
    };
    let decoder: Box<dyn Read> = match header & 8 {
        0 => Box::new(ZlibDecoder::new(rest)),
        _ => Box::new(DeflateDecoder::new(rest)),
    };
    let (mut decoder, mut plain) = (decoder.take(LONGEST_INFLATED), Vec::new());
    decoder.read_to_end(&mut plain).ok()?;
    (decoder.limit() > 0).then_some(plain)
}
