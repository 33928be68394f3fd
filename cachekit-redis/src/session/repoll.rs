//! Lets the parts of one task wake each other without a trip through the scheduler.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::AcqRel, Ordering::Acquire};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

/// After this many polls in a row, other tasks get their turn.
const POLLS_PER_TURN: usize = 8;

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

/// Runs `future`, polling it again at once if it is woken while it is being polled.
///
/// Batches and the connection's driver share a task and talk through channels. Tokio would send
/// that task to the back of its queue, and wake another thread, twice in each round trip.
pub(crate) async fn poll_until_idle<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    let signal = Arc::new(Signal::default());
    let waker = Waker::from(Arc::clone(&signal));
    std::future::poll_fn(|cx| {
        signal.task.register(cx.waker());
        for _ in 0..POLLS_PER_TURN {
            let state = &signal.state;
            state.swap(POLLING, AcqRel);
            let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
            let is_idle = state.compare_exchange(POLLING, IDLE, AcqRel, Acquire);
            if poll.is_ready() || is_idle.is_ok() {
                return poll;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

#[derive(Default)]
struct Signal {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, AcqRel) == IDLE {
            self.task.wake();
        }
    }
}
