//! Evictions that are still to be made: retries, double deletes and repeats.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Span;

use super::Target;
use super::repeats::Repeats;
use crate::observe::Evicted;
use crate::protocol::nonce;

/// What one round trip carries. Owed keys must all be fenced within the grace that other instances
/// allow after an outage, so past this many a clear of the namespace stands in for further ones.
const MOST_OWED: usize = 8_000;
/// The same limit for keys that are due later, which only bounds memory.
const MOST_DELAYED: usize = 250_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Due {
    /// It should have landed already.
    Owed,
    At(Instant),
}

pub(super) struct Job {
    pub targets: Vec<Target>,
    /// How it is reported.
    pub label: Evicted,
    pub span: Span,
}

/// When a job is due, and its serial number (0 for the clear that stands in for an overflow).
pub(super) type JobId = (Due, u64);

#[derive(Default)]
pub(super) struct RetryQueue {
    state: Mutex<State>,
    pub changed: Notify,
    lost_worker: AtomicBool,
}

#[derive(Default)]
struct State {
    jobs: BTreeMap<JobId, Arc<Job>>,
    repeats: Repeats,
    /// The job that was last made of repeats.
    repeats_job: Option<JobId>,
    serials: u64,
    owed: usize,
    delayed: usize,
    /// When the latest overflow of delayed jobs is to be cleared.
    clear_at: Option<Instant>,
    /// The worker's id, and when it counts as gone: its runtime may have stopped running it.
    worker: Option<(u64, Instant)>,
}

impl State {
    fn count(&mut self, due: Due) -> &mut usize {
        match due {
            Due::Owed => &mut self.owed,
            Due::At(_) => &mut self.delayed,
        }
    }

    fn new_id(&mut self, due: Due) -> JobId {
        self.serials += 1;
        (due, self.serials)
    }

    /// Overflows within a second of each other share one clear.
    fn overflow_id(&mut self, due: Due) -> JobId {
        let Due::At(at) = due else { return (due, 0) };
        let latest = at + Duration::from_secs(1);
        let shared = self.clear_at.filter(|clear| (at..=latest).contains(clear));
        (Due::At(*self.clear_at.insert(shared.unwrap_or(latest))), 0)
    }

    /// Returns whether it replaced a job.
    fn insert(&mut self, id: JobId, targets: Vec<Target>, label: Evicted) -> bool {
        let (replaced, span) = (self.remove(id).is_some(), Span::current());
        *self.count(id.0) += targets.len();
        let job = Job {
            targets,
            label,
            span,
        };
        self.jobs.insert(id, Arc::new(job));
        replaced
    }

    fn remove(&mut self, id: JobId) -> Option<Arc<Job>> {
        let job = self.jobs.remove(&id)?;
        *self.count(id.0) -= job.targets.len();
        Some(job)
    }

    /// Queues `targets` if they fit, and otherwise gives them back.
    fn push(&mut self, targets: Vec<Target>, due: Due, label: Evicted) -> Option<Vec<Target>> {
        let most = if due == Due::Owed {
            MOST_OWED
        } else {
            MOST_DELAYED
        };
        if *self.count(due) + targets.len() > most {
            return Some(targets);
        }
        if !targets.is_empty() {
            let id = self.new_id(due);
            self.insert(id, targets, label);
        }
        None
    }

    fn next_due(&self) -> Option<Due> {
        let job = self.jobs.keys().next().map(|(due, _)| *due);
        job.into_iter()
            .chain(self.repeats.next_due().map(Due::At))
            .min()
    }
}

impl RetryQueue {
    /// If `targets` do not fit, queues `namespace` instead. Returns whether that is a new clear.
    pub fn push(&self, targets: Vec<Target>, due: Due, label: Evicted, namespace: &Bytes) -> bool {
        self.change(|state| {
            let Some(mut left_out) = state.push(targets, due, label) else {
                return false;
            };
            // A clear leaves no floors, so those follow it.
            left_out.retain(|target| target.version.is_some());
            state.push(left_out, due.max(Due::At(Instant::now())), label);
            let (id, clear) = (state.overflow_id(due), Target::clear(namespace));
            !state.insert(id, vec![clear], label)
        })
    }

