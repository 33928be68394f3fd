//! Every call to the backend: its size, its timeout, and whether the backend is to be trusted.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Cache;
use crate::backend::{
    Action, Backend, BackendError, BackendErrorKind, BackendFuture, Reading, Reply, Step, Watcher,
};

/// Limits on one call, so that no batch stalls the server or outlasts the timeout.
const CHUNK_KEYS: usize = 512;
const CHUNK_BYTES: usize = 1 << 20;

/// A writer's timeout while the backend is known to be down, as a share of the usual one.
const HURRY: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Trusted,
    Down,
    /// It answers again, but other instances' retries may not have landed yet.
    Recovering,
}

/// Who waits for a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Full,
    /// A user's write, which a known outage should barely delay.
    Writer,
}

pub(crate) struct Link {
    backend: Box<dyn Backend>,
    health: AtomicU8,
    answering_since: Mutex<Instant>,
}

impl Link {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self {
            backend,
            health: AtomicU8::new(Health::Trusted as u8),
            answering_since: Mutex::new(Instant::now()),
        }
    }

    #[inline]
    pub fn is_trusted(&self) -> bool {
        self.health.load(Ordering::SeqCst) == Health::Trusted as u8
    }

    pub fn health(&self) -> Health {
        const ALL: [Health; 3] = [Health::Trusted, Health::Down, Health::Recovering];
        ALL[usize::from(self.health.load(Ordering::SeqCst))]
    }

    /// Notes that a probe succeeded. Returns for how long all have.
    pub fn answered(&self) -> Duration {
        let mut since = self.answering_since.lock();
        if self.change(Health::Down, Health::Recovering) {
            *since = Instant::now();
        }
        since.elapsed()
    }

    /// Whether the health was `from`, and so changed.
    pub fn change(&self, from: Health, to: Health) -> bool {
        self.health
            .compare_exchange(from as u8, to as u8, Ordering::SeqCst, Ordering::SeqCst)
            .is_ok()
    }
}

impl Cache {
    /// Checks that the backend would serve reads and writes now. For readiness checks.
    ///
    /// # Errors
    ///
    /// The error names the cause: no connection, a wrong password, a missing permission.
    pub async fn ping(&self) -> Result<(), BackendError> {
        let probe = self.inner.namespace.ping.clone();
        let call = self.inner.link.backend.ping(probe);
        within(self.inner.config.timeout, call).await
    }

    /// Whether readers may use the backend. Asking keeps the recovery from an outage going.
    #[inline]
    pub(crate) fn trusts_backend(&self) -> bool {
        let trusted = self.inner.link.is_trusted();
        if !trusted || self.inner.backlog.is_abandoned() {
            self.keep_up();
        }
        trusted
    }

    pub(crate) async fn read(&self, names: Vec<Bytes>) -> Result<Vec<Reading>, BackendError> {
        if names.len() > CHUNK_KEYS {
            return Box::pin(self.read_in_chunks(names)).await;
        }
        let count = names.len();
        self.call(Patience::Full, count, self.inner.link.backend.read(names))
            .await
    }

    async fn read_in_chunks(&self, names: Vec<Bytes>) -> Result<Vec<Reading>, BackendError> {
        let mut readings = Vec::with_capacity(names.len());
        for chunk in names.chunks(CHUNK_KEYS) {
            let call = self.inner.link.backend.read(chunk.to_vec());
            readings.extend(self.call(Patience::Full, chunk.len(), call).await?);
        }
        Ok(readings)
    }

    pub(crate) async fn apply(
        &self,
        patience: Patience,
        steps: impl IntoIterator<Item = Step>,
    ) -> Result<Vec<Reply>, BackendError> {
        let mut steps = steps.into_iter();
        let mut replies = Vec::new();
        loop {
            let chunk = next_chunk(&mut steps);
            if chunk.is_empty() {
                return Ok(replies);
            }
            let count = chunk.len();
            let call = self.inner.link.backend.apply(chunk);
            replies.extend(self.call(patience, count, call).await?);
        }
    }

    async fn call<T>(
        &self,
        patience: Patience,
        expected: usize,
        call: BackendFuture<'_, Vec<T>>,
    ) -> Result<Vec<T>, BackendError> {
        let hurried = patience == Patience::Writer && self.inner.link.health() == Health::Down;
        let timeout = self.inner.config.timeout / if hurried { HURRY } else { 1 };
        let error = match within(timeout, call).await {
            Ok(answers) if answers.len() == expected => return Ok(answers),
            Ok(answers) => BackendError::new(
                BackendErrorKind::Other,
                format_args!("{} answers to {expected} requests", answers.len()),
            ),
            Err(error) => error,
        };
        // A distant backend fails every hurried call, and must be able to recover all the same.
        if !hurried {
            self.inner.link.change(Health::Recovering, Health::Down);
        }
        self.distrust(&error);
        Err(error)
    }

    /// Sends readers around the backend until it has recovered.
    pub(crate) fn distrust(&self, cause: &BackendError) {
        if self.inner.link.change(Health::Trusted, Health::Down) {
            self.inner.observer.backend_lost(cause);
            if let Some(near) = &self.inner.near {
                near.reset();
            }
        }
        self.keep_up();
    }
}

async fn within<T>(timeout: Duration, call: BackendFuture<'_, T>) -> Result<T, BackendError> {
    let late = |_| {
        let message = format!("the cache backend did not answer within {timeout:?}");
        BackendError::new(BackendErrorKind::Timeout, message)
    };
    tokio::time::timeout(timeout, call).await.map_err(late)?
}

fn next_chunk(steps: &mut impl Iterator<Item = Step>) -> Vec<Step> {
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
    chunk
}
