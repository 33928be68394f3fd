//! The task that connects, serves calls and reconnects: one for each runtime that uses a backend.
//!
//! A socket works only while the runtime that opened it runs. With its own connections, a runtime
//! never depends on another one that has ended or is blocked.

mod batcher;
mod repoll;
mod requests;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use bytes::Bytes;
use cachekit::backend::{BackendError, BackendErrorKind, Delay, Step};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::task::AbortHandle;
use tokio::time::sleep;

pub(crate) use self::batcher::Sender;
use self::batcher::{Batcher, batcher};
use self::repoll::poll_until_idle;
pub(crate) use self::requests::{Head, PingAll, Request};
pub(crate) use self::steps::Steps;
use crate::config::Topology;
use crate::connection::{Channel, Connector, PAUSE_AFTER_REFUSAL};
use crate::topology::Primaries;
use crate::topology::repairs::Repairs;

const PAUSE_BEFORE_REPAIRS: Duration = Duration::from_millis(100);

pub(crate) struct Session {
    runtime: runtime::Id,
    task: AbortHandle,
    connected: Arc<ArcSwapOption<Primaries>>,
    pub reads: Sender<Bytes>,
    pub heads: Sender<Head>,
    pub steps: Steps,
    pub pings: Sender<PingAll>,
}

#[derive(Default)]
pub(crate) struct Sessions {
    all: ArcSwap<Vec<Arc<Session>>>,
    starting: Mutex<()>,
}

impl Sessions {
    /// Hands `call` the current runtime's session, started if need be.
    pub fn with_current<T>(
        &self,
        connector: &Arc<Connector>,
        call: impl FnOnce(&Arc<Session>) -> T,
    ) -> Result<T, BackendError> {
        let runtime = Handle::try_current().map_err(|_| {
            let message = "a RedisBackend must be used inside a Tokio runtime";
            BackendError::new(BackendErrorKind::Other, message)
        })?;
        match find(&self.all.load(), &runtime) {
            Some(session) => Ok(call(session)),
            None => Ok(call(&self.start(connector, &runtime))),
        }
    }

    /// Why the current runtime's calls are late.
    pub fn delay(&self, connector: &Connector, period: Duration) -> Delay {
        let all = self.all.load();
        let session = Handle::try_current()
            .ok()
            .and_then(|runtime| find(&all, &runtime));
        match session.map(|session| session.connected.load_full()) {
            Some(Some(primaries)) => primaries.delay(period),
            Some(None) => connector.attempts.delay(None),
            None => Delay::Silent,
        }
    }

    fn start(&self, connector: &Arc<Connector>, runtime: &Handle) -> Arc<Session> {
        let _one_at_a_time = self.starting.lock();
        let mut all = self.all.load().to_vec();
        if let Some(session) = find(&all, runtime) {
            return Arc::clone(session);
        }
        let session = Arc::new(Session::start(Arc::clone(connector), runtime));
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
    fn start(connector: Arc<Connector>, runtime: &Handle) -> Self {
        let (reads, read_batcher) = batcher();
        let (heads, head_batcher) = batcher();
        let (values, value_batcher) = batcher();
        let (evictions, eviction_batcher) = batcher();
        let (pings, ping_batcher) = batcher();
        let connected = Arc::default();
        let serving = run(
            connector,
            Arc::clone(&connected),
            read_batcher,
            head_batcher,
            value_batcher,
            eviction_batcher,
            ping_batcher,
        );
        Self {
            runtime: runtime.id(),
            task: runtime
                .spawn(Box::pin(poll_until_idle(serving)))
                .abort_handle(),
            connected,
            reads,
            heads,
            steps: Steps::new(values, evictions),
            pings,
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
    connector: Arc<Connector>,
    connected: Arc<ArcSwapOption<Primaries>>,
    mut reads: Batcher<Bytes>,
    mut heads: Batcher<Head>,
    mut values: Batcher<Step>,
    mut evictions: Batcher<Step>,
    mut pings: Batcher<PingAll>,
) {
    let repairs = Arc::new(Repairs::new(connector.config.keep_warm));
    // A sentinel or a cluster's seed must be asked before the primary is known.
    let limit = match connector.config.topology {
        Topology::Standalone(_) => connector.config.connection_timeout,
        _ => connector.config.connection_timeout * 2,
    };
    loop {
        tokio::select! {
            () = reads.has_calls() => {}
            () = heads.has_calls() => {}
            () = values.has_calls() => {}
            () = evictions.has_calls() => {}
            () = pings.has_calls() => {}
            // A new primary needs the repairs even if no call comes.
            () = sleep(PAUSE_BEFORE_REPAIRS), if !repairs.is_empty() => {}
        }
        let attempt = Primaries::connect(&connector, &repairs);
        match connector.attempts.run(None, limit, attempt).await {
            Ok((primaries, supervisor)) => {
                connected.store(Some(Arc::new(primaries.clone())));
                let for_values = (primaries.clone(), Channel::Values);
                let for_evictions = (primaries.clone(), Channel::Evictions);
                let cause = tokio::select! {
                    biased;
                    cause = supervisor => cause,
                    cause = evictions.serve(&for_evictions) => cause,
                    cause = values.serve(&for_values) => cause,
                    cause = reads.serve(&primaries) => cause,
                    cause = heads.serve(&primaries) => cause,
                    cause = pings.serve(&primaries) => cause,
                };
                connector.attempts.connection_ended(None, &cause);
                connected.store(None);
                reads.retry(&cause);
                heads.retry(&cause);
                values.retry(&cause);
                evictions.retry(&cause);
                pings.retry(&cause);
            }
            Err(cause) => {
                reads.fail_waiting(&cause);
                heads.fail_waiting(&cause);
                values.fail_waiting(&cause);
                evictions.fail_waiting(&cause);
                pings.fail_waiting(&cause);
                if cause.kind() != BackendErrorKind::Unreachable {
                    sleep(PAUSE_AFTER_REFUSAL).await;
                }
            }
        }
    }
}
