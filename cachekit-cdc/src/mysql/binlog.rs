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
use super::visibility::Unseen;
use super::{MySql, statement};
use crate::batch::Batch;
use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::error::Error;
use crate::follow::in_time;
use crate::rule::Rule;
use crate::source::{Log, Review, ServerClock, fingerprint, log_problems};

const MARIADB_GTID: u8 = 162;
const MARIADB_COMPRESSED: RangeInclusive<u8> = 165..=171;

/// How often the schema is read even though no statement has touched it, since a session may
/// turn its logging off.
const REVIEW_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Binlog<'a> {
    session: MySql,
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
    skipped: Option<Unseen>,
    /// The transaction being read, until it turns out to matter.
    reading: Unseen,
    /// Rows have been read, and the end of their transaction has not.
    is_inside_transaction: bool,
    committed: i64,
    unseen: Unseen,
}

impl<'a> Binlog<'a> {
    pub(super) async fn open(
        mut session: MySql,
        rules: &'a [Rule],
        checkpoints: &Checkpoints,
    ) -> Result<Self, Error> {
        let server = Server::read(&mut session).await?;
        // Before the catalog, so that any later change to the schema is in the stream.
        let end = binlog_status(&mut session.connection).await?.end;
        let in_flight = Unseen::before(&end, &server, &mut session.connection).await?;
        let catalog = Catalog::read(&mut session, &server, rules).await?;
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
        let (stream, position, skipped) = match resume(&session, &stored).await? {
            Some((stream, position)) => (stream, position, None),
            None => {
                let started = in_time(position::start_at(&session.address, &end)).await?;
                let (stream, begun) =
                    started.ok_or_else(|| Error::unavailable("its binlog was reset"))?;
                (stream, Position { begun, ..end }, Some(in_flight))
            }
        };
        Ok(Self {
            clock: read_clock(&mut session).await?,
            session,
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
            reading: Unseen::default(),
            is_inside_transaction: false,
            committed: i64::MAX,
            unseen: Unseen::default(),
        })
    }

    /// Adds the event's evictions to `batch`, and says whether its transaction matters.
    async fn apply(&mut self, event: &Event, batch: &mut Batch) -> Result<bool, Error> {
        let header = event.header();
        let end = u64::from(header.log_pos());
        let start = end.saturating_sub(header.event_size().into());
        let mut matters_without_keys = |reason: &str| {
            batch.clear(|| reason.to_owned());
            true
        };
        let Ok(data) = event.read_data() else {
            return Ok(matters_without_keys("an event could not be decoded"));
        };
        match data {
            Some(EventData::RowsEvent(rows)) => {
                self.is_inside_transaction = true;
                let Some(map) = self.stream.get_tme(rows.table_id()) else {
                    return Ok(matters_without_keys("a change did not name its table"));
                };
                let connection = &mut self.session.connection;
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
                return Ok(matters_without_keys(
                    "a statement was logged without its rows",
                ));
            }
            Some(EventData::ExecuteLoadQueryEvent(load))
                if statement::may_change(&self.watched, &load.schema(), &load.query()) =>
            {
                return Ok(matters_without_keys(
                    "a LOAD DATA was logged without its rows",
                ));
            }
            Some(EventData::IncidentEvent(_)) => {
                return Ok(matters_without_keys("the server failed to log a change"));
            }
            None if MARIADB_COMPRESSED.contains(&header.event_type_raw()) => {
                return Ok(matters_without_keys("log_bin_compress is on"));
            }
            None if header.event_type_raw() == MARIADB_GTID => {
                self.advance_to(start);
                self.reading = Unseen::up_to(Position::new(self.position.file.clone(), end));
                // MariaDB counts whole seconds.
                self.committed = (i64::from(header.timestamp()) + 1) * 1_000_000;
            }
            Some(EventData::GtidEvent(gtid)) => {
                self.advance_to(start);
                self.reading = Unseen::gtid(&gtid);
                self.committed = gtid.immediate_commit_timestamp().cast_signed();
            }
            Some(EventData::XidEvent(_)) => self.advance_to(end),
            Some(EventData::HeartbeatEvent) if event.data() == self.position.file.as_bytes() => {
                self.advance_to(end);
            }
            Some(EventData::RotateEvent(next)) => {
                self.is_inside_transaction = false;
                self.position = Position::new(next.name().into_owned(), next.position());
            }
            Some(EventData::FormatDescriptionEvent(_)) if self.position.begun == 0 => {
                self.position.begun = header.timestamp();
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

    async fn has_settled(&mut self) -> Result<bool, Error> {
        match &mut self.skipped {
            Some(skipped) => skipped.have_appeared(&mut self.session.connection).await,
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
            self.unseen.add(std::mem::take(&mut self.reading));
        }
        if event.header().event_type_raw() == EventType::HEARTBEAT_EVENT as u8 {
            self.committed = i64::MAX;
        } else if self.committed != i64::MAX {
            batch.note_age(self.clock.since(self.committed));
        }
        Ok(())
    }

    fn is_inside_transaction(&self) -> bool {
        self.is_inside_transaction
    }

    async fn is_visible(&mut self) -> Result<bool, Error> {
        self.unseen
            .have_appeared(&mut self.session.connection)
            .await
    }

    async fn review(&mut self) -> Result<Review, Error> {
        // This also keeps the connection, and with it the lock, from timing out.
        self.clock = read_clock(&mut self.session).await?;
        let mut changed = self.is_lost;
        if Instant::now() >= self.review_at {
            changed |=
                Catalog::read(&mut self.session, &self.server, self.rules).await? != self.catalog;
            self.review_at = Instant::now() + REVIEW_EVERY;
        }
        Ok(if changed {
            Review::Changed
        } else {
            Review::Unchanged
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
        let _ = self.session.connection.disconnect().await;
        let _ = self.stream.close().await;
    }
}

async fn resume(
    session: &MySql,
    stored: &[String],
) -> Result<Option<(BinlogStream, Position)>, Error> {
    for position in stored.iter().filter_map(|text| Position::parse(text)) {
        let started = in_time(position::start_at(&session.address, &position)).await?;
        if let Some((stream, _)) = started.filter(|(_, begun)| *begun == position.begun) {
            return Ok(Some((stream, position)));
        }
    }
    Ok(None)
}

async fn read_clock(session: &mut MySql) -> Result<ServerClock, Error> {
    let now = "SELECT CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED)";
    Ok(ServerClock::new(
        select_one(&mut session.connection, now).await?,
    ))
}
