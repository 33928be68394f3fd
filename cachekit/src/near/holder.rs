//! The task that tells the backend what the near cache holds, and that it still serves.
//!
//! It runs only while there is something to tell, on the runtime of whoever found that.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};
use tracing::Span;

use super::Near;
use super::holds::Batch;
use super::window::nanos;
use crate::backend::{
    Action, BackendError, BackendErrorKind, HolderUpdate, Reading, Reply, Step, Watcher,
};
use crate::client::{Caller, Client};
use crate::namespace::hash_of;
use crate::protocol::found::Found;
use crate::settings::Freshness;
use crate::task::spawn_in;

/// A task that has not checked in for this long is not being run, and is replaced.
const LONGEST_ABSENCE: Duration = Duration::from_secs(1);
/// After a failure nothing is admitted for a time, which doubles within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A round costs two round trips, however little it tells. So news that can wait gathers for this long.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(2);

/// What there is to tell.
#[derive(Clone, Copy)]
pub(super) enum News {
    /// Hits want the window renewed.
    Serving,
    Admitted,
    /// Another instance's writer may be waiting to hear of it.
    Dropped,
    /// This instance's own writer waits for nothing.
    DroppedForOwnWrite,
}

#[derive(Default)]
pub(super) struct TaskState {
    /// When the running task last checked in.
    checked_in: Option<Instant>,
    /// The number of the last task that was started.
    number: u64,
    wants_renewal: bool,
    is_urgent: bool,
    /// Until then the task waits between two rounds. It is not checked in meanwhile.
    gathers_until: Option<Instant>,
    /// The last pause and its end, until a round succeeds.
    pause: Option<(Duration, Instant)>,
}

impl TaskState {
    pub fn is_paused(&self) -> bool {
        self.pause.is_some_and(|(_, until)| until > Instant::now())
    }
}

impl Near {
    /// Starts the task, unless it is running.
    pub(super) fn wake(&self, news: News) {
        let (mut state, now) = (self.task.lock(), Instant::now());
        state.wants_renewal |= matches!(news, News::Serving | News::Admitted);
        state.is_urgent |= matches!(news, News::Serving | News::Dropped);
        match state.checked_in {
            _ if state.is_paused() => return,
            Some(last) if now < last + LONGEST_ABSENCE => return,
            // Nothing shows whether its last update will land.
            Some(_) => self.reset(),
            None if !state.is_urgent && state.gathers_until > Some(now) => return,
            None => {}
        }
        let Some(near) = self.this.upgrade() else {
            return;
        };
        (state.checked_in, state.number) = (Some(now), state.number + 1);
        let number = state.number;
        drop(state);
        spawn_in(Span::none(), Task { near, number }.run());
    }

    /// Has the backend track the keys that wait, with no task. For a backend in this process.
    pub async fn track_now(&self, client: &Client) {
        while self.holds.has_changes() {
            _ = track(client, self.holds.next_batch()).await;
        }
    }

    async fn round(&self, client: &Client, to_serve: bool) -> Result<(), BackendError> {
        let is_strict = self.freshness == Freshness::Strict;
        // First, so that a backend which cannot track keys is left with no record of a near cache.
        if is_strict && to_serve {
            self.keep_window_recorded(client).await?;
        }
        let batch = self.holds.next_batch();
        if is_strict {
            self.record(client, &batch).await?;
        }
        track(client, batch).await?;
        if to_serve {
            self.window.confirm_if_closed();
        }
        Ok(())
    }

    /// Writers of 0.1.0 know only the window's record.
    async fn keep_window_recorded(&self, client: &Client) -> Result<(), BackendError> {
        let name = &self.namespace.window;
        // A write to the record is reported like any change, so it takes a second look.
        for _ in 0..2 {
            let Some(ticket) = self.window.record_ticket() else {
                break;
            };
            let reading = client.track(vec![name.clone()]).await?.pop();
            let Some(floor) = reading.and_then(|it| self.window.saw_record(ticket, it)) else {
                break;
            };
            apply(client, name, Action::Floor(Some(floor))).await?;
        }
        Ok(())
    }

