//! Makes keys unservable on every instance, whatever fails meanwhile.
//!
//! An [`Eviction`] says what a write makes stale. `fence` has the one way to evict: fence, wait
//! for near caches, release. [`Fences`] puts that around a write, and decides what is owed when
//! the write or the backend fails. What is owed or due later waits in the `queue` for the `worker`.

mod eviction;
mod fence;
mod fences;
mod holders;
mod queue;
mod renewed;
mod repeats;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::time::Instant;

use crate::backend::{Action, BackendError, Floor, Step};
use crate::client::{Caller, Client, Replies, Steps};
use crate::namespace::Namespace;
use crate::observe::{Event, Evicted, Observer, Subject};
use crate::settings::Settings;
use crate::version::Version;
pub use eviction::Eviction;
pub(crate) use eviction::Target;
use fence::Fence;
pub(crate) use fences::Fences;
pub(crate) use holders::Holders;
use holders::Serving;
use queue::{Due, RetryQueue};
pub(crate) use worker::SHUTDOWN_LIMIT;

/// An eviction, and the cache that it is for.
pub(crate) type Addressed = (Arc<Evictor>, Eviction);

/// Aligned, so that writers which clone its `Arc` do not slow readers which check its queue.
#[repr(align(128))]
pub(crate) struct Evictor {
    pub settings: Settings,
    pub namespace: Namespace,
    client: Arc<Client>,
    observer: Arc<Observer>,
    /// Absent if no near cache can be behind.
    holders: Option<Holders>,
    queue: RetryQueue,
    /// How many [`Fence`]s exist. `shutdown` waits for them.
    open_fences: AtomicUsize,
    closed_fences: AtomicUsize,
}

impl Evictor {
    pub fn new(
        settings: Settings,
        namespace: Namespace,
        client: Arc<Client>,
        observer: Arc<Observer>,
        holders: Option<Holders>,
    ) -> Self {
        Self {
            settings,
            namespace,
            client,
            observer,
            holders,
            queue: RetryQueue::default(),
            open_fences: AtomicUsize::new(0),
            closed_fences: AtomicUsize::new(0),
        }
    }

    /// Evicts now. If the backend fails, or this future is dropped, the worker retries.
    pub async fn evict(self: &Arc<Self>, eviction: Eviction) {
        let fences = Fences::new([(self.clone(), eviction)]);
        fences.release_here(None).await;
    }

    /// Evicts now, and leaves a failure to the caller.
    pub async fn try_evict(
        self: &Arc<Self>,
        evictions: impl IntoIterator<Item = Eviction>,
    ) -> Result<(), BackendError> {
        let began = Instant::now();
        let mut fence = Fence::new(self.clone(), Caller::Background);
        fence.add(evictions);
        let result = fence.release().await;
        let how = if result.is_ok() {
            self.schedule_double_deletes(&fence.targets, Duration::ZERO);
            Evicted::Done
        } else {
            self.start_worker();
            Evicted::Failed
        };
        self.report(Event::Evict(how), &fence.targets, began);
        result
    }

    /// Whether readers may use the backend. Asking restarts a worker whose runtime has ended.
    #[inline]
    pub fn trusts_backend(self: &Arc<Self>) -> bool {
        let trusted = self.client.is_trusted();
        if !trusted || self.queue.has_lost_its_worker() {
            self.start_worker();
        }
        trusted
    }

    /// Equal at two moments, and not `None`, if this instance evicted nothing in between.
    pub fn evictions_ended(&self) -> Option<usize> {
        (self.open_fences.load(SeqCst) == 0).then(|| self.closed_fences.load(SeqCst))
    }

    pub fn commit_is_unseen(&self, writer: &'static str) {
        self.observer.commit_is_unseen(writer);
    }

    /// How many keys wait for a retry or a double delete.
    pub fn pending(&self) -> usize {
        self.queue.pending()
    }

    /// Applies one action to each target.
    async fn send(
        &self,
        caller: Caller,
        targets: &[Target],
        action: impl FnMut(&Target, Option<Floor>) -> Action,
    ) -> Result<Replies, BackendError> {
        self.send_with(caller, targets, action, None).await
    }

    /// Like [`Self::send`], and learns in the same call who may still serve the targets, if it can.
    async fn send_and_ask(
        &self,
        caller: Caller,
        targets: &[Target],
        action: impl FnMut(&Target, Option<Floor>) -> Action,
    ) -> Result<(Replies, Serving), BackendError> {
        // An answer from before the steps would miss a holder that came in between.
        let is_in_order = || self.client.applies_in_order(targets.len() + 1);
        let holders = self.holders.as_ref().filter(|_| is_in_order());
        let question = holders.map(|holders| holders.question(targets));
        // Ahead of the backend's report, which would look like another instance's write.
        self.holders.iter().for_each(|it| it.wrote(targets));
        let mut replies = self.send_with(caller, targets, action, question).await?;
        let answer = holders
            .and_then(|_| replies.pop())
            .filter(|_| is_in_order());
        Ok((replies, answer.map_or(Serving::Unknown, Serving::from)))
    }

    async fn send_with(
        &self,
        caller: Caller,
        targets: &[Target],
        mut action: impl FnMut(&Target, Option<Floor>) -> Action,
        last: Option<Step>,
    ) -> Result<Replies, BackendError> {
        let steps = targets.iter().map(|target| Step {
            key: target.name.clone(),
            action: action(target, target.version.map(|version| self.floor(version))),
        });
        let steps = Steps::from_iter(steps.chain(last));
        let replies = self.client.apply(caller, &steps).await?;
        self.holders
            .iter()
            .for_each(|holders| holders.wrote(targets));
        Ok(replies)
    }

    fn floor(&self, version: Version) -> Floor {
        let life = self.settings.floor_life;
        Floor { version, life }
    }

    fn schedule(self: &Arc<Self>, targets: Vec<Target>, due: Due, label: Evicted) {
        if targets.is_empty() {
            return;
        }
        if self.queue.push(targets, due, label, &self.namespace.stamp) {
            self.observer.clears_for_overflow();
        }
        self.start_worker();
    }

    /// Each target's delay starts `after` from now.
    fn schedule_double_deletes(self: &Arc<Self>, targets: &[Target], after: Duration) {
        let mut by_delay = BTreeMap::<Duration, Vec<Target>>::new();
        for target in targets {
            if let Some(delay) = target.double_delete {
                let again = Target::new(target.name.clone(), target.origin);
                by_delay.entry(delay).or_default().push(again);
            }
        }
        for (delay, targets) in by_delay {
            self.schedule(
                targets,
                Due::At(Instant::now() + after + delay),
                Evicted::DoubleDelete,
            );
        }
    }

    fn report(&self, event: Event, targets: &[Target], began: Instant) {
        for target in targets {
            let key = self.namespace.text(&target.name);
            let subject = Subject::new(key, target.version, Some(began));
            self.observer.write(target.origin, event, subject);
        }
    }
}
