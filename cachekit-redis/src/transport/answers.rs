//! What the callers of one group share: its outcome, and their wakers.

use std::mem;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use cachekit::backend::{Batch, Progress, Reading, Reply};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::error::Refusal;

#[derive(Default)]
pub(super) struct Answers {
    waiting: Mutex<Waiting>,
    outcome: OnceLock<Outcome>,
}

#[derive(Default)]
struct Waiting {
    /// One for each call. It is missing once that call has been told that it is late.
    wakers: Vec<Option<Waker>>,
    /// When the alarm is to wake them.
    late_at: Option<Instant>,
}

pub(super) enum Outcome {
    Readings {
        distinct: Vec<Result<Reading, Refusal>>,
        /// For each key of each call, its place in `distinct`.
        places: Vec<u32>,
    },
    /// `None` for a step that only the script can decide.
    Replies(Vec<Option<Reply>>),
    Refused(Refusal),
    /// The connection ended first.
    Ended,
}

impl Answers {
    /// Returns the call's number, and `late_at` if the alarm must be told of it.
    pub fn add_call(&self, waker: &Waker, late_at: Option<Instant>) -> (usize, Option<Instant>) {
        let mut waiting = self.waiting.lock();
        let is_sooner = |late_at: &Instant| waiting.late_at.is_none_or(|set| *late_at < set);
        let sooner = late_at.filter(is_sooner);
        waiting.late_at = sooner.or(waiting.late_at);
        waiting.wakers.push(Some(waker.clone()));
        (waiting.wakers.len() - 1, sooner)
    }

    #[inline]
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.get()
    }

    /// Tells every caller so far that it is late.
    pub fn wake_late_callers(&self) {
        let mut waiting = self.waiting.lock();
        waiting.late_at = None;
        let wakers = Vec::from_iter(waiting.wakers.iter_mut().filter_map(Option::take));
        drop(waiting);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Batch for Answers {
    fn progress(&self, call: usize, waker: &Waker) -> Progress {
        if self.outcome().is_some() {
            return Progress::Answered;
        }
        let mut waiting = self.waiting.lock();
        // They are taken only after the outcome is set.
        let Some(own) = waiting.wakers.get_mut(call) else {
            return Progress::Answered;
        };
        if own.as_ref().is_some_and(|own| own.will_wake(waker)) {
            return Progress::Waiting;
        }
        let replaced = own.replace(waker.clone());
        drop(waiting);
        replaced.map_or(Progress::Late, |_| Progress::Waiting)
    }

    fn reading(&self, place: usize) -> Option<&Reading> {
        let Outcome::Readings { distinct, places } = self.outcome()? else {
            return None;
        };
        distinct.get(*places.get(place)? as usize)?.as_ref().ok()
    }

    fn reply(&self, place: usize) -> Option<Reply> {
        match self.outcome()? {
            Outcome::Replies(replies) => *replies.get(place)?,
            _ => None,
        }
    }
}

/// The driver's end. If it is dropped first, the callers learn that the connection has ended.
#[derive(Default)]
pub(super) struct Answerer(pub Arc<Answers>);

impl Answerer {
    pub fn answer(&self, outcome: Outcome) {
        if self.0.outcome.set(outcome).is_ok() {
            let wakers = mem::take(&mut self.0.waiting.lock().wakers);
            wakers.into_iter().flatten().for_each(Waker::wake);
        }
    }

    pub fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Drop for Answerer {
    fn drop(&mut self) {
        if self.0.outcome().is_none() {
            self.answer(Outcome::Ended);
        }
    }
}
