//! One timer for all of a connection's calls. When it rings, those that still wait keep their own time.
//!
//! It wakes them itself, so it works even while the driver's thread is blocked.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

use super::answers::Answers;

#[derive(Default)]
pub(super) struct Alarm {
    watched: Arc<Watched>,
    /// It is left running, since setting a timer costs more than a call does.
    timer: Mutex<Option<Pin<Box<Sleep>>>>,
}

#[derive(Default)]
struct Watched {
    state: Mutex<State>,
    driver: AtomicWaker,
}

#[derive(Default)]
struct State {
    /// The oldest first.
    groups: VecDeque<Weak<Answers>>,
    rings_at: Option<Instant>,
}

impl Alarm {
    /// Wakes the callers of `group` by `late_at`, unless it has been answered.
    pub fn watch(&self, group: &Arc<Answers>, late_at: Instant) {
        let mut state = self.watched.state.lock();
        let is_over = |group: &mut Weak<Answers>| group.strong_count() == 0;
        while state.groups.pop_front_if(is_over).is_some() {}
        state.groups.push_back(Arc::downgrade(group));
        if state.rings_at.is_none_or(|rings_at| late_at < rings_at) {
            state.rings_at = Some(late_at);
            drop(state);
            self.set_timer();
        }
    }

    /// In case the thread that was to run the driver is blocked.
    pub fn also_wake(&self, driver: &Waker) {
        self.watched.driver.register(driver);
    }

    fn set_timer(&self) {
        let mut timer = self.timer.lock();
        // Read again, since another call may have asked for an earlier time meanwhile.
        let Some(rings_at) = self.watched.state.lock().rings_at else {
            return;
        };
        let waker = Waker::from(Arc::clone(&self.watched));
        // With the caller's budget spent, a plain poll would set no timer.
        let sleep = pin!(unconstrained(timer.insert(Box::pin(sleep_until(rings_at)))));
        let has_rung = sleep.poll(&mut Context::from_waker(&waker)).is_ready();
        drop(timer);
        if has_rung {
            waker.wake();
        }
    }

    /// Whether a caller waits for one of the groups.
    pub fn has_callers(&self) -> bool {
        // The driver holds each too.
        let is_awaited = |group: &Weak<Answers>| group.strong_count() > 1 && is_unanswered(group);
        self.watched.state.lock().groups.iter().any(is_awaited)
    }
}

fn is_unanswered(group: &Weak<Answers>) -> bool {
    (group.upgrade()).is_some_and(|group| group.outcome().is_none())
}

impl Wake for Watched {
    fn wake(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.rings_at = None;
        state.groups.retain(is_unanswered);
        let groups = Vec::from_iter(state.groups.iter().filter_map(Weak::upgrade));
        drop(state);
        groups.iter().for_each(|group| group.wake_late_callers());
        self.driver.wake();
    }
}
