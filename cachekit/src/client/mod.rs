//! Every call to the backend: its size, its timeout, and what its failure means.

mod health;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::backend::{
    Action, Backend, BackendError, BackendErrorKind, BackendFuture, Reading, Reply, Step, Watcher,
};
use crate::observe::Observer;
use health::{Health, HealthState};

/// Limits on one call, so that no batch stalls the server or outlasts the timeout.
const CHUNK_KEYS: usize = 512;
const CHUNK_BYTES: usize = 1 << 20;

/// During an outage, a writer's timeout is the usual one divided by this.
const OUTAGE_DIVISOR: u32 = 5;

/// How often a backend that has failed is tried again.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Who waits for a call, which decides its timeout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Reader,
    /// A user's write, which a known outage should barely delay.
    Writer,
    /// The retry worker, the outbox relay or change data capture.
    Background,
}

/// Aligned, so that threads which clone its `Arc` do not slow those which read its health.
#[repr(align(128))]
pub(crate) struct Client {
    backend: Box<dyn Backend>,
    timeout: Duration,
    health: HealthState,
    near: Option<Arc<dyn Watcher>>,
    observer: Arc<Observer>,
}

impl Client {
    pub fn new(
        backend: Box<dyn Backend>,
        timeout: Duration,
        near: Option<Arc<dyn Watcher>>,
        observer: Arc<Observer>,
    ) -> Self {
        if let Some(near) = &near {
            backend.watch(near.clone());
        }
        let health = HealthState::new();
        Self {
            backend,
            timeout,
            health,
            near,
            observer,
        }
    }

    pub async fn read(&self, names: Vec<Bytes>) -> Result<Vec<Reading>, BackendError> {
        if names.len() > CHUNK_KEYS {
            return Box::pin(self.read_in_chunks(names)).await;
        }
        self.call(Caller::Reader, names.len(), self.backend.read(names))
            .await
    }

    async fn read_in_chunks(&self, names: Vec<Bytes>) -> Result<Vec<Reading>, BackendError> {
        let mut readings = Vec::with_capacity(names.len());
        for chunk in names.chunks(CHUNK_KEYS) {
            let call = self.backend.read(chunk.to_vec());
            readings.extend(self.call(Caller::Reader, chunk.len(), call).await?);
        }
        Ok(readings)
    }

    pub async fn apply(
        &self,
        caller: Caller,
        steps: Vec<Step>,
    ) -> Result<Vec<Reply>, BackendError> {
        let (mut steps, mut replies) = (steps.into_iter(), Vec::new());
        while let Some(chunk) = next_chunk(&mut steps) {
            let count = chunk.len();
            replies.extend(self.call(caller, count, self.backend.apply(chunk)).await?);
        }
        Ok(replies)
    }

    pub async fn ping(&self, key: Bytes) -> Result<(), BackendError> {
        within(self.timeout, self.backend.ping(key)).await
    }

    async fn call<T>(
        &self,
        caller: Caller,
        expected: usize,
        call: BackendFuture<'_, Vec<T>>,
    ) -> Result<Vec<T>, BackendError> {
        let is_shortened = caller == Caller::Writer && self.health.is(Health::Down);
        let timeout = self.timeout / if is_shortened { OUTAGE_DIVISOR } else { 1 };
        let error = match within(timeout, call).await {
            Ok(answers) if answers.len() == expected => return Ok(answers),
            Ok(answers) => BackendError::new(
                BackendErrorKind::Other,
                format_args!("{} answers to {expected} requests", answers.len()),
            ),
            Err(error) => error,
        };
        // A distant backend fails every shortened call, and must be able to recover all the same.
        if !is_shortened {
            self.health.change(Health::Recovering, Health::Down);
        }
        self.distrust(&error);
        Err(error)
    }

    /// Tells this process's near cache of a write at once, ahead of the backend's report.
    pub fn wrote(&self, name: &[u8]) {
        if let Some(near) = &self.near {
            near.changed(name);
        }
    }

    /// Whether readers may use the backend.
    #[inline]
    pub fn is_trusted(&self) -> bool {
        self.health.is(Health::Trusted)
    }

    /// Sends readers around the backend until it has recovered.
    pub fn distrust(&self, cause: &BackendError) {
        if self.health.change(Health::Trusted, Health::Down) {
            self.observer.backend_lost(cause);
            if let Some(near) = &self.near {
                near.reset();
            }
        }
    }

    /// Pings a backend that has failed. Returns whether it has answered for so long that other
    /// instances' retries have landed.
    pub async fn has_recovered(&self, key: Bytes) -> bool {
        if self.ping(key).await.is_err() {
            self.health.change(Health::Recovering, Health::Down);
            return false;
        }
        // Another instance's retry may first have to time out, and then wait for its turn.
        self.health.answered() >= self.timeout + 4 * RETRY_INTERVAL
    }

    /// Lets readers use the backend again, unless it has failed since it recovered.
    pub fn trust(&self) -> bool {
        self.health.change(Health::Recovering, Health::Trusted)
    }
}

async fn within<T>(timeout: Duration, call: BackendFuture<'_, T>) -> Result<T, BackendError> {
    let late = |_| {
        let message = format!("the cache backend did not answer within {timeout:?}");
        BackendError::new(BackendErrorKind::Timeout, message)
    };
    tokio::time::timeout(timeout, call).await.map_err(late)?
}

fn next_chunk(steps: &mut impl Iterator<Item = Step>) -> Option<Vec<Step>> {
    let mut chunk = Vec::with_capacity(steps.size_hint().0.min(CHUNK_KEYS));
    let mut bytes = 0;
    while chunk.len() < CHUNK_KEYS
        && bytes < CHUNK_BYTES
        && let Some(step) = steps.next()
    {
        if let Action::Fill { value, .. } = &step.action {
            bytes += value.body.len();
        }
        chunk.push(step);
    }
    (!chunk.is_empty()).then_some(chunk)
}
