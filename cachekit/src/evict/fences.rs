//! One write's fences, and what is owed when the write or the backend fails.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, join_all, select};
use tokio::time::Instant;
use tracing::Span;

use super::fence::{Fence, release_all, wait_for_near_caches};
use super::renewed::Renewed;
use super::{Addressed, Due, Target};
use crate::backend::{BackendError, NewValue, Reply};
use crate::client::Caller;
use crate::few::few;
use crate::observe::{Event, Evicted};
use crate::task::{is_blocking, to_completion, together};

/// One write's fences, in every cache that it writes to. However they end, nothing stays stale.
pub(crate) struct Fences {
    each: Vec<Fence>,
    /// While it is there, it has the fences in place of `each`.
    renewed: Option<Renewed>,
    stage: Stage,
    span: Span,
}

/// How far the write has got.
#[derive(Clone, Copy)]
enum Stage {
    NotBegun,
    /// It began then, and may land at any time.
    Running(Instant),
    Over,
}

impl Fences {
    /// Sends nothing yet.
    pub fn new(evictions: impl IntoIterator<Item = Addressed>) -> Self {
        let mut fences = Self {
            each: Vec::new(),
            renewed: None,
            stage: Stage::NotBegun,
            span: Span::current(),
        };
        fences.add(evictions);
        fences
    }

    /// Like [`Self::new`], under the name that a writer's earlier fences have.
    pub fn of_writer(writer: u64, eviction: Addressed) -> Self {
        let mut fences = Self::new([eviction]);
        for target in fences.each.iter_mut().flat_map(|fence| &mut fence.targets) {
            target.writer = writer;
        }
        fences
    }

    /// Has a task renew them until [`Self::stop_renewals`]. The write may land from now on.
    pub fn renew_in_background(&mut self) {
        self.stage = Stage::Running(Instant::now());
        self.renewed = Some(Renewed::start(mem::take(&mut self.each)));
    }

    /// Takes over raised fences of the same writer, while a task renews these.
    pub fn absorb(&self, mut other: Self) {
        if let Some(renewed) = &self.renewed {
            renewed.add(mem::take(&mut other.each));
        }
    }

    pub fn stop_renewals(&mut self) {
        if let Some(renewed) = self.renewed.take() {
            self.each = renewed.stop();
        }
    }

    /// May follow the write, with what only its result could tell: its version, and further keys.
    pub fn add(&mut self, evictions: impl IntoIterator<Item = Addressed>) {
        let mut rest = Vec::from_iter(evictions);
        while let Some(evictor) = rest.first().map(|(evictor, _)| evictor.clone()) {
            let is_this = |other: &_| Arc::ptr_eq(other, &evictor);
            let known = self.each.iter().position(|fence| is_this(&fence.evictor));
            let place = known.unwrap_or_else(|| {
                self.each.reserve_exact(1);
                self.each.push(Fence::new(evictor.clone(), Caller::Writer));
                self.each.len() - 1
            });
            let own = rest.extract_if(.., |(other, _)| is_this(other));
            // Collected, since a disabled cache takes none, and they must leave `rest` all the same.
            self.each[place].add(few(own.map(|(_, eviction)| eviction)));
        }
        self.each.retain(|fence| !fence.targets.is_empty());
    }

    /// The keys may have been written already, so if this is dropped, the worker evicts them.
    pub fn owed(mut self) -> Self {
        self.stage = Stage::Over;
        self
    }

    /// Nothing was written after all.
    pub fn cancel(mut self) {
        self.stage = Stage::NotBegun;
    }

