//! What a running copy does: connect, wait for the lock, and follow the log.
//!
//! To follow, it reads a batch, waits until other connections can see the changes, evicts their
//! keys, and only then moves the position.

use std::mem;
use std::time::Duration;

use cachekit::{Cache, Eviction, Follower};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::batch::{Batch, EvictedParts, eviction};
use crate::checkpoint::Checkpoints;
use crate::error::Error;
use crate::rule::Rule;
use crate::source::{Log, Review, STEP_TIMEOUT, Source, require_ready, with_timeout};

/// How long a batch waits for more changes. It saves round trips under load.
const BATCH_DELAY: Duration = Duration::from_millis(2);
/// A batch is sent at this size or age, or at twice that in the middle of a transaction.
const BATCH_KEYS: usize = 2048;
const BATCH_AGE: Duration = Duration::from_millis(22);
/// How often the position is stored and the schema is checked.
const TICK: Duration = Duration::from_secs(1);
/// How long the log may send nothing. Both sources ask their server for a heartbeat.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// Creating a slot waits for every transaction that is open.
const OPEN_TIMEOUT: Duration = Duration::from_secs(120);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);
const STANDBY_POLL: Duration = Duration::from_millis(250);
/// How often a new connection shows where the URL leads.
const URL_POLL: Duration = Duration::from_secs(5);
/// How often a warning that keeps coming back is logged.
const WARN_EVERY: Duration = Duration::from_secs(10);

/// What a [`Cdc`](crate::Cdc) is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It has not yet reached both servers and passed its checks.
    Starting,
    /// Another copy is following, or the cache is disabled.
    Standby,
    /// Every change from now on will be evicted.
    Following,
    /// It has lost a server, and will go on from where it was.
    Reconnecting,
}

/// The state that is kept from one connection to the next.
pub(crate) struct Worker<'a> {
    cache: &'a Cache,
    name: &'a str,
    rules: &'a [Rule],
    status: &'a watch::Sender<Status>,
    stop: watch::Receiver<bool>,
    checkpoints: Checkpoints,
    /// Every change committed before this moment has been evicted.
    evicted_until: Instant,
    next_warning: Instant,
}

impl<'a> Worker<'a> {
    pub fn new(
        cache: &'a Cache,
        name: &'a str,
        rules: &'a [Rule],
        status: &'a watch::Sender<Status>,
        stop: watch::Receiver<bool>,
    ) -> Self {
        Self {
            cache,
            name,
            rules,
            status,
            stop,
            checkpoints: Checkpoints::new(cache.clone(), name),
            evicted_until: Instant::now(),
            next_warning: Instant::now(),
        }
    }

    /// Follows until asked to stop, and connects again after each failure.
    pub async fn run<S: Source>(mut self, address: &S::Address) -> Result<(), Error> {
        let mut pause = FIRST_RETRY;
        while !*self.stop.borrow() {
            let Err(error) = self.connect_and_follow::<S>(address).await else {
                continue;
            };
            let status = *self.status.borrow();
            match status {
                Status::Starting if error.needs_an_operator() => {
                    tracing::error!(error = error.to_string(), "change data capture has stopped");
                    return Err(error);
                }
                Status::Following => pause = FIRST_RETRY,
                _ => pause = (pause * 2).min(SLOWEST_RETRY),
            }
            if status != Status::Starting {
                self.set_status(Status::Reconnecting);
            }
            self.report_lag();
            tracing::warn!(
                error = error.to_string(),
                lag = ?self.evicted_until.elapsed(),
                "change data capture is interrupted, and will try again"
            );
            sleep(pause).await;
        }
        Ok(())
    }

