//! Follows the binlog's stream, and keeps the place in it.

use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::StreamExt;
use mysql_async::BinlogStream;
use mysql_async::binlog::EventType;
use mysql_async::binlog::events::{Event, EventData};
use tokio::time::Instant;

use super::catalog::{Catalog, Name};
use super::position::{self, Position, is_unreadable};
use super::rows::Tables;
use super::setup::{Server, binlog_status, select_one};
use super::visibility::PendingCommits;
use super::{MySql, statement};
use crate::batch::Batch;
use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::error::Error;
use crate::rule::Rule;
use crate::source::{Log, Review, ServerClock, Source, fingerprint, log_problems, with_timeout};

const MARIADB_GTID: u8 = 162;
const MARIADB_COMPRESSED: RangeInclusive<u8> = 165..=171;

/// How often the schema is read even though no statement has touched it, since a client may
/// turn its logging off.
const REVIEW_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Binlog<'a> {
    source: MySql,
    server: Server,
    stream: BinlogStream,
    rules: &'a [Rule],
    catalog: Catalog,
    tables: Tables<'a>,
    watched: Vec<Name>,
    review_at: Instant,
    clock: ServerClock,
    fingerprint: u64,
    position: Position,
    /// The server could not read on from `position`.
    is_lost: bool,
    /// Set if reading began without a checkpoint: what it skipped and may not be visible yet.
    skipped: Option<PendingCommits>,
    /// The transaction being read. It moves to `pending` once it evicts something.
    reading: PendingCommits,
    /// Rows have been read, and the end of their transaction has not.
    is_inside_transaction: bool,
    /// When the transaction being read was committed. `None` while the server is idle.
    committed: Option<i64>,
    pending: PendingCommits,
}

impl<'a> Binlog<'a> {
    pub(super) async fn open(
        mut source: MySql,
        rules: &'a [Rule],
        checkpoints: &Checkpoints,
    ) -> Result<Self, Error> {
        let server = Server::read_primary(&mut source).await?;
        // Before the catalog, so that any later change to the schema is in the stream.
        let end = binlog_status(&mut source.connection).await?.end;
        let committing = PendingCommits::before(&end, &server, &mut source.connection).await?;
        let catalog = Catalog::read(&mut source, &server, rules).await?;
        log_problems(&server.problems());
        log_problems(&catalog.problems(&server, rules));
        for parent in catalog.cascades.keys().map(Name::to_string) {
            tracing::warn!(
                parent,
                "the binlog does not show cascades, so a change to this table that can cascade clears the namespace"
            );
        }
        let fingerprint = fingerprint(&(server.identity(), &catalog), rules);
        let stored = checkpoints.positions(fingerprint).await;
        let (stream, position, skipped) = match resume(&source, &stored).await? {
            Some((stream, position)) => (stream, position, None),
            None => {
                let started = with_timeout(position::start_at(&source.address, &end)).await?;
                let (stream, created) =
                    started.ok_or_else(|| Error::unavailable("its binlog was reset"))?;
                (stream, Position { created, ..end }, Some(committing))
            }
        };
        Ok(Self {
            clock: read_clock(&mut source).await?,
            source,
            server,
            stream,
            rules,
            tables: Tables::new(rules, &catalog),
            watched: catalog.watched(),
            catalog,
            review_at: Instant::now() + REVIEW_EVERY,
            fingerprint,
            position,
            is_lost: false,
            skipped,
            reading: PendingCommits::default(),
            is_inside_transaction: false,
            committed: None,
            pending: PendingCommits::default(),
        })
    }

