//! Turns the slot's stream into evictions.

use std::collections::HashMap;

use pg_walstream::{
    ColumnData, ColumnInfo, LogicalReplicationMessage as Message, LogicalReplicationParser,
    TupleData, format_lsn, parse_lsn,
};

use super::Postgres;
use super::catalog::Catalog;
use super::column::Kind;
use super::snapshot::{self, Snapshot};
use super::stream::{Frame, Stream};
use crate::batch::Batch;
use crate::cell::Cell;
use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::error::Error;
use crate::rule::{ColumnIndexes, Row, Rule};
use crate::source::{Log, Review, ServerClock, Source, fingerprint, with_timeout};

/// Postgres counts microseconds from the year 2000.
const EPOCH: i64 = 946_684_800_000_000;

pub(crate) struct Wal<'a> {
    source: Postgres,
    stream: Stream,
    parser: LogicalReplicationParser,
    rules: &'a [Rule],
    catalog: Catalog,
    relations: HashMap<u32, Relation<'a>>,
    clock: ServerClock,
    fingerprint: u64,
    position: u64,
    /// Set if reading began without a checkpoint. Older transactions may have been skipped.
    skipped_up_to: Option<u32>,
    /// The commit time of the transaction being read.
    reading: Option<i64>,
    /// Transactions that have been read, and are not known to be visible.
    pending: Vec<u32>,
}

impl<'a> Wal<'a> {
    pub(super) async fn open(
        mut source: Postgres,
        rules: &'a [Rule],
        checkpoints: &Checkpoints,
    ) -> Result<Self, Error> {
        let catalog = Catalog::read(&mut source, rules).await?;
        let has_encoding = source.server().await?.has_encoding;
        let mut stream = with_timeout(Stream::connect(&source, has_encoding)).await?;
        with_timeout(stream.start(&source.slot)).await?;
        // Read now that the slot is ours, since nothing else can move it any more.
        let server = source.server().await?;
        let Some((position, wal_end)) = server.slot_position.zip(server.wal_end) else {
            return Err(Error::unavailable("the replication slot has gone"));
        };
        let (position, wal_end) = (position.cast_unsigned(), wal_end.cast_unsigned());
        let fingerprint = fingerprint(&(&server.timeline, &catalog), rules);
        let stored = checkpoints.positions(fingerprint).await;
        // A slot past the checkpoint skips changes; a checkpoint past the WAL's end is of a
        // database that has since been restored.
        let resumed = (stored.iter().filter_map(|text| parse_lsn(text).ok()))
            .any(|stored| (position..=wal_end).contains(&stored));
        let skipped_up_to = match resumed {
            true => None,
            false => Some(snapshot::new_transaction_id(&mut source).await?),
        };
        Ok(Self {
            source,
            stream,
            parser: LogicalReplicationParser::with_protocol_version(1),
            rules,
            catalog,
            relations: HashMap::new(),
            clock: ServerClock::new(server.now),
            fingerprint,
            position,
            skipped_up_to,
            reading: None,
            pending: Vec::new(),
        })
    }

    fn apply(&mut self, message: Message, batch: &mut Batch) {
        match message {
            Message::Begin { timestamp, xid, .. } => {
                self.reading = Some(timestamp.saturating_add(EPOCH));
                self.pending.push(xid);
            }
            Message::Commit { end_lsn, .. } => {
                self.reading = None;
                self.position = self.position.max(end_lsn);
            }
            Message::Relation {
                relation_id,
                columns,
                ..
            } => self.add_relation(relation_id, &columns),
            Message::Insert { relation_id, tuple } => {
                self.add(relation_id, Change::Insert(&tuple), batch);
            }
            Message::Update {
                relation_id,
                old_tuple,
                new_tuple,
                ..
            } => {
                let change = Change::Update(old_tuple.as_ref(), &new_tuple);
                self.add(relation_id, change, batch);
            }
            Message::Delete {
                relation_id,
                old_tuple,
                ..
            } => {
                self.add(relation_id, Change::Delete(&old_tuple), batch);
            }
            Message::Truncate { .. } => batch.clear(|| "a table was truncated".into()),
            _ => {}
        }
    }

    /// Takes a table's layout from the stream, which has it as it was when the change was made.
    fn add_relation(&mut self, oid: u32, columns: &[ColumnInfo]) {
        let names: Vec<&str> = columns.iter().map(|column| &*column.name).collect();
        let rules = (self.rules.iter().zip(&self.catalog.hierarchies))
            .filter(|(_, hierarchy)| hierarchy.iter().any(|table| table.oid == oid))
            .map(|(rule, _)| (rule, rule.indexes_among(&names)));
        let kinds = &self.catalog.kinds;
        let columns = columns.iter().map(|column| Column {
            kind: kinds.get(&column.type_id).copied().unwrap_or_default(),
            in_identity: column.is_key(),
        });
        let relation = Relation {
            rules: rules.collect(),
            columns: columns.collect(),
        };
        self.relations.insert(oid, relation);
    }

