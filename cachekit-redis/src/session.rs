//! The task that connects, serves calls and reconnects: one for each runtime that uses a backend.
//!
//! A socket belongs to the runtime that opened it. With a connection of its own, no runtime
//! depends on another that may have ended, or that nobody is running just now.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use cachekit::backend::{BackendError, BackendErrorKind, Step};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::task::AbortHandle;
use tokio::time::sleep;

use crate::builder::Shared;
use crate::lane::{Entrance, Lane, lane};
use crate::requests::RollCall;
use crate::server::{Legacy, Server};
use crate::settle::settle;

/// Spares a server that turns us away a stream of handshakes.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(50);
const PAUSE_BEFORE_MAKING_UP: Duration = Duration::from_millis(100);

pub(crate) struct Session {
    runtime: runtime::Id,
    task: AbortHandle,
    pub reads: Entrance<Bytes>,
    pub steps: Entrance<Step>,
    pub roll_calls: Entrance<RollCall>,
}

#[derive(Default)]
pub(crate) struct Sessions {
    all: ArcSwap<Vec<Arc<Session>>>,
    starting: Mutex<()>,
}

impl Sessions {
    /// Hands `enter` the current runtime's session, started if need be.
    pub fn with_current<T>(
        &self,
        shared: &Arc<Shared>,
        enter: impl FnOnce(&Session) -> T,
    ) -> Result<T, BackendError> {
        let runtime = Handle::try_current().map_err(|_| {
            let message = "a RedisBackend must be used inside a Tokio runtime";
            BackendError::new(BackendErrorKind::Other, message)
        })?;
        match find(&self.all.load(), &runtime) {
            Some(session) => Ok(enter(session)),
            None => Ok(enter(&self.start(shared, &runtime))),
        }
    }

    fn start(&self, shared: &Arc<Shared>, runtime: &Handle) -> Arc<Session> {
        let _one_at_a_time = self.starting.lock();
        let mut all = self.all.load().to_vec();
        if let Some(session) = find(&all, runtime) {
            return Arc::clone(session);
        }
        let session = Arc::new(Session::start(Arc::clone(shared), runtime));
        all.retain(|other| other.is_running());
        all.push(Arc::clone(&session));
        self.all.store(Arc::new(all));
        session
    }
}

fn find<'a>(all: &'a [Arc<Session>], runtime: &Handle) -> Option<&'a Arc<Session>> {
    let id = runtime.id();
    all.iter().find(|s| s.runtime == id && s.is_running())
}

impl Session {
    fn start(shared: Arc<Shared>, runtime: &Handle) -> Self {
        let (reads, read_lane) = lane();
        let (steps, step_lane) = lane();
        let (roll_calls, roll_call_lane) = lane();
        let serving = run(shared, read_lane, step_lane, roll_call_lane);
        Self {
            runtime: runtime.id(),
            task: runtime.spawn(Box::pin(settle(serving))).abort_handle(),
            reads,
            steps,
            roll_calls,
        }
    }

    fn is_running(&self) -> bool {
        !self.reads.is_closed()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn run(
    shared: Arc<Shared>,
    mut reads: Lane<Bytes>,
    mut steps: Lane<Step>,
    mut roll_calls: Lane<RollCall>,
) {
    let mut legacy = Legacy::new(&shared);
    loop {
        tokio::select! {
            () = reads.has_calls() => {}
            () = steps.has_calls() => {}
            () = roll_calls.has_calls() => {}
            // A new primary must hear of this instance's writes even if no call comes.
            () = sleep(PAUSE_BEFORE_MAKING_UP), if legacy.overlap.is_possible() => {}
        }
        match Server::connect(&shared, &legacy).await {
            Ok((server, supervisor)) => {
                let cause = tokio::select! {
                    biased;
                    cause = supervisor => cause,
                    cause = steps.serve(&server) => cause,
                    cause = reads.serve(&server) => cause,
                    cause = roll_calls.serve(&server) => cause,
                };
                tracing::debug!(target: "cachekit", %cause, "gave up a connection to Redis");
                server.close(&mut legacy);
                reads.recover(&cause);
                steps.recover(&cause);
                roll_calls.recover(&cause);
            }
            Err(cause) => {
                reads.refuse(&cause);
                steps.refuse(&cause);
                roll_calls.refuse(&cause);
                if cause.kind() != BackendErrorKind::Unreachable {
                    sleep(PAUSE_AFTER_REFUSAL).await;
                }
            }
        }
    }
}
