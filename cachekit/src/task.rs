//! Work that must finish although its caller has gone.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tracing::{Instrument, Span, instrument::WithSubscriber};

/// Runs `work` in the background, in the current span. Outside a runtime it is dropped.
pub(crate) fn spawn(work: impl Future<Output: Send> + Send + 'static) {
    spawn_in(Span::current(), work);
}

pub(crate) fn spawn_in(span: Span, work: impl Future<Output: Send> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(work.instrument(span).with_current_subscriber());
    }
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
