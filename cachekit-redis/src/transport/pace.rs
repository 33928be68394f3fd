//! When to send the calls that are waiting for a server's connections.
//!
//! A send costs far more than one call in it does. So a lone caller's call goes at once, and among
//! many callers a call waits for those that are ready to run. It does not wait for all of them,
//! since the server and this process would then take turns at being idle.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;

/// With no more calls than this about, and none in flight, sending at once is fastest.
const FEW_CALLS: usize = 4;
/// So many calls are always worth waiting for, however few were in flight.
const LEAST_ENOUGH: usize = 24;

/// The thread whose turn is awaited may be blocked, so any poll this much later ends the wait.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Pace {
    /// The most calls that were recently in flight.
    peak: usize,
    gathering_since: Option<Instant>,
    turn: Arc<Turn>,
}

/// Comes once the thread has run its other tasks.
#[derive(Default)]
struct Turn {
    has_come: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Turn {
    fn wake(self: Arc<Self>) {
        self.has_come.store(true, SeqCst);
        self.task.wake();
    }
}

impl Pace {
    /// How many more calls to wait for. The task is woken anyway once others have had their turn.
    pub fn calls_to_await(
        &mut self,
        waiting: usize,
        in_flight: usize,
        now: impl FnOnce() -> Instant,
        cx: &Context<'_>,
    ) -> usize {
        if waiting == 0 {
            return 1;
        }
        let enough = LEAST_ENOUGH.max(self.peak / 3);
        let is_quiet = in_flight == 0 && self.peak <= FEW_CALLS;
        if !is_quiet && waiting < enough && !self.has_had_turn(now(), cx) {
            return enough - waiting;
        }
        self.gathering_since = None;
        self.peak = (waiting + in_flight).max(self.peak * 7 / 8);
        0
    }

    fn has_had_turn(&mut self, now: Instant, cx: &Context<'_>) -> bool {
        self.turn.task.register(cx.waker());
        if self.gathering_since.is_none() {
            self.turn.has_come.store(false, SeqCst);
            wake_after_others(&Waker::from(Arc::clone(&self.turn)));
        }
        let since = *self.gathering_since.get_or_insert(now);
        self.turn.has_come.load(SeqCst) || now >= since + LONGEST_GATHERING
    }
}

/// Wakes it once this thread has run its other tasks.
pub(super) fn wake_after_others(waker: &Waker) {
    // The first poll hands the waker to the runtime.
    _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker));
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::sync::LazyLock;
    use std::task::Poll;

    use super::*;

    static START: LazyLock<Instant> = LazyLock::new(Instant::now);

    async fn ask(pace: &mut Pace, waiting: usize, in_flight: usize) -> usize {
        poll_fn(|cx| Poll::Ready(pace.calls_to_await(waiting, in_flight, || *START, cx))).await
    }

    #[tokio::test]
    async fn a_turn_that_never_comes_holds_up_no_later_poll() {
        let (pace, cx) = (&mut Pace::default(), &Context::from_waker(Waker::noop()));
        assert_eq!(pace.calls_to_await(1, 1, || *START, cx), LEAST_ENOUGH - 1);
        assert_eq!(
            pace.calls_to_await(1, 1, || *START + LONGEST_GATHERING, cx),
            0
        );
    }

    #[tokio::test]
    async fn a_call_waits_only_among_others_and_only_for_their_turn() {
        let pace = &mut Pace::default();
        assert_eq!(ask(pace, 1, 0).await, 0);
        assert_eq!(ask(pace, 300, 0).await, 0);
        assert_eq!(ask(pace, 1, 0).await, 99);
        assert_eq!(ask(pace, 40, 0).await, 60);
        tokio::task::yield_now().await;
        assert_eq!(ask(pace, 40, 0).await, 0);
        while pace.peak > FEW_CALLS {
            ask(pace, 1, 0).await;
            tokio::task::yield_now().await;
        }
        assert_eq!(ask(pace, 1, 0).await, 0);
    }
}
