//! The follower's loop: read a batch, wait until it is visible, evict it, and only then move on.

use std::mem;
use std::time::Duration;

use cachekit::{Cache, Eviction};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::batch::{Batch, Parts, eviction};
use crate::cdc::Status;
use crate::checkpoint::Checkpoints;
use crate::error::Error;
use crate::source::{Log, Review, Session};

/// How long a batch waits for company. It saves round trips under load.
const LINGER: Duration = Duration::from_millis(2);
/// When a batch is sent although more is waiting. It may take twice this to end a transaction.
const FULL: usize = 2048;
const OLDEST: Duration = Duration::from_millis(22);
/// How often the position is stored and the schema is looked at.
const TICK: Duration = Duration::from_secs(1);
/// How long one step may stall before the connections are dropped and made again. A database
/// that is shutting down waits for its log's readers, so this must not be long.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long the log may say nothing. Both sources ask their server for a heartbeat.
const SILENCE: Duration = Duration::from_secs(60);
const STANDBY_POLL: Duration = Duration::from_millis(250);
/// How often a warning that keeps coming back is logged.
const LOG_EVERY: Duration = Duration::from_secs(10);

/// What outlasts a connection.
pub(crate) struct Follower {
    pub cache: Cache,
    pub checkpoints: Checkpoints,
    pub status: watch::Sender<Status>,
    pub stop: watch::Receiver<bool>,
    /// Every change committed before this moment has been evicted.
    pub current_at: Instant,
    pub next_warning: Instant,
}

impl Follower {
    /// Follows `log` until asked to stop or until it must be opened again.
    pub async fn follow(&mut self, mut log: impl Log) -> Result<(), Error> {
        let mut settled = log.resumed() || self.start_afresh(&mut log).await?;
        self.save(&mut log, settled).await?;
        self.set_status(Status::Following);
        let mut heard_at = Instant::now();
        let mut tick_at = heard_at + TICK;
        let mut parts = Parts::default();
        loop {
            let first = tokio::select! {
                biased;
                _ = self.stop.wait_for(|stop| *stop) => break,
                event = timeout_at(tick_at, log.receive()) => event.ok().transpose()?,
            };
            if let Some(first) = first {
                heard_at = Instant::now();
                let mut batch = gather(&mut log, first, &parts).await?;
                if log.is_inside_transaction() {
                    self.deliver(&mut log, &batch).await?;
                    parts.add(batch);
                } else {
                    mem::take(&mut parts).rejoin(&mut batch);
                    self.deliver(&mut log, &batch).await?;
                }
            } else if heard_at.elapsed() > SILENCE {
                return Err(Error::unavailable("its log has gone silent"));
            } else if heard_at.elapsed() > 2 * TICK {
                self.report_lag(self.current_at.elapsed());
            }
            if Instant::now() < tick_at {
                continue;
            }
            match in_time(log.review()).await? {
                Review::Unchanged => {}
                Review::Changed => break,
                Review::BlindTo(table) => self.clear(&format!("{table} is not published")).await?,
            }
            if !settled && in_time(log.has_settled()).await? {
                let reason = "the transactions that were open at the last clear have ended";
                self.clear(reason).await?;
                settled = true;
            }
            self.save(&mut log, settled).await?;
            tick_at = Instant::now() + TICK;
        }
        self.save(&mut log, settled).await?;
        let _ = timeout(TICK, log.close()).await;
        Ok(())
    }

    /// Clears the namespace, and says whether that covered every change that has been missed.
    async fn start_afresh(&mut self, log: &mut impl Log) -> Result<bool, Error> {
        self.checkpoints.forget().await?;
        let settled = self.wait_until(log, Condition::Settled).await?;
        tracing::info!(
            "clearing the namespace: a first start, a lost position, or a new schema or config"
        );
        self.evict(|| vec![eviction().all()]).await?;
        Ok(settled)
    }

    async fn deliver(&mut self, log: &mut impl Log, batch: &Batch) -> Result<(), Error> {
        self.current_at = batch.oldest_commit().unwrap_or_else(Instant::now);
        if !batch.is_empty() {
            // Evicting any sooner would let a reader put the old row back.
            if !self.wait_until(log, Condition::Visible).await? {
                return Err(Error::unavailable(
                    "a commit is in its log but not visible yet; is a synchronous standby down?",
                ));
            }
            if let Some(reason) = batch.reason_to_clear() {
                self.warn_of_clear(reason);
            }
            self.evict(|| batch.evictions()).await?;
        }
        self.report_lag(self.current_at.elapsed());
        Ok(())
    }

