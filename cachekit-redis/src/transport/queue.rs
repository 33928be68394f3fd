//! The calls that the driver has yet to take.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use cachekit::backend::{BackendError, Waiter};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Transport;
use super::alarm::Alarm;
use super::answers::Answers;
use super::group::{Call, Group};
use super::pace::wake_after_others;

/// This many calls join at once, and as many again in their turn. Further callers wait in their own
/// futures, and so leave nothing behind when they give up.
const QUEUE_LEN: usize = if cfg!(test) { 2 } else { 1024 };

/// Aligned, so that callers which write here do not slow those which read its neighbours.
#[repr(align(128))]
pub(super) struct Queue {
    state: Mutex<State>,
    turns: Semaphore,
    pub alarm: Alarm,
}

#[derive(Default)]
struct State {
    groups: VecDeque<Group>,
    /// For each kind of call, the place of its last group.
    open: [Option<u16>; Call::KINDS],
    calls: u16,
    turns_taken: u16,
    /// The driver, while it waits for `calls` to reach `awaited_calls`.
    driver: Option<Waker>,
    awaited_calls: u16,
    ended: Option<Box<BackendError>>,
}

/// A call's part of its group.
pub(super) struct Joined {
    pub answers: Arc<Answers>,
    pub call: usize,
    pub places: Range<usize>,
}

pub(super) enum NotJoined<'c> {
    Full(Call<'c>),
    Ended,
}

impl Queue {
    pub fn new() -> Self {
        Self {
            state: Mutex::default(),
            turns: Semaphore::new(QUEUE_LEN),
            alarm: Alarm::default(),
        }
    }

    /// Waits for the right to join a full queue. `None` if the queue has ended.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }

    /// Adds `call` to a group. With no `waiter`, the caller's first poll gives its waker, and it keeps its own time.
    pub fn join<'c>(
        &self,
        mut call: Call<'c>,
        waiter: Option<Waiter<'_>>,
        turn: Option<SemaphorePermit<'_>>,
        transport: &Transport,
    ) -> Result<Joined, NotJoined<'c>> {
        let (kind, load) = (call.kind(transport), call.load(transport));
        let mut guard = self.state.lock();
        let state = &mut *guard;
        match turn {
            _ if state.ended.is_some() => return Err(NotJoined::Ended),
            None if usize::from(state.calls) >= QUEUE_LEN => return Err(NotJoined::Full(call)),
            None => {}
            Some(turn) => {
                turn.forget();
                state.turns_taken += 1;
            }
        }
        state.calls += 1;
        let open = kind.and_then(|kind| state.open[kind]).map(usize::from);
        let (place, first) = match open.filter(|&place| state.groups[place].has_room_for(load)) {
            Some(place) => {
                let first = state.groups[place].places;
                state.groups[place].add(&mut call, load, transport);
                (place, first)
            }
            None => {
                let place = state.groups.len();
                state.groups.push_back(Group::new(call, load, transport));
                if let Some(kind) = kind {
                    state.open[kind] = Some(place as u16);
                }
                (place, 0)
            }
        };
        let group = &mut state.groups[place];
        group.calls += 1;
        let (answers, places) = (Arc::clone(&group.answerer.0), first..group.places);
        let waker = waiter.map_or(Waker::noop(), |waiter| waiter.waker);
        let (call, late_at) = answers.add_call(waker, waiter.map(|waiter| waiter.late_at));
        let is_awaited = waiter.is_none_or(|waiter| waiter.is_awaited);
        let driver = match state.calls >= state.awaited_calls {
            true if is_awaited => state.driver.take(),
            true => state.driver.clone(),
            false => None,
        };
        drop(guard);
        match driver {
            Some(driver) if is_awaited => driver.wake(),
            // Woken now, it would be kept for this thread, which the caller may go on to block.
            Some(driver) => wake_after_others(&driver),
            None => {}
        }
        if let Some(late_at) = late_at {
            self.alarm.watch(&answers, late_at);
        }
        Ok(Joined {
            answers,
            call,
            places,
        })
    }

    pub fn calls(&self) -> usize {
        self.state.lock().calls.into()
    }

    /// Ready if it has that many calls, or is full. If not, the task is woken when it is.
    pub fn poll_has(&self, calls: usize, cx: &Context<'_>) -> Poll<()> {
        self.alarm.also_wake(cx.waker());
        let mut state = self.state.lock();
        state.awaited_calls = calls.min(QUEUE_LEN) as u16;
        if state.calls >= state.awaited_calls {
            return Poll::Ready(());
        }
        if !(state.driver.as_ref()).is_some_and(|driver| driver.will_wake(cx.waker())) {
            state.driver = Some(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Moves every group into `empty`.
    pub fn take(&self, empty: &mut VecDeque<Group>) {
        let mut state = self.state.lock();
        mem::swap(&mut state.groups, empty);
        state.open = Default::default();
        state.calls = 0;
        let turns = mem::take(&mut state.turns_taken);
        drop(state);
        if turns > 0 {
            self.turns.add_permits(turns.into());
        }
    }

    /// Drops the calls that are here and all later ones. The first cause stands.
    pub fn end(&self, cause: BackendError) {
        let mut state = self.state.lock();
        state.ended.get_or_insert(cause.into());
        let _dropped_after_the_lock = mem::take(&mut state.groups);
        drop(state);
        self.turns.close();
    }

    pub fn cause_of_end(&self) -> Option<BackendError> {
        self.state.lock().ended.as_deref().cloned()
    }
}
