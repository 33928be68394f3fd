//! A place in the binlog, and starting to read there.

use std::fmt;

use futures_util::StreamExt;
use mysql_async::binlog::EventType;
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest};

use super::{Address, error_code};
use crate::error::Error;

/// Heartbeats every half second, under both of MySQL's names, and MariaDB's own GTID events.
const STREAM_SETTINGS: &str = "SET @master_heartbeat_period = 500000000, \
    @source_heartbeat_period = 500000000, @mariadb_slave_capability = 4";

/// The server cannot read on from here: the file is purged, cut short or damaged.
const CANNOT_READ_BINLOG: u16 = 1236;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub file: String,
    pub offset: u64,
    /// When the file was created, which tells it from one of the same name after a reset. Zero
    /// until that is known.
    pub created: u32,
}

impl Position {
    pub fn new(file: String, offset: u64) -> Self {
        Self {
            file,
            offset,
            created: 0,
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.rsplitn(3, ':');
        Some(Self {
            created: fields.next()?.parse().ok()?,
            offset: fields.next()?.parse().ok()?,
            file: fields.next()?.to_owned(),
        })
    }

    /// Files are numbered, and their numbers outgrow their padding.
    pub fn order(&self) -> (usize, &str, u64) {
        (self.file.len(), &self.file, self.offset)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.offset, self.created)
    }
}

/// The stream from `position` and when its file was created, or `None` if the server lacks it.
pub(super) async fn start_at(
    address: &Address,
    position: &Position,
) -> Result<Option<(BinlogStream, u32)>, Error> {
    let mut connection = address.connect().await?;
    connection.query_drop(STREAM_SETTINGS).await?;
    // A server drops a replica when another arrives with its id, so stay clear of real ones.
    let request = BinlogStreamRequest::new(fastrand::u32(1 << 31..))
        .with_filename(position.file.as_bytes())
        .with_pos(position.offset);
    let mut stream = connection.get_binlog_stream(request).await?;
    while let Some(event) = stream.next().await {
        let header = match event {
            Err(error) if is_unreadable(&error) => return Ok(None),
            event => event?.header(),
        };
        if header.event_type_raw() == EventType::FORMAT_DESCRIPTION_EVENT as u8 {
            return Ok(Some((stream, header.timestamp())));
        }
    }
    Err(Error::unavailable("it closed the binlog stream"))
}

pub(super) fn is_unreadable(error: &mysql_async::Error) -> bool {
    error_code(error) == Some(CANNOT_READ_BINLOG)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_text_never_changes() {
        let text = "binlog.000007:1542:1700000000";
        let position = Position::parse(text).unwrap();
        assert_eq!((position.offset, position.created), (1542, 1_700_000_000));
        assert_eq!(position.to_string(), text);
    }

    #[test]
    fn the_millionth_file_comes_after_the_one_before() {
        let at = |file: &str, offset| Position::new(file.into(), offset);
        assert!(at("binlog.999999", 900).order() < at("binlog.1000000", 4).order());
    }
}
