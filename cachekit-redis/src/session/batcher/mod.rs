//! Gathers concurrent calls into batches, with no timer.
//!
//! A call never joins a batch that has been sent, so no answer is older than its call.

use std::collections::VecDeque;
use std::task::{Context, Poll, ready};

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::Request;
use crate::error::Failure;

#[cfg(test)]
mod schedules;

/// Further callers wait in their own futures, and so leave nothing behind when they give up.
const QUEUE_LEN: usize = 4096;
/// Enough to keep a connection to a distant server busy.
const BATCHES_IN_FLIGHT: usize = 32;
/// A batch takes no more callers once it is expected to move this many bytes of values.
pub(super) const BATCH_BYTES: usize = 256 * 1024;
/// About the most bytes of values that are under way in each direction.
pub(super) const BYTES_IN_FLIGHT: usize = BATCHES_IN_FLIGHT * BATCH_BYTES;
/// The next call waits for others to join it only after a batch of more callers than this. With
/// fewer, sending at once is faster than sharing a command.
const MANY_CALLERS: usize = 16;

struct Call<R: Request> {
    requests: Vec<R>,
    answer: oneshot::Sender<Result<Vec<R::Answer>, BackendError>>,
    was_resent: bool,
    _room: Option<OwnedSemaphorePermit>,
}

impl<R: Request> Call<R> {
    fn fail(self, error: &BackendError) {
        // The caller may have given up.
        let _ = self.answer.send(Err(error.clone()));
    }
}

/// The callers' end of a [`Batcher`].
pub(crate) struct Sender<R: Request>(mpsc::Sender<Call<R>>);

impl<R: Request> Sender<R> {
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Queues `requests`, which keep `room` for as long as they are held. The future borrows nothing.
    pub fn call(
        &self,
        requests: Vec<R>,
        room: Option<OwnedSemaphorePermit>,
    ) -> impl Future<Output = Result<Vec<R::Answer>, BackendError>> + use<R> {
        let (answer, answered) = oneshot::channel();
        let call = Call {
            requests,
            answer,
            was_resent: false,
            _room: room,
        };
        let waiting_for_room = self.0.try_send(call).err().map(|refused| {
            let queue = self.0.clone();
            Box::pin(async move { queue.send(refused.into_inner()).await.is_ok() })
        });
        async move {
            if let Some(waiting) = waiting_for_room {
                waiting.await;
            }
            answered.await.unwrap_or_else(|_| {
                let message = "the task that holds the connection to Redis has ended";
                Err(BackendError::new(BackendErrorKind::Unreachable, message))
            })
        }
    }
}

/// Takes calls from a queue and sends them in batches. It outlives any one connection.
pub(crate) struct Batcher<R: Request> {
    queue: Queue<R>,
    /// Calls that were in flight when their connection ended.
    unanswered: Mutex<Vec<Call<R>>>,
}

pub(crate) fn batcher<R: Request>() -> (Sender<R>, Batcher<R>) {
    batcher_with_room(QUEUE_LEN)
}

fn batcher_with_room<R: Request>(room: usize) -> (Sender<R>, Batcher<R>) {
    let (sender, inbox) = mpsc::channel(room);
    let queue = Queue {
        inbox,
        front: VecDeque::new(),
        answer_size: 0,
    };
    let unanswered = Mutex::default();
    (Sender(sender), Batcher { queue, unanswered })
}

impl<R: Request> Batcher<R> {
    /// Completes once a call is waiting.
    pub async fn has_calls(&mut self) {
        std::future::poll_fn(|cx| self.queue.poll_has_calls(cx)).await;
    }

    /// Sends calls to `server` until one finds that the connection must be replaced.
    pub async fn serve(&mut self, server: &R::Server) -> BackendError {
        let Self { queue, unanswered } = self;
        let mut in_flight = FuturesUnordered::<BoxFuture<'_, _>>::new();
        // In a set, so that only its own waker ends the pause, and not any poll of this task.
        let mut pause = FuturesUnordered::new();
        let mut had_many_callers = false;
        std::future::poll_fn(|cx| {
            loop {
                while !in_flight.is_empty()
                    && let Poll::Ready(Some(outcome)) = in_flight.poll_next_unpin(cx)
                {
                    match outcome {
                        Ok(answer_size) => queue.expect(answer_size),
                        Err(cause) => return Poll::Ready(cause),
                    }
                }
                let most = (BYTES_IN_FLIGHT / queue.answer_size.max(BATCH_BYTES)).max(2);
                if in_flight.len() >= most {
                    return Poll::Pending;
                }
                ready!(queue.poll_has_calls(cx));
                // With other callers about, let those that are ready to run join in first. A lone
                // caller never waits.
                if pause.is_empty() && (had_many_callers || !in_flight.is_empty()) {
                    pause.push(tokio::task::yield_now());
                }
                if !pause.is_empty() {
                    ready!(pause.poll_next_unpin(cx));
                }
                had_many_callers = false;
                while in_flight.len() < most
                    && let Some(calls) = queue.take_batch()
                {
                    had_many_callers |= calls.len() > MANY_CALLERS;
                    in_flight.push(SentBatch { calls, unanswered }.send(server).boxed());
                }
            }
        })
        .await
    }

