//! Which transactions other connections can see.
//!
//! A commit reaches the binlog before the storage engine: a moment earlier as a rule, and much
//! earlier while it waits for a semi-synchronous replica.

use std::collections::HashMap;

use mysql_async::Conn;
use mysql_async::binlog::events::GtidEvent;
use mysql_async::prelude::Queryable;

use super::position::Position;
use super::setup::{Server, select, select_one};
use crate::error::Error;

/// Transactions that are in the binlog and may not be visible.
#[derive(Clone, Default)]
pub(super) struct PendingCommits {
    /// MySQL adds these to `gtid_executed` after it commits them.
    gtids: Vec<String>,
    /// MariaDB reports the position up to which it has committed.
    position: Option<Position>,
}

impl PendingCommits {
    pub fn gtid(event: &GtidEvent) -> Self {
        let source = uuid::Uuid::from_bytes(event.sid());
        let tag = event
            .tag()
            .map_or(String::new(), |tag| format!(":{}", tag.as_str()));
        Self {
            gtids: vec![format!("{source}{tag}:{}", event.gno())],
            position: None,
        }
    }

    pub fn up_to(position: Position) -> Self {
        Self {
            gtids: Vec::new(),
            position: Some(position),
        }
    }

    /// Whatever precedes `end`, which has just been read, and is still being committed.
    pub async fn before(
        end: &Position,
        server: &Server,
        connection: &mut Conn,
    ) -> Result<Self, Error> {
        if server.is_mariadb() {
            return Ok(Self::up_to(end.clone()));
        }
        // A GTID set, but for the `#thread` after each number.
        let owned: String = select_one(connection, "SELECT @@GLOBAL.gtid_owned").await?;
        let sources = owned.split(',').filter(|source| !source.trim().is_empty());
        let without_threads = |source: &str| {
            let parts = source
                .trim()
                .split(':')
                .filter_map(|part| part.split('#').next());
            parts.collect::<Vec<_>>().join(":")
        };
        Ok(Self {
            gtids: sources.map(without_threads).collect(),
            position: None,
        })
    }

    pub fn add(&mut self, later: Self) {
        self.gtids.extend(later.gtids);
        self.position = later.position.or(self.position.take());
    }

    /// Forgets the transactions once all are visible.
    pub async fn are_visible(&mut self, connection: &mut Conn) -> Result<bool, Error> {
        if !self.gtids.is_empty() {
            let query = "SELECT GTID_SUBSET(?, @@GLOBAL.gtid_executed) <=> 1";
            if connection
                .exec_first(query, (self.gtids.join(","),))
                .await?
                != Some(true)
            {
                return Ok(false);
            }
        }
        if let Some(position) = &self.position
            && committed_position(connection).await?.order() < position.order()
        {
            return Ok(false);
        }
        *self = Self::default();
        Ok(true)
    }
}

async fn committed_position(connection: &mut Conn) -> Result<Position, Error> {
    let status = select::<(String, String)>(connection, "SHOW STATUS LIKE 'Binlog_snapshot_%'");
    let mut status: HashMap<_, _> = status.await?.into_iter().collect();
    let offset = status
        .get("Binlog_snapshot_position")
        .and_then(|text| text.parse().ok());
    let position = status.remove("Binlog_snapshot_file").zip(offset);
    let position = position.map(|(file, offset)| Position::new(file, offset));
    position.ok_or_else(|| Error::unavailable("it does not report Binlog_snapshot_position"))
}