    /// See [`Repeats::add`].
    pub fn repeat(&self, targets: &[Target], after: Duration, namespace: &Bytes) {
        self.change(|state| state.repeats.add(targets, after, namespace));
    }

    /// See [`Repeats::ended_within`].
    pub fn repeating(&self, ago: Duration) -> Vec<Target> {
        self.state.lock().repeats.ended_within(ago)
    }

    /// Wakes the worker if `change` makes something due sooner.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (before, output) = (state.next_due(), change(&mut state));
        if state.next_due() != before {
            self.changed.notify_one();
        }
        output
    }

    pub fn pending(&self) -> usize {
        let state = self.state.lock();
        state.owed + state.delayed
    }

    /// The first jobs that are due, about one round trip's worth. They stay queued until they are
    /// [finished](Self::finish), so nothing can lose them.
    pub fn due(&self) -> Vec<(JobId, Arc<Job>)> {
        let (mut state, now) = (self.state.lock(), Due::At(Instant::now()));
        // One such job at a time, or an outage would pile up every repeat of each key.
        if (state.repeats_job).is_none_or(|id| !state.jobs.contains_key(&id)) {
            let (id, repeats) = (state.new_id(now), state.repeats.take_due(MOST_OWED));
            if !repeats.is_empty() {
                state.insert(id, repeats, Evicted::Repeated);
                state.repeats_job = Some(id);
            }
        }
        let mut keys = 0;
        let due = state.jobs.range(..=(now, u64::MAX)).take_while(|(_, job)| {
            let is_first = keys == 0;
            keys += job.targets.len();
            is_first || keys <= MOST_OWED
        });
        due.map(|(id, job)| (*id, job.clone())).collect()
    }

    pub fn finish(&self, id: JobId, job: &Arc<Job>) {
        let mut state = self.state.lock();
        // A newer overflow may have taken the id, and needs a clear of its own.
        if state.jobs.get(&id).is_some_and(|now| Arc::ptr_eq(now, job)) {
            state.remove(id);
        }
    }

    /// Runs `then` under the queue's lock, if no eviction is owed.
    pub fn if_nothing_owed(&self, then: impl FnOnce() -> bool) -> bool {
        let state = self.state.lock();
        state.owed == 0 && then()
    }

    pub fn bring_forward(&self, latest: Instant) {
        let (mut state, latest) = (self.state.lock(), Due::At(latest));
        for job in state.jobs.split_off(&(latest, u64::MAX)).into_values() {
            let id = state.new_id(latest);
            state.jobs.insert(id, job);
        }
        self.changed.notify_one();
    }

    /// Whether the worker ended with its runtime, and left work behind.
    #[inline]
    pub fn has_lost_its_worker(&self) -> bool {
        self.lost_worker.load(SeqCst)
    }

    /// The id for a new worker, unless one has checked in within `absence`.
    pub fn new_worker(&self, absence: Duration) -> Option<u64> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.worker.is_some_and(|(_, gone)| gone > now) {
            return None;
        }
        self.lost_worker.store(false, SeqCst);
        Some(state.worker.insert((nonce(), now + absence)).0)
    }

    /// When the next job is due. `None` tells `worker` to end: it has been replaced, or there is no
    /// job and it `may_end`.
    pub fn check_in(
        &self,
        worker: u64,
        absence: Duration,
        may_end: impl FnOnce() -> bool,
    ) -> Option<Instant> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.worker.take_if(|(id, _)| *id == worker)?;
        let next = match state.next_due() {
            Some(Due::At(at)) => at,
            None if may_end() => return None,
            _ => now,
        };
        state.worker = Some((worker, now + absence));
        Some(next)
    }

    /// Notes that `worker` was dropped. Returns whether it leaves evictions owed.
    pub fn worker_dropped(&self, worker: u64) -> bool {
        let mut state = self.state.lock();
        let was_current = state.worker.take_if(|(id, _)| *id == worker).is_some();
        self.lost_worker.fetch_or(was_current, SeqCst);
        was_current && state.owed > 0
    }
}
