//! Every call to the backend: its size, its timeout, and what its failure means.

mod health;
mod queued;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use smallvec::SmallVec;
use tokio::time::{Instant, sleep_until};

use crate::backend::{
    Action, Backend, BackendError, BackendErrorKind, BackendFuture, Delay, Reading, Reply, Request,
    Step, Waiter, Watcher,
};
use crate::observe::Observer;
use health::{Health, HealthState};
pub(crate) use queued::Queued;

/// Limits on one call, so that no batch stalls the server or outlasts the timeout.
pub(crate) const CHUNK_KEYS: usize = 512;
const CHUNK_BYTES: usize = 1 << 20;
const CHUNKS_IN_FLIGHT: usize = 16;

/// A timeout is slept in this many parts. A runtime that was blocked then loses only one of them,
/// and has the rest to pick up the answer that is waiting for it.
const SLICES: u32 = 5;
/// A backend that makes progress has this many timeouts to answer.
const MOST_BUSY_TIMEOUTS: u32 = 10;

/// During an outage, a writer's timeout is the usual one divided by this.
const OUTAGE_DIVISOR: u32 = 5;

/// How often a backend that has failed is tried again.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) type Steps = SmallVec<[Step; 2]>;
pub(crate) type Replies = SmallVec<[Reply; 2]>;

/// Who waits for a call, which decides its timeout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Reader,
    /// A reader that has returned.
    UnawaitedFill,
    /// A user's write, which a known outage should barely delay.
    Writer,
    /// The retry worker, the outbox relay or change data capture.
    Background,
}

/// Aligned, so that threads which clone its `Arc` do not slow those which read its health.
#[repr(align(128))]
pub(crate) struct Client {
    backend: Box<dyn Backend>,
    timeout: Duration,
    health: HealthState,
    near: Option<Arc<dyn Watcher>>,
    observer: Arc<Observer>,
}

impl Client {
    pub fn new(
        backend: Box<dyn Backend>,
        timeout: Duration,
        near: Option<Arc<dyn Watcher>>,
        observer: Arc<Observer>,
    ) -> Self {
        if let Some(near) = &near {
            backend.watch(near.clone());
        }
        backend.report_to(Arc::<Observer>::downgrade(&observer));
        let health = HealthState::new();
        Self {
            backend,
            timeout,
            health,
            near,
            observer,
        }
    }

    pub async fn read(&self, names: &[Bytes]) -> Result<Vec<Reading>, BackendError> {
        let read = |names| async move {
            let queue = |waker: &Waker| {
                let names = SmallVec::<[_; 4]>::from_iter(<[Bytes]>::iter(names).map(|it| &it[..]));
                self.queue(Caller::Reader, Request::Read(&names), waker, Instant::now())
            };
            let queued = answered_or_late(queue).await;
            match queued.as_ref().and_then(copy_readings) {
                Some(readings) => Ok(readings),
                None => Box::pin(self.finish_read(queued, names)).await,
            }
        };
        match names.len() {
            ..=CHUNK_KEYS => read(names).await,
            _ => all_of(names.chunks(CHUNK_KEYS).map(read)).await,
        }
    }

    /// Goes on with a read that could not be queued, is late or has failed.
    pub async fn finish_read(
        &self,
        queued: Option<Queued>,
        names: &[Bytes],
    ) -> Result<Vec<Reading>, BackendError> {
        let again = || self.backend.read(names.to_vec());
        (self.finish(Caller::Reader, queued, copy_readings, names.len(), again)).await
    }

    pub async fn read_heads(&self, names: &[Bytes]) -> Result<Vec<Reading>, BackendError> {
        let read = |names: &[Bytes]| {
            let call = self.backend.read_heads(names.to_vec());
            self.call(Caller::Reader, Instant::now(), names.len(), call)
        };
        all_of(names.chunks(CHUNK_KEYS).map(read)).await
    }

    pub async fn apply(&self, caller: Caller, steps: &[Step]) -> Result<Replies, BackendError> {
        let queue = |waker: &Waker| self.queue_steps(caller, steps, waker, Instant::now());
        let queued = answered_or_late(queue).await;
        match queued.as_ref().and_then(Queued::replies) {
            Some(replies) => Ok(replies),
            None => Box::pin(self.finish_apply(caller, queued, steps)).await,
        }
    }