    /// Queues the unanswered calls again, once each: their connection may have been dead before
    /// they were made. The protocol lets any step arrive twice.
    pub fn retry(&mut self, cause: &BackendError) {
        for mut call in self.unanswered.get_mut().drain(..) {
            if std::mem::replace(&mut call.was_resent, true) {
                call.fail(cause);
            } else if !call.answer.is_closed() {
                self.queue.front.push_back(call);
            }
        }
    }

    /// Fails the calls that are waiting now.
    pub fn fail_waiting(&mut self, cause: &BackendError) {
        let waiting = self.queue.front.len() + self.queue.inbox.len();
        for call in std::iter::from_fn(|| self.queue.pop()).take(waiting) {
            call.fail(cause);
        }
    }
}

struct Queue<R: Request> {
    inbox: mpsc::Receiver<Call<R>>,
    /// Calls that come before those in the inbox.
    front: VecDeque<Call<R>>,
    /// The bytes that a request is expected to bring back.
    answer_size: usize,
}

impl<R: Request> Queue<R> {
    fn poll_has_calls(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.front.is_empty() {
            // Once the sender is gone no call will come, and the session ends by itself.
            let Some(call) = ready!(self.inbox.poll_recv(cx)) else {
                return Poll::Pending;
            };
            self.front.push_back(call);
        }
        Poll::Ready(())
    }

    fn pop(&mut self) -> Option<Call<R>> {
        let first = self.front.pop_front();
        first.or_else(|| self.inbox.try_recv().ok())
    }

    fn take_batch(&mut self) -> Option<Vec<Call<R>>> {
        let mut calls = Vec::with_capacity(R::BATCH_LEN.min(1 + self.inbox.len()));
        let (mut len, mut bytes) = (0, 0);
        while let Some(call) = self.pop() {
            if call.answer.is_closed() {
                continue;
            }
            let sizes = call.requests.iter().map(|r| r.size() + self.answer_size);
            bytes += sizes.sum::<usize>();
            len += call.requests.len();
            if (len > R::BATCH_LEN || bytes > BATCH_BYTES) && !calls.is_empty() {
                self.front.push_front(call);
                break;
            }
            calls.push(call);
        }
        (!calls.is_empty()).then_some(calls)
    }

    /// Batches shrink at once when values grow, and grow slowly when values shrink.
    fn expect(&mut self, answer_size: usize) {
        self.answer_size = answer_size.max(self.answer_size / 2);
    }
}

/// A batch that has been sent. If it is dropped unanswered, its calls are kept for a retry.
struct SentBatch<'a, R: Request> {
    calls: Vec<Call<R>>,
    unanswered: &'a Mutex<Vec<Call<R>>>,
}

impl<R: Request> SentBatch<'_, R> {
    /// Returns the answers' mean size, or why the connection must be replaced.
    async fn send(mut self, server: &R::Server) -> Result<usize, BackendError> {
        let len = self.calls.iter().map(|call| call.requests.len()).sum();
        let mut batch = Vec::with_capacity(len);
        for call in &self.calls {
            batch.extend(&call.requests);
        }
        let answers = match R::send(server, batch).await {
            Ok(answers) => answers,
            Err(Failure::Reconnect(cause)) => return Err(cause),
            Err(Failure::Final(error)) => {
                self.calls.drain(..).for_each(|call| call.fail(&error));
                return Ok(0);
            }
        };
        let bytes: usize = answers.iter().map(R::answer_size).sum();
        let mut answers = answers.into_iter();
        for call in self.calls.drain(..) {
            let own = answers.by_ref().take(call.requests.len()).collect();
            // The caller may have given up.
            let _ = call.answer.send(Ok(own));
        }
        Ok(bytes / len.max(1))
    }
}

impl<R: Request> Drop for SentBatch<'_, R> {
    fn drop(&mut self) {
        if !self.calls.is_empty() {
            self.unanswered.lock().append(&mut self.calls);
        }
    }
}