    /// Goes before the write. It never fails: a fence that could not be raised is tried again at
    /// its release.
    ///
    /// It waits for near caches too, since the writer may not outlive its write.
    pub fn raise(mut self) -> BoxFuture<'static, Self> {
        // Boxed, to keep it out of the code made for each writer.
        Box::pin(async move {
            together(self.each.iter_mut().map(raise_and_report)).await;
            self.wait_for_near_caches().await;
            self
        })
    }

    /// Runs `write`, renewing the fences meanwhile.
    pub async fn hold<F: Future>(&mut self, write: F) -> F::Output {
        self.stage = Stage::Running(Instant::now());
        if is_blocking() && !self.each.is_empty() {
            self.renew_in_background();
            let output = write.await;
            self.stop_renewals();
            return output;
        }
        let renewals = async { join_all(self.each.iter_mut().map(Fence::renew_for_ever)).await };
        // Not `select!`, which would keep the output across an await and need it to be `Send`.
        let (write, renewals) = (pin!(write), pin!(renewals));
        let write = match select(write, renewals).await {
            Either::Left((output, _)) => return output,
            Either::Right((_, write)) => write,
        };
        write.await
    }

    /// Waits until no strict near cache can serve the keys, which a renewal may have fenced anew.
    pub async fn wait_for_near_caches(&mut self) {
        wait_for_near_caches(&mut self.each).await;
    }

    /// The write returned an error, and may land all the same. One that failed quickly is unlikely
    /// to, so the fences stay only for as long again as it ran.
    pub fn fail(self) {
        if let Stage::Running(began) = self.stage {
            self.keep_for(began.elapsed());
        }
    }

    /// The write may land at any time. The fences stay for `kept`, or until their deadline.
    pub fn keep_for(mut self, kept: Duration) {
        let keep = |fence| keep_for_unknown_outcome(fence, kept);
        self.each.iter_mut().for_each(keep);
    }

    /// The write is over: evicts, and lifts the fences. Finishes even if it is dropped.
    ///
    /// Returns whether it left `value` at the first key.
    pub async fn release(self, value: Option<NewValue>) -> bool {
        !self.each.is_empty() && to_completion(self.release_here(value)).await
    }

    /// Like [`Self::release`], but if it is dropped, the worker retries.
    pub(super) async fn release_here(mut self, value: Option<NewValue>) -> bool {
        let began = Instant::now();
        self.stage = Stage::Over;
        release_all(&mut self.each, value).await;
        let mut stored = false;
        for fence in &mut self.each {
            let result = fence.released.take().unwrap_or(Ok(false));
            stored |= matches!(result, Ok(true));
            conclude(fence, result.err(), began);
        }
        stored
    }

    /// Stores `value` at the only key by its version. With no value, or if the backend fails, the
    /// key is evicted and there is no reply.
    pub async fn put(mut self, value: impl Future<Output = Option<NewValue>>) -> Option<Reply> {
        let began = Instant::now();
        self.stage = Stage::Over;
        let Some((value, fence)) = value.await.zip(self.each.first_mut()) else {
            self.release_here(None).await;
            return None;
        };
        let reply = fence.put(value).await;
        match &reply {
            Ok(_) => fence.targets.clear(),
            Err(cause) => conclude(fence, Some(cause.clone()), began),
        }
        reply.ok()?
    }
}

async fn raise_and_report(fence: &mut Fence) {
    let began = Instant::now();
    let raised = fence.raise().await.is_ok();
    (fence.evictor).report(Event::Fence { raised }, &fence.targets, began);
    if !raised {
        fence.evictor.start_worker();
    }
}

/// Reports how the eviction went, and hands what is left to do to the worker.
fn conclude(fence: &mut Fence, failure: Option<BackendError>, began: Instant) {
    let (targets, evictor) = (fence.take_targets(), &fence.evictor);
    evictor.schedule_double_deletes(&targets, Duration::ZERO);
    let Some(cause) = failure else {
        return evictor.report(Event::Evict(Evicted::Done), &targets, began);
    };
    evictor.report(Event::Evict(Evicted::Failed), &targets, began);
    evictor.schedule(targets, Due::Owed, Evicted::Retried);
    // After queueing, in case trust has returned since the failure.
    evictor.client.distrust(&cause);
}

/// Keeps the fence for `kept`, or until its deadline, and evicts again from then on.
fn keep_for_unknown_outcome(fence: &mut Fence, kept: Duration) {
    let (stands, evictor) = (fence.stands(), fence.evictor.clone());
    let (term, targets) = (evictor.settings.fence_term, fence.take_targets());
    let first_repeat = kept.saturating_mul(2).min(term);
    (evictor.queue).repeat(&targets, first_repeat, &evictor.namespace.stamp);
    evictor.schedule_double_deletes(&targets, kept.min(term));
    if !stands {
        let copies = targets.iter().map(Target::with_new_writer).collect();
        evictor.schedule(copies, Due::Owed, Evicted::Retried);
    }
    if kept < term {
        evictor.schedule(targets, Due::At(Instant::now() + kept), Evicted::Repeated);
    }
    evictor.start_worker();
}

impl Drop for Fences {
    fn drop(&mut self) {
        self.stop_renewals();
        for fence in self.each.iter_mut().filter(|f| !f.targets.is_empty()) {
            let (_in_callers_span, evictor) = (self.span.enter(), fence.evictor.clone());
            match self.stage {
                Stage::NotBegun if !fence.was_sent() => {}
                // Nothing was written, so the fence need not keep the keys out of the cache.
                Stage::NotBegun => {
                    let now = Due::At(Instant::now());
                    evictor.schedule(fence.take_targets(), now, Evicted::Repeated);
                }
                Stage::Running(_) => keep_for_unknown_outcome(fence, Duration::MAX),
                Stage::Over => {
                    evictor.schedule_double_deletes(&fence.targets, Duration::ZERO);
                    evictor.schedule(fence.take_targets(), Due::Owed, Evicted::Retried);
                }
            }
        }
    }
}
