//! The background task that works off the backlog and brings a failed backend back into use.
//!
//! It runs only while there is work, on the runtime of whichever call found some.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use tracing::Span;

use super::Target;
use crate::Cache;
use crate::link::{Health, Patience};
use crate::observe::{Event, Evicted};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const CHECK_IN: Duration = Duration::from_secs(1);

/// `shutdown` waits this long for a double delete's time, and this long in all.
const SHUTDOWN_DELAYS: Duration = Duration::from_secs(2);
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(5);
const SHUTDOWN_POLL: Duration = Duration::from_millis(5);

impl Cache {
    /// Waits for commits under way, retries and double deletes. Call it before the process exits.
    ///
    /// A double delete that is more than 2 s away is brought forward. After 5 s it gives up and
    /// logs an error; [`Stats::evictions_pending`](crate::Stats::evictions_pending) then says how
    /// many evictions are left. The cache stays usable.
    pub async fn shutdown(&self) {
        let (backlog, began) = (&self.inner.backlog, Instant::now());
        while backlog.unfinished() > 0 {
            if began.elapsed() >= SHUTDOWN_LIMIT {
                return self.inner.observer.shut_down_with(backlog.unfinished());
            }
            backlog.bring_forward(began + SHUTDOWN_DELAYS);
            self.keep_up();
            sleep(SHUTDOWN_POLL).await;
        }
    }

    /// Starts the upkeep task, unless it is running.
    pub(crate) fn keep_up(&self) {
        if let Some(id) = self.inner.backlog.attend(self.longest_absence()) {
            let cache = self.clone();
            // It serves every caller, so it holds no one's span open.
            crate::task::spawn_in(Span::none(), Upkeep { cache, id }.run());
        } else if !self.inner.link.is_trusted() {
            self.inner.backlog.changed.notify_one();
        }
    }

    /// A task that has not checked in for this long is not being run, and is replaced.
    fn longest_absence(&self) -> Duration {
        2 * CHECK_IN + 4 * self.inner.config.timeout
    }
}

struct Upkeep {
    cache: Cache,
    id: u64,
}

impl Upkeep {
    async fn run(self) {
        let (inner, absence) = (&self.cache.inner, self.cache.longest_absence());
        loop {
            if self.flush().await && !inner.link.is_trusted() {
                self.probe().await;
            }
            let may_leave = || inner.link.is_trusted() || Arc::strong_count(inner) == 1;
            let Some(next) = inner.backlog.check_in(self.id, absence, may_leave) else {
                return;
            };
            if inner.link.is_trusted() {
                let wake = next.min(Instant::now() + CHECK_IN);
                _ = timeout_at(wake, inner.backlog.changed.notified()).await;
            } else {
                sleep(RETRY_INTERVAL).await;
            }
        }
    }

    /// Returns whether all that was due has landed.
    async fn flush(&self) -> bool {
        let (cache, began) = (&self.cache, Instant::now());
        let due = cache.inner.backlog.due();
        let targets: Vec<Target> = due
            .iter()
            .flat_map(|(_, job)| job.targets.clone())
            .collect();
        if cache
            .evict_now(Patience::Full, &targets, self.id)
            .await
            .is_err()
        {
            return false;
        }
        for (_, job) in &due {
            let how = if job.owed {
                Evicted::Retried
            } else {
                Evicted::DoubleDelete
            };
            job.span
                .in_scope(|| cache.report(Event::Evict(how), &job.targets, began));
        }
        cache.inner.backlog.finish(&due);
        true
    }

    async fn probe(&self) {
        let inner = &self.cache.inner;
        if self.cache.ping().await.is_err() {
            inner.link.change(Health::Recovering, Health::Down);
            return;
        }
        let answering_for = inner.link.answered();
        // Another instance's retry may first have to time out, and then wait for its turn.
        let grace = inner.config.timeout + 4 * RETRY_INTERVAL;
        let trust = || inner.link.change(Health::Recovering, Health::Trusted);
        if answering_for >= grace && inner.backlog.if_nothing_owed(trust) {
            inner.observer.backend_recovered();
        }
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        // Unless it has signed off, its runtime has ended. The next call starts it on another.
        let inner = &self.cache.inner;
        if inner.backlog.abandon(self.id) {
            inner.link.change(Health::Trusted, Health::Down);
        }
    }
}
