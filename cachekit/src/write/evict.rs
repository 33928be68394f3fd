//! Plain evictions, which follow a write that has already happened.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::backlog::Reason;
use super::{Eviction, Target};
use crate::backend::{Action, BackendError, Reply, Step, Watcher, WriteThrough};
use crate::link::Patience;
use crate::observe::{Event, Evicted};
use crate::protocol::nonce;
use crate::{Cache, Key};

/// A server that keeps dropping fences for room has still evicted on each release.
const MOST_FENCINGS: usize = 3;

impl Cache {
    /// Evicts a key, or all that an [`Eviction`] names. Loads under way are not stored.
    ///
    /// If the backend fails, or this future is dropped, the eviction is retried until it lands.
    /// Around your own writes prefer [`Cache::write`], which also covers a crash.
    pub async fn evict(&self, eviction: impl Into<Eviction>) {
        let mut debt = Debt::new(self.clone());
        self.add_targets(&mut debt.targets, [eviction.into()]);
        debt.pay().await;
    }

    /// Evicts every entry that carries `tag`, at the same cost however many there are.
    pub async fn evict_tag(&self, tag: Key) {
        self.evict(Eviction::new().tag(tag)).await;
    }

    /// Evicts every entry in the namespace, at the same cost however many there are.
    pub async fn clear(&self) {
        self.evict(Eviction::new().all()).await;
    }

    /// Evicts, and says whether the backend confirmed it. For callers with a retry of their own.
    ///
    /// # Errors
    ///
    /// If the backend fails. Some of the evictions may have landed; none is retried.
    pub async fn try_evict(
        &self,
        evictions: impl IntoIterator<Item = Eviction>,
    ) -> Result<(), BackendError> {
        let began = Instant::now();
        let mut targets = Vec::new();
        self.add_targets(&mut targets, evictions);
        let result = self.evict_now(Patience::Full, &targets, nonce()).await;
        let how = if result.is_ok() {
            self.schedule_double_deletes(&targets, Duration::ZERO);
            Evicted::Done
        } else {
            Evicted::Failed
        };
        self.report(Event::Evict(how), &targets, began);
        result
    }

    /// Returns once no instance can serve the targets, from its near cache either.
    ///
    /// All are fenced before any is released, or the load of one could copy another's old value.
    /// `writer` names those fences, so that a retry lifts what its earlier attempts left.
    pub(super) async fn evict_now(
        &self,
        patience: Patience,
        targets: &[Target],
        writer: u64,
    ) -> Result<(), BackendError> {
        let window = &self.inner.window;
        match targets {
            [] => return Ok(()),
            [_] if window.get().is_zero() => {
                self.send_evictions(patience, targets, writer, None).await?;
                // Asked again: on a cluster, one call's steps have no order across servers.
                self.send(patience, &[], |_| Action::Floor(None)).await?;
                if window.get().is_zero() {
                    return Ok(());
                }
            }
            _ => {}
        }
        for _ in 0..MOST_FENCINGS {
            self.send_fences(patience, targets, writer).await?;
            let waited = window.get();
            if !waited.is_zero() {
                tokio::time::sleep(waited).await;
            }
            let replies = self.send_evictions(patience, targets, writer, None).await?;
            if window.get() <= waited && !replies.contains(&Reply::Lost) {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn send_fences(
        &self,
        patience: Patience,
        targets: &[Target],
        writer: u64,
    ) -> Result<Vec<Reply>, BackendError> {
        let term = self.inner.config.fence_term;
        let fence = |target: &Target| Action::Fence {
            writer,
            term,
            floor: target.version.map(|version| self.floor(version)),
        };
        self.send(patience, targets, fence).await
    }

    /// `write_through` goes to the first target.
    pub(super) async fn send_evictions(
        &self,
        patience: Patience,
        targets: &[Target],
        writer: u64,
        mut write_through: Option<WriteThrough>,
    ) -> Result<Vec<Reply>, BackendError> {
        let evict = |target: &Target| Action::Evict {
            writer: Some(writer),
            floor: target.version.map(|version| self.floor(version)),
            write_through: write_through.take(),
        };
        self.send(patience, targets, evict).await
    }

    /// Applies one action to each target and learns the window.
    pub(crate) async fn send(
        &self,
        patience: Patience,
        targets: &[Target],
        mut action: impl FnMut(&Target) -> Action,
    ) -> Result<Vec<Reply>, BackendError> {
        let mut steps = Vec::with_capacity(targets.len() + 1);
        steps.extend(targets.iter().map(|target| Step {
            key: target.name.clone(),
            action: action(target),
        }));
        steps.push(self.ask_window());
        let mut replies = self.apply(patience, steps).await?;
        self.inner.window.learn(replies.pop());
        // A relaxed near cache must still see its own instance's writes at once.
        if let Some(near) = &self.inner.near {
            targets.iter().for_each(|target| near.changed(&target.name));
        }
        Ok(replies)
    }

    /// Counts each target's delay from `after` from now.
    pub(super) fn schedule_double_deletes(&self, targets: &[Target], after: Duration) {
        let mut by_delay = BTreeMap::<Duration, Vec<Target>>::new();
        for target in targets {
            if let Some(delay) = target.double_delete {
                let again = Target::new(target.name.clone(), target.origin);
                by_delay.entry(delay).or_default().push(again);
            }
        }
        for (delay, targets) in by_delay {
            self.schedule(targets, Reason::Delayed(after + delay));
        }
    }
}

/// Evictions that must land. Whatever is unpaid when it is dropped goes to the backlog.
pub(crate) struct Debt {
    pub cache: Cache,
    pub targets: Vec<Target>,
    pub began: Instant,
}

impl Debt {
    pub fn new(cache: Cache) -> Self {
        cache.inner.backlog.open_debt();
        Self {
            cache,
            targets: Vec::new(),
            began: Instant::now(),
        }
    }

    pub async fn pay(mut self) {
        let result = self
            .cache
            .evict_now(Patience::Writer, &self.targets, nonce())
            .await;
        self.settle(result);
    }

    /// Reports how the eviction went, and hands what is left to do to the backlog.
    pub fn settle(&mut self, result: Result<(), BackendError>) {
        let (cache, targets) = (&self.cache, std::mem::take(&mut self.targets));
        cache.schedule_double_deletes(&targets, Duration::ZERO);
        match result {
            Ok(()) => cache.report(Event::Evict(Evicted::Done), &targets, self.began),
            Err(cause) => {
                cache.report(Event::Evict(Evicted::Failed), &targets, self.began);
                cache.schedule(targets, Reason::Owed);
                // After queueing, in case trust has returned since the failure.
                cache.distrust(&cause);
            }
        }
    }
}

impl Drop for Debt {
    fn drop(&mut self) {
        let targets = std::mem::take(&mut self.targets);
        self.cache.schedule_double_deletes(&targets, Duration::ZERO);
        self.cache.schedule(targets, Reason::Owed);
        self.cache.inner.backlog.close_debt();
    }
}
