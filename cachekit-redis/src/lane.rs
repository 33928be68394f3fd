//! Gathers concurrent calls into batches, with no timer.
//!
//! A batch is sent after all of its calls were made, so nobody shares an answer that is older
//! than their call.

use std::collections::VecDeque;
use std::task::{Context, Poll, ready};

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::error::Failure;
use crate::requests::Request;

#[cfg(test)]
mod schedules;

/// Further callers wait in their own futures, and so leave nothing behind when they give up.
const QUEUE_LEN: usize = 4096;
/// Enough that a distant server's round trip is never spent waiting for a turn.
const BATCHES_IN_FLIGHT: usize = 32;
/// A batch takes no more callers once it is expected to move this many bytes of values.
const BATCH_BYTES: usize = 256 * 1024;
/// After a batch of no more callers than this, the next call does not wait for others to join it.
/// A few callers gain more from keeping the server awake than from sharing a command.
const CROWD: usize = 16;

struct Call<R: Request> {
    requests: Vec<R>,
    answer: oneshot::Sender<Result<Vec<R::Answer>, BackendError>>,
    was_resent: bool,
}

impl<R: Request> Call<R> {
    fn fail(self, error: &BackendError) {
        // The caller may have given up.
        let _ = self.answer.send(Err(error.clone()));
    }
}

/// The callers' end of a lane.
pub(crate) struct Entrance<R: Request>(mpsc::Sender<Call<R>>);

impl<R: Request> Entrance<R> {
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Queues `requests`. The future borrows nothing.
    pub fn call(
        &self,
        requests: Vec<R>,
    ) -> impl Future<Output = Result<Vec<R::Answer>, BackendError>> + use<R> {
        let (answer, answered) = oneshot::channel();
        let call = Call {
            requests,
            answer,
            was_resent: false,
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

/// The connection's end of a lane. It outlives any one connection.
pub(crate) struct Lane<R: Request> {
    queue: Queue<R>,
    /// Calls that were in flight when their connection ended.
    stranded: Mutex<Vec<Call<R>>>,
}

pub(crate) fn lane<R: Request>() -> (Entrance<R>, Lane<R>) {
    lane_with_room(QUEUE_LEN)
}

fn lane_with_room<R: Request>(room: usize) -> (Entrance<R>, Lane<R>) {
    let (sender, inbox) = mpsc::channel(room);
    let queue = Queue {
        inbox,
        front: VecDeque::new(),
        answer_size: 0,
    };
    let stranded = Mutex::default();
    (Entrance(sender), Lane { queue, stranded })
}

impl<R: Request> Lane<R> {
    /// Completes once a call is waiting.
    pub async fn has_calls(&mut self) {
        std::future::poll_fn(|cx| self.queue.poll_has_calls(cx)).await;
    }

    /// Sends calls to `server` until one finds that the connection must be replaced.
    pub async fn serve(&mut self, server: &R::Server) -> BackendError {
        let Self { queue, stranded } = self;
        let mut in_flight = FuturesUnordered::<BoxFuture<'_, _>>::new();
        // In a set, the pause ends only by its own waker, and not whenever the task is polled.
        let mut pause = FuturesUnordered::new();
        let mut was_crowded = false;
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
                if in_flight.len() >= BATCHES_IN_FLIGHT {
                    return Poll::Pending;
                }
                ready!(queue.poll_has_calls(cx));
                // With other callers about, let those that are ready to run join in first. A lone
                // caller never waits.
                if pause.is_empty() && (was_crowded || !in_flight.is_empty()) {
                    pause.push(tokio::task::yield_now());
                }
                if !pause.is_empty() {
                    ready!(pause.poll_next_unpin(cx));
                }
                was_crowded = false;
                while in_flight.len() < BATCHES_IN_FLIGHT
                    && let Some(calls) = queue.take_batch()
                {
                    was_crowded |= calls.len() > CROWD;
                    in_flight.push(Flight { calls, stranded }.send(server).boxed());
                }
            }
        })
        .await
    }

    /// Gives the calls that were in flight one more try: their connection may have been dead, and
    /// not known to be, since before they were made. The protocol lets any step arrive twice.
    pub fn recover(&mut self, cause: &BackendError) {
        for mut call in self.stranded.get_mut().drain(..) {
            if std::mem::replace(&mut call.was_resent, true) {
                call.fail(cause);
            } else if !call.answer.is_closed() {
                self.queue.front.push_back(call);
            }
        }
    }

    /// Fails the calls that are waiting now.
    pub fn refuse(&mut self, cause: &BackendError) {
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
            // Once the entrance is gone no call will come, and the session ends by itself.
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

    /// Batches shrink at once when values grow, and widen again by degrees.
    fn expect(&mut self, answer_size: usize) {
        self.answer_size = answer_size.max(self.answer_size / 2);
    }
}

/// A batch that has been sent. Dropped unanswered, it leaves its calls to be sent again.
struct Flight<'a, R: Request> {
    calls: Vec<Call<R>>,
    stranded: &'a Mutex<Vec<Call<R>>>,
}

impl<R: Request> Flight<'_, R> {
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

impl<R: Request> Drop for Flight<'_, R> {
    fn drop(&mut self) {
        if !self.calls.is_empty() {
            self.stranded.lock().append(&mut self.calls);
        }
    }
}
