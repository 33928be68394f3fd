//! Evictions that are still to be made: retries and double deletes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Span;

use super::Target;
use crate::Cache;
use crate::protocol::nonce;

/// Past these many keys, a clear of the namespace stands in for further ones. Retries must all
/// land within the grace that other instances give them.
const MOST_OWED: usize = 50_000;
const MOST_DELAYED: usize = 250_000;

#[derive(Clone, Copy)]
pub(super) enum Reason {
    /// It should have landed already.
    Owed,
    Delayed(Duration),
}

pub(super) struct Job {
    pub targets: Vec<Target>,
    pub owed: bool,
    pub span: Span,
}

/// When a job is due (`None` if it is owed), and its serial number (0 for an overflow's clear).
pub(super) type Place = (Option<Instant>, u64);

#[derive(Default)]
pub(crate) struct Backlog {
    queue: Mutex<Queue>,
    pub(super) changed: Notify,
    /// Writers that are between their fence and their release.
    open_debts: AtomicUsize,
    /// The upkeep task ended with its runtime, and left work behind.
    abandoned: AtomicBool,
}

#[derive(Default)]
struct Queue {
    jobs: BTreeMap<Place, Arc<Job>>,
    serials: u64,
    owed: usize,
    delayed: usize,
    /// When the latest overflow of delayed jobs is to be cleared.
    clear_at: Option<Instant>,
    /// The upkeep task, and when it counts as gone: its runtime may have stopped running it.
    attendant: Option<(u64, Instant)>,
}

impl Queue {
    fn count(&mut self, owed: bool) -> &mut usize {
        if owed {
            &mut self.owed
        } else {
            &mut self.delayed
        }
    }

    /// Returns whether it replaced a job.
    fn insert(&mut self, place: Place, job: Arc<Job>) -> bool {
        let replaced = self.remove(place).is_some();
        *self.count(job.owed) += job.targets.len();
        self.jobs.insert(place, job);
        replaced
    }

    fn remove(&mut self, place: Place) -> Option<Arc<Job>> {
        let job = self.jobs.remove(&place)?;
        *self.count(job.owed) -= job.targets.len();
        Some(job)
    }

    /// Overflows within a second of each other share one clear.
    fn time_to_clear(&mut self, due: Instant) -> Instant {
        let second = Duration::from_secs(1);
        let shared = self.clear_at.filter(|at| (due..=due + second).contains(at));
        *self.clear_at.insert(shared.unwrap_or(due + second))
    }
}

impl Backlog {
    pub fn pending(&self) -> usize {
        let queue = self.queue.lock();
        queue.owed + queue.delayed
    }

    pub(super) fn open_debt(&self) {
        self.open_debts.fetch_add(1, SeqCst);
    }

    pub(super) fn close_debt(&self) {
        self.open_debts.fetch_sub(1, SeqCst);
    }

    /// What a process that exited now would leave undone.
    pub(super) fn unfinished(&self) -> usize {
        self.open_debts.load(SeqCst) + self.pending()
    }

    /// The jobs stay queued until they are [finished](Self::finish), so nothing can lose them.
    pub(super) fn due(&self) -> Vec<(Place, Arc<Job>)> {
        let queue = self.queue.lock();
        let due = queue.jobs.range(..=(Some(Instant::now()), u64::MAX));
        due.map(|(place, job)| (*place, job.clone())).collect()
    }

    pub(super) fn finish(&self, done: &[(Place, Arc<Job>)]) {
        let mut queue = self.queue.lock();
        for (place, job) in done {
            // A newer overflow may have taken the place, and needs a clear of its own.
            if queue
                .jobs
                .get(place)
                .is_some_and(|now| Arc::ptr_eq(now, job))
            {
                queue.remove(*place);
            }
        }
    }

    /// Runs `then` under the queue's lock, if no eviction is owed.
    pub(super) fn if_nothing_owed(&self, then: impl FnOnce() -> bool) -> bool {
        let queue = self.queue.lock();
        queue.owed == 0 && then()
    }

    pub(super) fn bring_forward(&self, latest: Instant) {
        let mut queue = self.queue.lock();
        for job in queue
            .jobs
            .split_off(&(Some(latest), u64::MAX))
            .into_values()
        {
            queue.serials += 1;
            let place = (Some(latest), queue.serials);
            queue.jobs.insert(place, job);
        }
        self.changed.notify_one();
    }

    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(SeqCst)
    }

    /// Names a new upkeep task, unless one has checked in lately.
    pub(super) fn attend(&self, absence: Duration) -> Option<u64> {
        let (mut queue, now) = (self.queue.lock(), Instant::now());
        if queue.attendant.is_some_and(|(_, gone)| gone > now) {
            return None;
        }
        self.abandoned.store(false, SeqCst);
        Some(queue.attendant.insert((nonce(), now + absence)).0)
    }

    /// When the next job is due. `None` tells `task` to end: it has been replaced, or there is no
    /// job and it `may_leave`.
    pub(super) fn check_in(
        &self,
        task: u64,
        absence: Duration,
        may_leave: impl FnOnce() -> bool,
    ) -> Option<Instant> {
        let (mut queue, now) = (self.queue.lock(), Instant::now());
        queue
            .attendant
            .take_if(|(attendant, _)| *attendant == task)?;
        let next = queue.jobs.keys().next().map(|(due, _)| due.unwrap_or(now));
        let next = next.or_else(|| (!may_leave()).then_some(now))?;
        queue.attendant = Some((task, now + absence));
        Some(next)
    }

    /// Returns whether `task` leaves evictions owed.
    pub(super) fn abandon(&self, task: u64) -> bool {
        let mut queue = self.queue.lock();
        let attended = queue
            .attendant
            .take_if(|(attendant, _)| *attendant == task)
            .is_some();
        self.abandoned.fetch_or(attended, SeqCst);
        attended && queue.owed > 0
    }
}

impl Cache {
    pub(super) fn schedule(&self, targets: Vec<Target>, reason: Reason) {
        if targets.is_empty() {
            return;
        }
        let (due, most) = match reason {
            Reason::Owed => (None, MOST_OWED),
            Reason::Delayed(delay) => (Some(Instant::now() + delay), MOST_DELAYED),
        };
        let (owed, span) = (due.is_none(), Span::current());
        let backlog = &self.inner.backlog;
        let mut queue = backlog.queue.lock();
        let fits = *queue.count(owed) + targets.len() <= most;
        let (place, targets) = if fits {
            queue.serials += 1;
            ((due, queue.serials), targets)
        } else {
            let everything = Target::new(self.inner.namespace.stamp.clone(), "(overflow)");
            (
                (due.map(|due| queue.time_to_clear(due)), 0),
                vec![everything],
            )
        };
        let job = Job {
            targets,
            owed,
            span,
        };
        let replaced = queue.insert(place, Arc::new(job));
        let is_next = queue.jobs.keys().next() == Some(&place);
        drop(queue);

        if !fits && !replaced {
            self.inner.observer.backlog_overflowed();
        }
        if is_next {
            backlog.changed.notify_one();
        }
        self.keep_up();
    }
}
