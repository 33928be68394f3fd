//! Connects when a call needs it, and again after the connection has ended.

use std::convert::Infallible;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use cachekit::backend::{BackendError, BackendErrorKind};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};

use super::Supervisor;
use super::movable::Movable;
use crate::error::Failure;

/// Spares a server that refuses the login a stream of handshakes.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(50);

/// The outcome of one attempt to connect.
type Attempt<T> = Arc<SetOnce<Result<Arc<Connected<T>>, BackendError>>>;

/// A connection, or several, of the kind `T`.
pub(crate) struct Link<T> {
    shared: Arc<Shared<T>>,
    task: Option<Movable>,
}

pub(crate) struct Connected<T> {
    /// Tells it from the link's earlier and later connections.
    number: u64,
    inner: T,
}

struct Shared<T> {
    current: ArcSwapOption<Connected<T>>,
    /// The attempt that callers are waiting for. `current` is set only under this lock.
    next: Mutex<Option<Attempt<T>>>,
    wanted: Notify,
    has_stopped: AtomicBool,
}

impl<T: Send + Sync + 'static> Link<T> {
    /// Runs the link in a task of its own, until it is dropped. See [`Self::new`].
    pub fn spawn<F, N>(
        is_needed: impl Fn() -> N + Send + 'static,
        connect: impl Fn() -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(T, Supervisor), BackendError>> + Send + 'static,
        N: Future<Output = ()> + Send + 'static,
    {
        let (mut link, running) = Self::new(is_needed, connect);
        link.task = Some(Movable::spawn(running));
        link
    }

    /// The link works for as long as the returned future is polled. With no call waiting, it still
    /// connects when a future from `is_needed` completes.
    pub fn new<F, N>(
        is_needed: impl Fn() -> N + Send + 'static,
        connect: impl Fn() -> F + Send + 'static,
    ) -> (Self, impl Future<Output = Infallible> + Send + 'static)
    where
        F: Future<Output = Result<(T, Supervisor), BackendError>> + Send + 'static,
        N: Future<Output = ()> + Send + 'static,
    {
        let shared = Arc::new(Shared {
            current: ArcSwapOption::empty(),
            next: Mutex::new(None),
            wanted: Notify::new(),
            has_stopped: AtomicBool::new(false),
        });
        let running = Running(Arc::clone(&shared));
        let run = async move {
            let (shared, mut number) = (&running.0, 0);
            loop {
                while shared.next.lock().is_none() {
                    tokio::select! {
                        biased;
                        () = shared.wanted.notified() => {}
                        () = is_needed() => break,
                    }
                }
                match Box::pin(connect()).await {
                    Ok((inner, supervisor)) => {
                        number += 1;
                        shared.announce(Ok(Arc::new(Connected { number, inner })));
                        supervisor.await;
                        shared.current.store(None);
                    }
                    Err(cause) => {
                        let was_refused = cause.kind() != BackendErrorKind::Unreachable;
                        shared.announce(Err(cause));
                        if was_refused {
                            tokio::time::sleep(PAUSE_AFTER_REFUSAL).await;
                        }
                    }
                }
            }
        };
        (Self { shared, task: None }, run)
    }

    pub fn current(&self) -> Option<Arc<Connected<T>>> {
        self.shared.current.load_full()
    }

    /// Like [`Self::current`], and writes to no count that other threads share.
    pub fn with_current<R>(&self, with: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        with(self.shared.current.load().as_ref()?)
    }

    pub fn has_stopped(&self) -> bool {
        self.shared.has_stopped.load(SeqCst)
    }

    /// Starts to connect, unless there is a connection or an attempt already.
    pub fn start(&self) {
        self.attempt_after(0);
    }

    pub async fn connected(&self) -> Result<Arc<Connected<T>>, BackendError> {
        match self.current() {
            Some(current) => Ok(current),
            None => Box::pin(self.connected_after(0)).await,
        }
    }

    /// Runs `request`, and once more if its connection ends: that may have been dead before the call
    /// was made. The protocol lets any step arrive twice.
    pub async fn call<R, F: Future<Output = Result<R, Failure>>>(
        &self,
        request: impl Fn(Arc<Connected<T>>) -> F,
    ) -> Result<R, Failure> {
        let mut connected = self.connected().await.map_err(Failure::Final)?;
        let mut may_repeat = true;
        loop {
            let number = connected.number;
            match request(connected).await {
                Err(Failure::Ended(_)) if std::mem::take(&mut may_repeat) => {}
                outcome => return outcome,
            }
            let next = Box::pin(self.connected_after(number));
            connected = next.await.map_err(Failure::Final)?;
        }
    }

    async fn connected_after(&self, ended: u64) -> Result<Arc<Connected<T>>, BackendError> {
        self.attempt_after(ended).wait().await.clone()
    }

    /// The attempt that gives a later connection than the one numbered `ended`.
    fn attempt_after(&self, ended: u64) -> Attempt<T> {
        let mut next = self.shared.next.lock();
        let known = match self.current() {
            _ if self.has_stopped() => Err(stopped()),
            Some(current) if current.number > ended => Ok(current),
            _ => {
                self.shared.wanted.notify_one();
                return Arc::clone(next.get_or_insert_default());
            }
        };
        Arc::new(SetOnce::new_with(Some(known)))
    }
}

impl<T> Shared<T> {
    fn announce(&self, outcome: Result<Arc<Connected<T>>, BackendError>) {
        let mut next = self.next.lock();
        self.current.store(outcome.as_ref().ok().cloned());
        if let Some(attempt) = next.take() {
            _ = attempt.set(outcome);
        }
    }
}

/// Leaves nobody waiting when the link's future is dropped.
struct Running<T>(Arc<Shared<T>>);

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.0.has_stopped.store(true, SeqCst);
        self.0.announce(Err(stopped()));
    }
}

fn stopped() -> BackendError {
    let message = "the task that holds the connection to Redis has ended";
    BackendError::new(BackendErrorKind::Unreachable, message)
}

impl<T> Deref for Connected<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}
