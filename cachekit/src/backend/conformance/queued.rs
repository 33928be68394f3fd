//! Makes a call through [`Backend::queue`], as a cache does.

use std::future::poll_fn;
use std::task::Poll;

use tokio::time::Instant;

use super::subject::LONG;
use crate::backend::{Backend, Batch, Progress, Request, Waiter};

/// `None` if the call must be made the other way.
pub async fn answers<T>(
    backend: &dyn Backend,
    request: Request<'_>,
    answer: impl Fn(&dyn Batch, usize) -> Option<T>,
) -> Option<Vec<T>> {
    let (mut tickets, late_at) = (Vec::new(), Instant::now() + LONG);
    let waker = &poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let take = &mut |ticket| tickets.push(ticket);
    let waiter = Waiter {
        waker,
        late_at,
        is_awaited: true,
    };
    (backend.queue(request, waiter, take)).then_some(())?;
    let mut answers = Vec::new();
    for ticket in tickets {
        poll_fn(|cx| match ticket.batch.progress(ticket.call, cx.waker()) {
            Progress::Waiting | Progress::Late => Poll::Pending,
            Progress::Answered => Poll::Ready(()),
        })
        .await;
        for place in ticket.places {
            answers.push(answer(&*ticket.batch, place)?);
        }
    }
    Some(answers)
}
