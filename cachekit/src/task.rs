//! Work that must finish although its caller has gone, and callers that have no runtime.

use std::cell::Cell;
use std::future::pending;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, join_all};
use tokio::runtime::{Builder, Handle};
use tokio::task::{AbortHandle, unconstrained};
use tracing::{Instrument, Span, instrument::WithSubscriber};

/// Runs `work` in the background, in the current span. With no runtime at all it is dropped.
pub(crate) fn spawn(work: impl Future<Output: Send> + Send + 'static) {
    spawn_in(Span::current(), work);
}

pub(crate) fn spawn_in(
    span: Span,
    work: impl Future<Output: Send> + Send + 'static,
) -> Option<AbortHandle> {
    let runtime = Handle::try_current()
        .ok()
        .or_else(|| OWN_RUNTIME.get().cloned())?;
    let task = runtime.spawn(work.instrument(span).with_current_subscriber());
    Some(task.abort_handle())
}

/// Runs `work` in the caller's task, and moves it to the background if the caller is dropped.
pub(crate) fn to_completion<F>(work: F) -> ToCompletion<F::Output>
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    ToCompletion(Some(Box::pin(work)))
}

pub(crate) struct ToCompletion<T: Send + 'static>(Option<Pin<Box<dyn Future<Output = T> + Send>>>);

impl<T: Send> Future for ToCompletion<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        // Taken out while it runs, so that work which panics is not polled again.
        let Some(mut work) = self.0.take() else {
            return Poll::Pending;
        };
        let poll = work.as_mut().poll(context);
        if poll.is_pending() {
            self.0 = Some(work);
        }
        poll
    }
}

impl<T: Send> Drop for ToCompletion<T> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take() {
            spawn(work);
        }
    }
}

/// Runs `futures` at the same time. A lone one needs no allocation.
pub(crate) fn together<F: Future<Output = ()>>(
    mut futures: impl Iterator<Item = F>,
) -> impl Future<Output = ()> {
    match (futures.next(), futures.next()) {
        (Some(only), None) => Either::Left(only),
        (first, second) => {
            let all = first.into_iter().chain(second).chain(futures);
            Either::Right(join_all(all).map(drop))
        }
    }
}

/// Runs a future of cachekit's to its end, from code that is not async.
///
/// It works on any thread, and needs no runtime of yours: cachekit starts a thread of its own for
/// its connections and timers. Attributes on functions that are not async use it.
///
/// ```
/// use cachekit::{Cache, block_on, key};
///
/// let cache = Cache::memory();
/// block_on(cache.evict(key!("price")));
/// block_on(cache.shutdown());
/// ```
///
/// # Panics
///
/// If the system refuses that thread.
pub fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_BLOCKING.set(self.0);
        }
    }

    let _in_runtime = OWN_RUNTIME.get_or_init(start_runtime).enter();
    let _restore = Restore(IS_BLOCKING.replace(true));
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // Inside a tokio task, that task's budget would not be renewed while it blocks.
    let mut future = pin!(unconstrained(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            // A nested call may have used up this one's wake-up.
            Poll::Pending => thread::park_timeout(LONGEST_PARK),
        }
    }
}

const LONGEST_PARK: Duration = Duration::from_millis(50);

static OWN_RUNTIME: OnceLock<Handle> = OnceLock::new();

thread_local!(static IS_BLOCKING: Cell<bool> = const { Cell::new(false) });

/// Whether the user's code may block this thread, so that nothing else in its future is polled.
pub(crate) fn is_blocking() -> bool {
    IS_BLOCKING.get()
}

fn start_runtime() -> Handle {
    let start = || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let thread = thread::Builder::new().name("cachekit".into());
        thread.spawn(move || runtime.block_on(pending::<()>()))?;
        std::io::Result::Ok(handle)
    };
    start().expect("cachekit could not start its thread")
}