    /// Says whether `condition` came to hold within the time that it is given.
    async fn wait_until(&self, log: &mut impl Log, condition: Condition) -> Result<bool, Error> {
        let started = Instant::now();
        loop {
            let (holds, limit) = match condition {
                Condition::Settled => (in_time(log.has_settled()).await?, TICK),
                Condition::Visible => (in_time(log.is_visible()).await?, PATIENCE),
            };
            if holds || started.elapsed() >= limit {
                return Ok(holds);
            }
            self.report_lag(self.current_at.elapsed());
            sleep((started.elapsed() / 4).min(Duration::from_millis(50))).await;
        }
    }

    async fn save(&mut self, log: &mut impl Log, settled: bool) -> Result<(), Error> {
        // Stored first: a slot that is ahead of the checkpoint reads as a lost position.
        if settled {
            self.checkpoints.store(log.checkpoint()).await;
        }
        in_time(log.acknowledge()).await
    }

    async fn clear(&mut self, reason: &str) -> Result<(), Error> {
        self.warn_of_clear(reason);
        self.evict(|| vec![eviction().all()]).await
    }

    /// Tries for a while, since opening the log again repeats a whole transaction.
    async fn evict(&self, evictions: impl Fn() -> Vec<Eviction>) -> Result<(), Error> {
        let deadline = Instant::now() + PATIENCE;
        while let Err(error) = self.cache.try_evict(evictions()).await {
            if Instant::now() >= deadline {
                return Err(error.into());
            }
            self.report_lag(self.current_at.elapsed());
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    fn warn_of_clear(&mut self, reason: &str) {
        if self.may_warn() {
            tracing::warn!(reason, "clearing the namespace");
        }
    }

    fn may_warn(&mut self) -> bool {
        let may = Instant::now() >= self.next_warning;
        if may {
            self.next_warning = Instant::now() + LOG_EVERY;
        }
        may
    }

    /// Waits for the copy that is following to stop.
    pub async fn stand_by(&mut self, session: &mut impl Session) -> Result<(), Error> {
        let mut vouched_at = Instant::now();
        while !in_time(session.try_lead()).await? {
            self.set_status(Status::Standby);
            self.current_at = Instant::now();
            self.report_lag(Duration::ZERO);
            if vouched_at.elapsed() > PATIENCE {
                if self.checkpoints.stored().await.is_some() {
                    vouched_at = Instant::now();
                } else if self.may_warn() {
                    tracing::warn!(
                        "the copy that is following has left no position in this cache; if it \
                         evicts from another one, give each cache its own `name` in the config"
                    );
                }
            }
            sleep(STANDBY_POLL).await;
        }
        Ok(())
    }

    pub fn report_lag(&self, lag: Duration) {
        self.cache.report_lag(cachekit::Follower::Cdc, lag);
    }

    pub fn set_status(&self, status: Status) {
        if *self.status.borrow() != status {
            tracing::info!(?status, "change data capture");
            self.status.send_replace(status);
        }
    }
}

/// Decodes `first` and whatever follows it closely, up to the end of a transaction if it can.
async fn gather<L: Log>(log: &mut L, first: L::Event, parts: &Parts) -> Result<Batch, Error> {
    let (started, mut batch) = (Instant::now(), Batch::default());
    let mut event = first;
    loop {
        log.decode(event, &mut batch).await?;
        let (full, oldest, linger) = match log.is_inside_transaction() {
            true => (2 * FULL, 2 * OLDEST, 2 * OLDEST),
            false if !parts.is_empty() => return Ok(batch),
            false => (FULL, OLDEST, LINGER),
        };
        // With a backlog no read ever waits, and a batch may never fill.
        if batch.size() >= full || started.elapsed() >= oldest {
            return Ok(batch);
        }
        match timeout_at(started + linger, log.receive()).await {
            Ok(next) => event = next?,
            Err(_) => return Ok(batch),
        }
    }
}

#[derive(Clone, Copy)]
enum Condition {
    Settled,
    Visible,
}

/// Bounds one exchange with the database.
pub(crate) async fn in_time<T, E: Into<Error>>(
    exchange: impl Future<Output = Result<T, E>>,
) -> Result<T, Error> {
    match timeout(PATIENCE, exchange).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(Error::unavailable("it did not answer in time")),
    }
}
