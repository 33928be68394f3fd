//! The task that evicts what the outbox holds.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, join, select};
use sqlx::Pool;
use tokio::time::{Instant, sleep, timeout};

use super::store::DueRow;
use super::{OutboxError, row, table};
use crate::cache::Cache;
use crate::evict::Eviction;
use crate::observe::Follower;
use crate::settings::within_range;
use crate::sqlx::Driver;
use crate::task::to_completion;

/// A connection that is silent for this long is given up.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait after a failure.
const RETRY: Duration = Duration::from_millis(500);

/// Evicts what the outbox holds for one cache's namespace. See the [module](super) for an example.
///
/// Any number of relays may run, and any may be killed at any time. Rows of other namespaces wait
/// for relays of their own. Its lag is in [`Stats::outbox_lag`](crate::Stats::outbox_lag).
#[derive(Debug)]
#[must_use = "a relay does nothing until it is run"]
pub struct Relay<DB: Driver> {
    cache: Cache,
    pool: Pool<DB>,
    interval: Duration,
}

/// When the table was last read, and how old its oldest due row was then.
struct LastRead {
    at: Instant,
    lag: Duration,
}

impl<DB: Driver> Relay<DB> {
    /// A relay from the outbox in `pool`, which must be the primary's, to `cache`.
    pub fn new(cache: Cache, pool: Pool<DB>) -> Self {
        Self {
            cache,
            pool,
            interval: Duration::from_millis(250),
        }
    }

    /// How long to wait after finding no more to do. Default: 250 ms.
    pub fn interval(mut self, interval: Duration) -> Self {
        self.interval = within_range(interval);
        self
    }

    /// Relays until `stop` completes. While the database or the cache fails, it keeps trying.
    ///
    /// # Errors
    ///
    /// Only if the table is missing or the pool has been closed. The error is logged too.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), OutboxError> {
        match select(pin!(stop), pin!(self.relay_for_ever())).await {
            Either::Left(((), _)) => Ok(()),
            Either::Right((fatal, _)) => {
                tracing::error!(
                    target: "cachekit",
                    namespace = self.cache.namespace(),
                    cause = ?fatal.to_string(),
                    "the outbox relay has stopped",
                );
                Err(fatal)
            }
        }
    }

    /// Relays the rows that are due now, and returns how many there were.
    ///
    /// # Errors
    ///
    /// At the first failure of the database or the cache. No row is lost.
    pub async fn drain(&self) -> Result<u64, OutboxError> {
        self.catch_up(&mut LastRead::none_yet()).await
    }

    async fn relay_for_ever(&self) -> OutboxError {
        let namespace = self.cache.namespace();
        let mut last_read = LastRead::none_yet();
        let mut failing_with = None;
        loop {
            match self.catch_up(&mut last_read).await {
                Ok(_) => {
                    if failing_with.take().is_some() {
                        tracing::info!(target: "cachekit", namespace, "the outbox relay works again");
                    }
                    sleep(self.interval).await;
                }
                Err(
                    fatal @ (OutboxError::NoTable | OutboxError::Database(sqlx::Error::PoolClosed)),
                ) => return fatal,
                Err(error) => {
                    // Assume that the oldest row of the last read is still there.
                    let lag = last_read.lag + last_read.at.elapsed();
                    self.cache.report_lag(Follower::Outbox, lag);
                    let cause = error.to_string();
                    if failing_with.as_ref() != Some(&cause) {
                        tracing::warn!(
                            target: "cachekit",
                            namespace,
                            ?cause,
                            "the outbox relay failed, and keeps trying",
                        );
                    }
                    failing_with = Some(cause);
                    sleep(RETRY).await;
                }
            }
        }
    }

    async fn catch_up(&self, last_read: &mut LastRead) -> Result<u64, OutboxError> {
        // A disabled cache confirms every eviction, and must not finish rows that others need.
        if !self.cache.is_enabled() {
            return Ok(0);
        }
        let mut relayed = 0;
        loop {
            let rows = self.read_due().await?;
            *last_read = LastRead::of(&rows);
            self.cache.report_lag(Follower::Outbox, last_read.lag);
            relayed += self.relay(&rows).await? as u64;
            if rows.len() < table::READ_ROWS {
                return Ok(relayed);
            }
        }
    }

    /// The database finishes one batch while the cache evicts the next. Returns how many rows
    /// were finished.
    async fn relay(&self, rows: &[DueRow]) -> Result<usize, OutboxError> {
        let mut confirmed: &[DueRow] = &[];
        let mut relayed = 0;
        for batch in table::batches(rows) {
            let evict = self.cache.try_evict(self.evictions_of(batch));
            let (finished, evicted) = join(self.finish(confirmed), evict).await;
            finished?;
            evicted?;
            confirmed = batch;
            relayed += batch.len();
        }
        self.finish(confirmed).await?;
        Ok(relayed)
    }

    /// A row that cannot be read could have named any key, so it clears the namespace.
    fn evictions_of(&self, rows: &[DueRow]) -> impl Iterator<Item = Eviction> {
        rows.iter().flat_map(|row| {
            row::unpack(&row.evictions).unwrap_or_else(|| {
                tracing::warn!(
                    target: "cachekit",
                    namespace = self.cache.namespace(),
                    id = row.id,
                    "an outbox row cannot be read: clearing the namespace in its place",
                );
                vec![row::everything()]
            })
        })
    }

    async fn read_due(&self) -> Result<Vec<DueRow>, OutboxError> {
        let namespace = row::namespace_of(self.cache.evictor());
        let sql = table::select_due::<DB>(&namespace);
        self.with_connection(|connection| Box::pin(DB::select(connection, sql, namespace)))
            .await
    }

    async fn finish(&self, rows: &[DueRow]) -> Result<(), OutboxError> {
        for sql in table::finish::<DB>(rows) {
            self.with_connection(|connection| Box::pin(DB::execute(connection, sql)))
                .await?;
        }
        Ok(())
    }

    /// The pool may be the application's, so a connection goes back only between statements.
    async fn with_connection<T: Send + 'static>(
        &self,
        statement: impl FnOnce(&mut DB::Connection) -> BoxFuture<'_, sqlx::Result<T>> + Send + 'static,
    ) -> Result<T, OutboxError> {
        let mut connection = self.pool.acquire().await.map_err(OutboxError::Database)?;
        let answer = to_completion(async move {
            let answer = timeout(STATEMENT_TIMEOUT, statement(&mut connection)).await;
            answer.unwrap_or_else(|late| {
                connection.close_on_drop();
                Err(io::Error::new(io::ErrorKind::TimedOut, late).into())
            })
        });
        answer.await.map_err(OutboxError::from_database::<DB>)
    }
}

impl LastRead {
    fn none_yet() -> Self {
        Self::of(&[])
    }

    fn of(rows: &[DueRow]) -> Self {
        let age = rows
            .first()
            .map(|row| row.now_ms.saturating_sub(row.due_at_ms));
        Self {
            at: Instant::now(),
            lag: Duration::from_millis(age.unwrap_or(0).max(0).unsigned_abs()),
        }
    }
}