    fn add(&self, oid: u32, change: Change<'_>, batch: &mut Batch) {
        let relation = self.relations.get(&oid);
        let Some(relation) = relation.filter(|relation| !relation.rules.is_empty()) else {
            return batch.clear(|| "a table has been added or removed".into());
        };
        for followed @ (rule, _) in &relation.rules {
            let old = change.has_old().then(|| {
                relation.row(followed, |index| {
                    change.before(index, relation.columns[index].in_identity)
                })
            });
            let new = change
                .has_new()
                .then(|| relation.row(followed, |index| change.after(index)));
            batch.add_change(rule, old.as_ref(), new.as_ref());
        }
    }
}

impl Log for Wal<'_> {
    type Event = Frame;

    fn resumed(&self) -> bool {
        self.skipped_up_to.is_none()
    }

    async fn skipped_are_visible(&mut self) -> Result<bool, Error> {
        let snapshot = Snapshot::take(&mut self.source).await?;
        Ok(self
            .skipped_up_to
            .is_none_or(|skipped_up_to| snapshot.all_have_ended_up_to(skipped_up_to)))
    }

    async fn receive(&mut self) -> Result<Frame, Error> {
        self.stream.receive().await
    }

    async fn decode(&mut self, frame: Frame, batch: &mut Batch) -> Result<(), Error> {
        match frame {
            Frame::Data(bytes) => match self.parser.parse_wal_message_bytes(bytes) {
                Ok(parsed) => self.apply(parsed.message, batch),
                Err(_) => batch.clear(|| "a change could not be decoded".into()),
            },
            // This is what keeps WAL from piling up while only other tables are written.
            Frame::Keepalive(sent) if self.reading.is_none() => {
                self.position = self.position.max(sent);
            }
            Frame::Keepalive(_) => {}
            Frame::Undecodable(error) => {
                with_timeout(self.source.drop_slot()).await?;
                return Err(error);
            }
        }
        if let Some(committed) = self.reading
            && batch.oldest_commit().is_none()
        {
            batch.note_age(self.clock.since(committed));
        }
        Ok(())
    }

    fn is_inside_transaction(&self) -> bool {
        self.reading.is_some()
    }

    async fn decoded_are_visible(&mut self) -> Result<bool, Error> {
        if !self.pending.is_empty() {
            let snapshot = Snapshot::take(&mut self.source).await?;
            self.pending.retain(|&id| !snapshot.has_ended(id));
        }
        Ok(self.pending.is_empty())
    }

    async fn review(&mut self) -> Result<Review, Error> {
        let server = self.source.server().await?;
        self.clock = ServerClock::new(server.now);
        Error::unless_empty(server.problems())?;
        if Catalog::read(&mut self.source, self.rules).await? != self.catalog {
            return Ok(Review::Changed);
        }
        // Old servers also send empty transactions, which would pile up in `pending`.
        self.decoded_are_visible().await?;
        let unpublished = self.catalog.unpublished();
        Ok(unpublished.map_or(Review::Unchanged, |table| {
            Review::Unpublished(table.name.clone())
        }))
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            fingerprint: self.fingerprint,
            position: format_lsn(self.position),
        }
    }

    async fn acknowledge(&mut self) -> Result<(), Error> {
        self.stream.acknowledge(self.position).await
    }

    async fn close(self) {
        let _ = self.stream.close().await;
        self.source.close().await;
    }
}

/// A table or partition, as the stream last described it.
struct Relation<'a> {
    rules: Vec<(&'a Rule, ColumnIndexes)>,
    columns: Vec<Column>,
}

struct Column {
    kind: Kind,
    in_identity: bool,
}

impl Relation<'_> {
    fn row<'t>(
        &self,
        (rule, indexes): &(&Rule, ColumnIndexes),
        value: impl Fn(usize) -> Option<&'t ColumnData>,
    ) -> Row {
        let cell = |index: usize| match value(index)? {
            value if value.is_null() => Some(Cell::null()),
            value => self.columns[index].kind.cell(&value.as_str()?),
        };
        let version = |index: usize| self.columns[index].kind.version(&value(index)?.as_str()?);
        rule.row(indexes, cell, version)
    }
}

#[derive(Clone, Copy)]
enum Change<'t> {
    Insert(&'t TupleData),
    /// The old row is left out if its identity has not changed.
    Update(Option<&'t TupleData>, &'t TupleData),
    Delete(&'t TupleData),
}

impl<'t> Change<'t> {
    fn has_old(self) -> bool {
        !matches!(self, Self::Insert(_))
    }

    fn has_new(self) -> bool {
        !matches!(self, Self::Delete(_))
    }

    /// Old values outside the replica identity arrive as nulls, whatever they were.
    fn before(self, index: usize, in_identity: bool) -> Option<&'t ColumnData> {
        match self {
            Self::Update(Some(row), _) | Self::Update(None, row) | Self::Delete(row)
                if in_identity =>
            {
                row.get_column(index)
            }
            _ => None,
        }
    }

    /// A large value that an update left alone is only in the old row.
    fn after(self, index: usize) -> Option<&'t ColumnData> {
        match self {
            Self::Update(Some(old), new) if new.get_column(index)?.is_unchanged() => {
                old.get_column(index).filter(|value| !value.is_null())
            }
            Self::Insert(new) | Self::Update(_, new) => new.get_column(index),
            Self::Delete(_) => None,
        }
    }
}