    async fn record(&self, client: &Client, batch: &Batch<'_>) -> Result<(), BackendError> {
        let update = HolderUpdate {
            holder: batch.holder,
            sequence: batch.sequence,
            window: self.window.length(),
            dropped: batch.dropped.clone(),
            added: batch.added.iter().map(|hold| hash_of(&hold.name)).collect(),
        };
        let sent = Instant::now();
        match apply(client, &self.namespace.holders, Action::Hold(update.into())).await? {
            Some(Reply::Done) => {
                self.window.registered(sent);
                self.dropped.measured(nanos(sent.elapsed()));
            }
            _ => self.reset(),
        }
        Ok(())
    }

    fn pause(&self, cause: &BackendError) {
        let mut state = self.task.lock();
        let longer = |(last, _): (Duration, _)| LONGEST_PAUSE.min(2 * last);
        let pause = state.pause.map_or(SHORTEST_PAUSE, longer);
        state.pause = Some((pause, Instant::now() + pause));
        drop(state);
        self.reset();
        if let BackendErrorKind::Permission | BackendErrorKind::Other = cause.kind() {
            self.observer.near_cache_is_off(cause);
        }
    }
}

async fn track(client: &Client, batch: Batch<'_>) -> Result<(), BackendError> {
    if !batch.added.is_empty() {
        let names = batch.added.iter().map(|hold| hold.name.clone());
        let readings = client.track(names.collect()).await?;
        let generation = |reading: Reading| Found::new(reading).generation();
        batch.settle(readings.into_iter().map(generation));
    }
    Ok(())
}

async fn apply(
    client: &Client,
    key: &Bytes,
    action: Action,
) -> Result<Option<Reply>, BackendError> {
    let key = key.clone();
    let step = [Step { key, action }];
    match client.apply(Caller::Background, &step).await?.pop() {
        Some(Reply::NoRoom) => Err(BackendError::new(
            BackendErrorKind::Permission,
            "the server is full or read-only, or this user may not run the commands for the table of holders",
        )),
        reply => Ok(reply),
    }
}

struct Task {
    near: Arc<Near>,
    number: u64,
}

impl Task {
    async fn run(self) {
        let near = &self.near;
        while let Some(client) = near.client.get().and_then(|client| client.upgrade())
            && let Some(to_serve) = self.check_in()
        {
            match near.round(&client, to_serve).await {
                Ok(()) => near.task.lock().pause = None,
                Err(cause) => near.pause(&cause),
            }
            drop(client);
            if let Some(until) = self.check_out() {
                sleep_until(until).await;
            }
        }
    }

    /// When the next round is due, if it can wait. Urgent news then starts another task.
    fn check_out(&self) -> Option<Instant> {
        let mut state = self.near.task.lock();
        if state.number != self.number || state.is_urgent || self.near.holds.has_full_batch() {
            return None;
        }
        state.checked_in = None;
        Some(*state.gathers_until.insert(Instant::now() + BETWEEN_ROUNDS))
    }

    /// Whether the next round renews the window. `None` if the task is to end.
    fn check_in(&self) -> Option<bool> {
        let mut state = self.near.task.lock();
        if state.number != self.number {
            return None;
        }
        state.is_urgent = false;
        let to_serve = mem::take(&mut state.wants_renewal);
        let has_work = !state.is_paused() && (to_serve || self.near.holds.has_changes());
        state.checked_in = has_work.then(Instant::now);
        has_work.then_some(to_serve)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let mut state = self.near.task.lock();
        // Its runtime has ended, perhaps with an update on its way.
        if state.number == self.number && state.checked_in.take().is_some() {
            self.near.reset();
        }
    }
}
