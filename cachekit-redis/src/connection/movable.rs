//! A task that no blocked worker thread can hold up for long.
//!
//! Tokio keeps the task that was woken last for the thread that woke it, and no other may take it.
//! If that thread then blocks, so would every call and every eviction. So a future that is woken
//! again, and has still not run, moves to a new task.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;

/// A move costs only a spawn, so it may well happen on a runtime that is merely busy.
const LONGEST_DELAY: Duration = Duration::from_millis(5);

/// The future runs until this is dropped, or its runtime ends.
pub(super) struct Movable(Arc<Shared>);

struct Shared {
    runtime: Handle,
    state: Mutex<State>,
}

struct State {
    /// Absent while it is being polled, and once it has ended.
    future: Option<BoxFuture<'static, Infallible>>,
    /// The number of the task that may poll it, and that task's waker.
    number: u64,
    waker: Waker,
    /// When it was first woken since its last poll began.
    woken: Option<Instant>,
    is_stopped: bool,
}

struct Task {
    shared: Arc<Shared>,
    number: u64,
}

impl Movable {
    pub fn spawn(future: impl Future<Output = Infallible> + Send + 'static) -> Self {
        let state = State {
            future: Some(future.boxed()),
            number: 0,
            waker: Waker::noop().clone(),
            woken: None,
            is_stopped: false,
        };
        let shared = Arc::new(Shared {
            runtime: Handle::current(),
            state: Mutex::new(state),
        });
        shared.start(0);
        Self(shared)
    }
}

impl Drop for Movable {
    fn drop(&mut self) {
        self.0.state.lock().is_stopped = true;
        self.0.wake_by_ref();
    }
}

impl Shared {
    fn start(self: &Arc<Self>, number: u64) {
        let shared = Arc::clone(self);
        self.runtime.spawn(Task { shared, number });
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        match state.woken {
            None => {
                state.woken = Some(now);
                let waker = state.waker.clone();
                drop(state);
                waker.wake();
            }
            Some(since) if now >= since + LONGEST_DELAY && state.future.is_some() => {
                (state.woken, state.number) = (Some(now), state.number + 1);
                let number = state.number;
                drop(state);
                self.start(number);
            }
            Some(_) => {}
        }
    }
}

impl Future for Task {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.shared.state.lock();
        let is_own = state.number == self.number && !state.is_stopped;
        let Some(mut future) = state.future.take_if(|_| is_own) else {
            return Poll::Ready(());
        };
        state.woken = None;
        state.waker.clone_from(cx.waker());
        drop(state);
        let waker = Waker::from(Arc::clone(&self.shared));
        let Poll::Pending = future.poll_unpin(&mut Context::from_waker(&waker));
        self.shared.state.lock().future = Some(future);
        Poll::Pending
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        let is_own = state.number == self.number;
        let _dropped_after_the_lock = state.future.take_if(|_| is_own);
        drop(state);
    }
}