    /// Goes on with steps that could not be queued, are late or have failed.
    pub async fn finish_apply(
        &self,
        caller: Caller,
        mut queued: Option<Queued>,
        mut steps: &[Step],
    ) -> Result<Replies, BackendError> {
        let is_one_call = is_one_chunk(steps);
        let mut calls = std::iter::from_fn(move || {
            let chunk = steps.split_off(..chunk_len(steps));
            let chunk = chunk.filter(|chunk| !chunk.is_empty())?;
            let replies = |queued: &Queued| queued.replies().map(Replies::into_vec);
            let again = || self.backend.apply(chunk.to_vec());
            Some(self.finish(caller, queued.take(), replies, chunk.len(), again))
        });
        let replies = match is_one_call.then(|| calls.next()).flatten() {
            Some(only) => only.await,
            None => all_of(calls).await,
        };
        replies.map(Replies::from_vec)
    }

    pub fn queue_steps(
        &self,
        caller: Caller,
        steps: &[Step],
        waker: &Waker,
        now: Instant,
    ) -> Option<Queued> {
        is_one_chunk(steps).then_some(())?;
        self.queue(caller, Request::Apply(steps), waker, now)
    }

    /// Has the backend add one call to its batches, if it can at once.
    #[inline]
    pub fn queue(
        &self,
        caller: Caller,
        request: Request<'_>,
        waker: &Waker,
        now: Instant,
    ) -> Option<Queued> {
        let late_at = now + self.timeout_of(caller) / SLICES;
        let mut tickets = SmallVec::new();
        let take = &mut |ticket| tickets.push(ticket);
        let is_awaited = caller != Caller::UnawaitedFill;
        let waiter = Waiter {
            waker,
            late_at,
            is_awaited,
        };
        let is_queued = self.backend.queue(request, waiter, take);
        (is_queued && !tickets.is_empty()).then_some(Queued {
            tickets,
            since: now,
        })
    }

    /// Its failure is no outage, since a server may be unable to track keys.
    pub async fn track(&self, names: Vec<Bytes>) -> Result<Vec<Reading>, BackendError> {
        self.in_background(self.backend.track(names)).await
    }

    /// Whether so many `steps` in one call take effect in their order, whatever their keys.
    pub fn applies_in_order(&self, steps: usize) -> bool {
        steps <= CHUNK_KEYS && self.backend.applies_in_order()
    }

    pub async fn ping(&self, key: Bytes) -> Result<(), BackendError> {
        self.in_background(self.backend.ping(key)).await
    }

    async fn in_background<T>(&self, call: BackendFuture<'_, T>) -> Result<T, BackendError> {
        let answer = self.wait(Caller::Background, Instant::now(), self.timeout, call);
        (answer.await).unwrap_or_else(|_| Err(timed_out(self.timeout)))
    }

    #[inline]
    fn timeout_of(&self, caller: Caller) -> Duration {
        match caller == Caller::Writer && self.health.is(Health::Down) {
            true => self.timeout / OUTAGE_DIVISOR,
            false => self.timeout,
        }
    }