    async fn connect_and_follow<S: Source>(&mut self, address: &S::Address) -> Result<(), Error> {
        let mut source = with_timeout(S::connect(address, self.name)).await?;
        with_timeout(source.repair()).await?;
        if *self.status.borrow() == Status::Starting {
            require_ready(&mut source, self.rules).await?;
        }
        // A copy that cannot evict must neither create a slot nor keep a standby waiting.
        self.cache.ping().await?;
        let server_id = with_timeout(source.server_id()).await?;
        let name = self.name;
        let require_same_server = || require_server::<S>(address, name, &server_id);
        let watch_url = async {
            loop {
                sleep(URL_POLL).await;
                require_same_server().await?;
            }
        };
        let work = async {
            self.wait_for_lock(&mut source).await?;
            let opening = timeout(OPEN_TIMEOUT, source.open(self.rules, &mut self.checkpoints));
            let too_slow = "its log did not open in time; is a long transaction in the way?";
            let log = opening.await.map_err(|_| Error::unavailable(too_slow))??;
            // The log has a connection of its own, which is newer than the one with the lock.
            require_same_server().await?;
            self.follow(log).await
        };
        tokio::select! {
            moved = watch_url => moved,
            result = work => result,
        }
    }

    async fn wait_for_lock(&mut self, source: &mut impl Source) -> Result<(), Error> {
        let mut position_seen_at = Instant::now();
        while !with_timeout(source.try_lock()).await? {
            self.set_status(Status::Standby);
            self.evicted_until = Instant::now();
            self.cache.report_lag(Follower::Cdc, Duration::ZERO);
            if position_seen_at.elapsed() > WARN_EVERY {
                if self.checkpoints.stored().await.is_some() {
                    position_seen_at = Instant::now();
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

    /// Follows `log` until asked to stop or until it must be opened again.
    async fn follow(&mut self, mut log: impl Log) -> Result<(), Error> {
        // A clear covers the skipped changes only if they were visible by then.
        let mut must_clear_again = false;
        if !log.resumed() {
            self.checkpoints.forget().await?;
            must_clear_again = !self.wait_until(&mut log, Visible::Skipped).await?;
            tracing::info!(
                "clearing the namespace: a first start, a lost position, or a new schema or config"
            );
            self.evict(|| vec![eviction().all()]).await?;
        }
        self.save_position(&mut log, must_clear_again).await?;
        self.set_status(Status::Following);
        let mut heard_at = Instant::now();
        let mut tick_at = heard_at + TICK;
        let mut parts = EvictedParts::default();
        loop {
            let first = tokio::select! {
                biased;
                _ = self.stop.wait_for(|stop| *stop) => break,
                event = timeout_at(tick_at, log.receive()) => event.ok().transpose()?,
            };
            if let Some(first) = first {
                heard_at = Instant::now();
                let mut batch = read_batch(&mut log, first, &parts).await?;
                if log.is_inside_transaction() {
                    self.evict_batch(&mut log, &batch).await?;
                    parts.add(batch);
                } else {
                    mem::take(&mut parts).repeat_in(&mut batch);
                    self.evict_batch(&mut log, &batch).await?;
                }
            } else if heard_at.elapsed() > SILENCE_TIMEOUT {
                return Err(Error::unavailable("its log has gone silent"));
            } else if heard_at.elapsed() > 2 * TICK {
                self.report_lag();
            }
            if Instant::now() < tick_at {
                continue;
            }
            match with_timeout(log.review()).await? {
                Review::Unchanged => {}
                Review::Changed => break,
                Review::Unpublished(table) => {
                    self.clear(&format!("{table} is not published")).await?;
                }
            }
            if must_clear_again && with_timeout(log.skipped_are_visible()).await? {
                let reason = "the transactions that were open at the last clear have ended";
                self.clear(reason).await?;
                must_clear_again = false;
            }
            self.save_position(&mut log, must_clear_again).await?;
            tick_at = Instant::now() + TICK;
        }
        self.save_position(&mut log, must_clear_again).await?;
        let _ = timeout(TICK, log.close()).await;
        Ok(())
    }

    async fn evict_batch(&mut self, log: &mut impl Log, batch: &Batch) -> Result<(), Error> {
        self.evicted_until = batch.oldest_commit().unwrap_or_else(Instant::now);
        if !batch.is_empty() {
            // Evicting any sooner would let a reader put the old row back.
            if !self.wait_until(log, Visible::Decoded).await? {
                return Err(Error::unavailable(
                    "a commit is in its log but not visible yet; is a synchronous standby down?",
                ));
            }
            if let Some(reason) = batch.reason_to_clear() {
                self.warn_of_clear(reason);
            }
            self.evict(|| batch.evictions()).await?;
        }
        self.report_lag();
        Ok(())
    }

    /// Says whether the changes became visible in time.
    async fn wait_until(&self, log: &mut impl Log, changes: Visible) -> Result<bool, Error> {
        let started = Instant::now();
        loop {
            let (visible, limit) = match changes {
                Visible::Skipped => (with_timeout(log.skipped_are_visible()).await?, TICK),
                Visible::Decoded => (with_timeout(log.decoded_are_visible()).await?, STEP_TIMEOUT),
            };
            if visible || started.elapsed() >= limit {
                return Ok(visible);
            }
            self.report_lag();
            sleep((started.elapsed() / 4).min(Duration::from_millis(50))).await;
        }
    }

    /// While a clear is due, no checkpoint is stored, so that the next copy would clear too.
    async fn save_position(&mut self, log: &mut impl Log, clear_is_due: bool) -> Result<(), Error> {
        // Stored first: a slot that is ahead of the checkpoint reads as a lost position.
        if !clear_is_due {
            self.checkpoints.store(log.checkpoint()).await;
        }
        with_timeout(log.acknowledge()).await
    }

    async fn clear(&mut self, reason: &str) -> Result<(), Error> {
        self.warn_of_clear(reason);
        self.evict(|| vec![eviction().all()]).await
    }

    /// Tries for a while, since opening the log again repeats a whole transaction.
    async fn evict(&self, evictions: impl Fn() -> Vec<Eviction>) -> Result<(), Error> {
        let deadline = Instant::now() + STEP_TIMEOUT;
        while let Err(error) = self.cache.try_evict(evictions()).await {
            if Instant::now() >= deadline {
                return Err(error.into());
            }
            self.report_lag();
            sleep(FIRST_RETRY).await;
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
            self.next_warning = Instant::now() + WARN_EVERY;
        }
        may
    }

    fn report_lag(&self) {
        let lag = self.evicted_until.elapsed();
        self.cache.report_lag(Follower::Cdc, lag);
    }

    fn set_status(&self, status: Status) {
        if *self.status.borrow() != status {
            tracing::info!(?status, "change data capture");
            self.status.send_replace(status);
        }
    }
}

#[derive(Clone, Copy)]
enum Visible {
    Skipped,
    Decoded,
}

/// Fails if a new connection reaches another server than `id`. One that reaches none shows nothing.
///
/// A switchover moves a DNS name or a proxy, and the old primary may keep our connections open.
async fn require_server<S: Source>(
    address: &S::Address,
    name: &str,
    id: &str,
) -> Result<(), Error> {
    let reached = with_timeout(async {
        let mut source = S::connect(address, name).await?;
        let reached = source.server_id().await;
        source.close().await;
        reached
    });
    match reached.await {
        Ok(other) if other != id => Err(Error::unavailable("its URL now leads to another server")),
        _ => Ok(()),
    }
}

/// Decodes `first` and whatever follows it closely, up to the end of a transaction if it can.
async fn read_batch<L: Log>(
    log: &mut L,
    first: L::Event,
    parts: &EvictedParts,
) -> Result<Batch, Error> {
    let (started, mut batch) = (Instant::now(), Batch::default());
    let mut event = first;
    loop {
        log.decode(event, &mut batch).await?;
        let (max_keys, max_age, delay) = match log.is_inside_transaction() {
            true => (2 * BATCH_KEYS, 2 * BATCH_AGE, 2 * BATCH_AGE),
            false if !parts.is_empty() => return Ok(batch),
            false => (BATCH_KEYS, BATCH_AGE, BATCH_DELAY),
        };
        // With a backlog no read ever waits, and a batch may never fill.
        if batch.size() >= max_keys || started.elapsed() >= max_age {
            return Ok(batch);
        }
        match timeout_at(started + delay, log.receive()).await {
            Ok(next) => event = next?,
            Err(_) => return Ok(batch),
        }
    }
}