    /// Adds the event's evictions to `batch`, and says whether it had any.
    async fn apply(&mut self, event: &Event, batch: &mut Batch) -> Result<bool, Error> {
        let header = event.header();
        let end = u64::from(header.log_pos());
        let start = end.saturating_sub(header.event_size().into());
        let mut clear = |reason: &str| {
            batch.clear(|| reason.to_owned());
            true
        };
        let Ok(data) = event.read_data() else {
            return Ok(clear("an event could not be decoded"));
        };
        match data {
            Some(EventData::RowsEvent(rows)) => {
                self.is_inside_transaction = true;
                let Some(map) = self.stream.get_tme(rows.table_id()) else {
                    return Ok(clear("a change did not name its table"));
                };
                let connection = &mut self.source.connection;
                return self
                    .tables
                    .add((&rows, map), &self.catalog, connection, batch)
                    .await;
            }
            Some(EventData::QueryEvent(query)) if query.query_raw() == b"COMMIT" => {
                self.is_inside_transaction = false;
            }
            Some(EventData::QueryEvent(query))
                if statement::may_change(&self.watched, &query.schema(), &query.query()) =>
            {
                self.review_at = Instant::now();
                return Ok(clear("a statement was logged without its rows"));
            }
            Some(EventData::ExecuteLoadQueryEvent(load))
                if statement::may_change(&self.watched, &load.schema(), &load.query()) =>
            {
                return Ok(clear("a LOAD DATA was logged without its rows"));
            }
            Some(EventData::IncidentEvent(_)) => {
                return Ok(clear("the server failed to log a change"));
            }
            None if MARIADB_COMPRESSED.contains(&header.event_type_raw()) => {
                return Ok(clear("log_bin_compress is on"));
            }
            None if header.event_type_raw() == MARIADB_GTID => {
                self.advance_to(start);
                self.reading =
                    PendingCommits::up_to(Position::new(self.position.file.clone(), end));
                // MariaDB counts whole seconds.
                self.committed = Some((i64::from(header.timestamp()) + 1) * 1_000_000);
            }
            Some(EventData::GtidEvent(gtid)) => {
                self.advance_to(start);
                self.reading = PendingCommits::gtid(&gtid);
                self.committed = Some(gtid.immediate_commit_timestamp().cast_signed());
            }
            Some(EventData::XidEvent(_)) => self.advance_to(end),
            Some(EventData::HeartbeatEvent) if event.data() == self.position.file.as_bytes() => {
                self.advance_to(end);
            }
            Some(EventData::RotateEvent(next)) => {
                self.is_inside_transaction = false;
                self.position = Position::new(next.name().into_owned(), next.position());
            }
            Some(EventData::FormatDescriptionEvent(_)) if self.position.created == 0 => {
                self.position.created = header.timestamp();
            }
            _ => {}
        }
        Ok(false)
    }

    /// Offsets are zero inside a compressed transaction, and wrap around in one over 4 GiB.
    fn advance_to(&mut self, offset: u64) {
        self.is_inside_transaction = false;
        self.position.offset = self.position.offset.max(offset);
    }
}

impl Log for Binlog<'_> {
    /// `None` if the server cannot read on.
    type Event = Option<Event>;

    fn resumed(&self) -> bool {
        self.skipped.is_none()
    }

    async fn skipped_are_visible(&mut self) -> Result<bool, Error> {
        match &mut self.skipped {
            Some(skipped) => skipped.are_visible(&mut self.source.connection).await,
            None => Ok(true),
        }
    }

    async fn receive(&mut self) -> Result<Self::Event, Error> {
        if self.is_lost {
            return std::future::pending().await;
        }
        match self.stream.next().await {
            Some(Err(error)) if is_unreadable(&error) => Ok(None),
            Some(event) => Ok(Some(event?)),
            None => Err(Error::unavailable("it closed the binlog stream")),
        }
    }

    async fn decode(&mut self, event: Self::Event, batch: &mut Batch) -> Result<(), Error> {
        let Some(event) = event else {
            self.is_lost = true;
            return Ok(());
        };
        if self.apply(&event, batch).await? {
            self.pending.add(std::mem::take(&mut self.reading));
        }
        if event.header().event_type_raw() == EventType::HEARTBEAT_EVENT as u8 {
            self.committed = None;
        } else if let Some(committed) = self.committed {
            batch.note_age(self.clock.since(committed));
        }
        Ok(())
    }

    fn is_inside_transaction(&self) -> bool {
        self.is_inside_transaction
    }

    async fn decoded_are_visible(&mut self) -> Result<bool, Error> {
        self.pending.are_visible(&mut self.source.connection).await
    }

    async fn review(&mut self) -> Result<Review, Error> {
        // This also keeps the connection, and with it the lock, from timing out.
        self.clock = read_clock(&mut self.source).await?;
        // A primary that is made a replica keeps the stream open.
        let server = Server::read_primary(&mut self.source).await?;
        let mut changed = self.is_lost || server.identity() != self.server.identity();
        if Instant::now() >= self.review_at {
            changed |=
                Catalog::read(&mut self.source, &self.server, self.rules).await? != self.catalog;
            self.review_at = Instant::now() + REVIEW_EVERY;
        }
        Ok(match changed {
            true => Review::Changed,
            false => Review::Unchanged,
        })
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            fingerprint: self.fingerprint,
            position: if self.is_lost {
                "lost".into()
            } else {
                self.position.to_string()
            },
        }
    }

    /// The server keeps its binlog by age, whoever reads it.
    async fn acknowledge(&mut self) -> Result<(), Error> {
        Ok(())
    }

    async fn close(self) {
        self.source.close().await;
        let _ = self.stream.close().await;
    }
}

async fn resume(
    source: &MySql,
    stored: &[String],
) -> Result<Option<(BinlogStream, Position)>, Error> {
    for position in stored.iter().filter_map(|text| Position::parse(text)) {
        let started = with_timeout(position::start_at(&source.address, &position)).await?;
        if let Some((stream, _)) = started.filter(|(_, created)| *created == position.created) {
            return Ok(Some((stream, position)));
        }
    }
    Ok(None)
}

async fn read_clock(source: &mut MySql) -> Result<ServerClock, Error> {
    let now = "SELECT CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED)";
    Ok(ServerClock::new(
        select_one(&mut source.connection, now).await?,
    ))
}