    /// Takes the `answers` of `queued`, or else makes the call `again`, under one timeout.
    async fn finish<'a, T>(
        &self,
        caller: Caller,
        queued: Option<Queued>,
        answers: impl FnOnce(&Queued) -> Option<Vec<T>>,
        expected: usize,
        again: impl FnOnce() -> BackendFuture<'a, Vec<T>>,
    ) -> Result<Vec<T>, BackendError> {
        let began = (queued.as_ref()).map_or_else(Instant::now, |queued| queued.since);
        let call = async {
            if let Some(queued) = queued {
                queued.answered().await;
                if let Some(answers) = answers(&queued) {
                    return Ok(answers);
                }
            }
            again().await
        };
        self.call(caller, began, expected, call).await
    }

    async fn call<T>(
        &self,
        caller: Caller,
        began: Instant,
        expected: usize,
        call: impl Future<Output = Result<Vec<T>, BackendError>>,
    ) -> Result<Vec<T>, BackendError> {
        let timeout = self.timeout_of(caller);
        let error = match self.wait(caller, began, timeout, call).await {
            Ok(Ok(answers)) if answers.len() == expected => return Ok(answers),
            Ok(Ok(answers)) => BackendError::new(
                BackendErrorKind::Other,
                format_args!("{} answers to {expected} requests", answers.len()),
            ),
            Ok(Err(error)) => error,
            Err(Delay::Silent) => timed_out(timeout),
            // Not an outage: only this call gives up.
            Err(Delay::Connecting | Delay::Busy) => return Err(timed_out(timeout)),
        };
        // A distant backend fails every shortened call, and must be able to recover all the same.
        if timeout == self.timeout {
            self.health.change(Health::Recovering, Health::Down);
        }
        self.distrust(&error);
        Err(error)
    }

    /// Awaits `call` for one `timeout`, and for more while the backend has a reason to be late.
    async fn wait<F: Future>(
        &self,
        caller: Caller,
        began: Instant,
        timeout: Duration,
        call: F,
    ) -> Result<F::Output, Delay> {
        let (mut call, mut timer) = (pin!(call), pin!(None));
        let (slice, mut slices, mut busy) = (timeout / SLICES, 0, 0);
        poll_fn(|cx| {
            if let Poll::Ready(answer) = call.as_mut().poll(cx) {
                return Poll::Ready(Ok(answer));
            }
            loop {
                let Some(running) = timer.as_mut().as_pin_mut() else {
                    timer.set(Some(sleep_until(began + slice)));
                    continue;
                };
                ready!(Future::poll(running, cx));
                timer.set(Some(sleep_until(Instant::now() + slice)));
                slices = (slices + 1) % SLICES;
                if slices == 0 {
                    match self.backend.reason_for_delay(timeout) {
                        Delay::Connecting
                            if matches!(caller, Caller::Writer | Caller::Background) => {}
                        Delay::Busy if busy + 1 < MOST_BUSY_TIMEOUTS => busy += 1,
                        reason => return Poll::Ready(Err(reason)),
                    }
                }
            }
        })
        .await
    }

    /// Whether readers may use the backend.
    #[inline]
    pub fn is_trusted(&self) -> bool {
        self.health.is(Health::Trusted)
    }

    /// Sends readers around the backend until it has recovered.
    pub fn distrust(&self, cause: &BackendError) {
        if self.health.change(Health::Trusted, Health::Down) {
            self.observer.backend_lost(cause);
            if let Some(near) = &self.near {
                near.reset();
            }
        }
    }

    /// Pings a backend that has failed. Returns whether it has answered for so long that other
    /// instances' retries have landed.
    pub async fn has_recovered(&self, key: Bytes) -> bool {
        if self.ping(key).await.is_err() {
            self.health.change(Health::Recovering, Health::Down);
            return false;
        }
        // Another instance's retry may first have to time out, and then wait for its turn.
        self.health.answered() >= self.timeout + 4 * RETRY_INTERVAL
    }

    /// Lets readers use the backend again, unless it has failed since it recovered.
    pub fn trust(&self) -> bool {
        self.health.change(Health::Recovering, Health::Trusted)
    }
}

/// Has `queue` queue a call for this task, and waits until that is answered or late.
#[inline]
pub(crate) fn answered_or_late(
    queue: impl FnOnce(&Waker) -> Option<Queued>,
) -> impl Future<Output = Option<Queued>> {
    let (mut queue, mut queued) = (Some(queue), None);
    poll_fn(move |cx| {
        match (queue.take(), &queued) {
            (Some(queue), _) => {
                queued = queue(cx.waker());
                if queued.is_some() {
                    return Poll::Pending;
                }
            }
            (None, Some(queued)) => ready!(queued.poll(cx.waker())),
            (None, None) => {}
        }
        Poll::Ready(queued.take())
    })
}

fn copy_readings(queued: &Queued) -> Option<Vec<Reading>> {
    (queued.has_readings()).then(|| queued.readings().cloned().collect())
}

fn timed_out(timeout: Duration) -> BackendError {
    let message = format!("the cache backend did not answer within {timeout:?}");
    BackendError::new(BackendErrorKind::Timeout, message)
}

/// Sends several chunks at a time, so that a distant backend's round trips do not add up.
fn all_of<'a, T: Send + 'a>(
    chunks: impl Iterator<Item: Future<Output = Result<Vec<T>, BackendError>> + Send> + Send + 'a,
) -> BackendFuture<'a, Vec<T>> {
    Box::pin(stream::iter(chunks).buffered(CHUNKS_IN_FLIGHT).try_concat())
}

fn is_one_chunk(steps: &[Step]) -> bool {
    !steps.is_empty() && chunk_len(steps) == steps.len()
}

/// How many of the first steps go in one call.
fn chunk_len(steps: &[Step]) -> usize {
    let mut bytes = 0;
    let fits = |step: &&Step| {
        let has_room = bytes < CHUNK_BYTES;
        if let Action::Fill { value, .. } = &step.action {
            bytes += value.body.len();
        }
        has_room
    };
    steps.iter().take(CHUNK_KEYS).take_while(fits).count()
}
