//! Fences: raised just before a commit, renewed while it runs, and released just after.

use std::convert::Infallible;
use std::mem;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Span;

use super::backlog::Reason;
use super::{Debt, Eviction, Target};
use crate::Cache;
use crate::backend::{NewValue, Reply, WriteThrough};
use crate::link::Patience;
use crate::observe::Event;
use crate::protocol::nonce;
use crate::task::to_completion;

/// A fence is renewed this many times in each of its terms.
const RENEWALS: u32 = 3;

/// One writer's fences, in every cache that it writes to.
///
/// Dropping them says that the write's outcome is unknown, so they stay until their deadline.
pub(crate) struct Fences(Vec<Fence>);

struct Fence {
    debt: Debt,
    writer: u64,
    /// Present while the fence is known to have stood without a gap.
    standing: Option<Standing>,
    span: Span,
}

#[derive(Clone, Copy)]
struct Standing {
    acknowledged: Instant,
    until: Instant,
    /// The first target's.
    seal: u64,
}

impl Standing {
    fn has_time_left(&self) -> bool {
        self.until > Instant::now()
    }
}

impl Fences {
    /// Never fails: a fence that could not be raised is still released, which evicts.
    pub async fn raise(evictions: Vec<(Cache, Eviction)>) -> Self {
        let mut by_cache: Vec<(Cache, Vec<Eviction>)> = Vec::new();
        for (cache, eviction) in evictions {
            match by_cache.iter_mut().find(|(known, _)| known.is(&cache)) {
                Some((_, evictions)) => evictions.push(eviction),
                None => by_cache.push((cache, vec![eviction])),
            }
        }
        let raised = by_cache
            .into_iter()
            .map(|(cache, list)| Fence::raise(cache, list));
        Self(join_all(raised).await.into_iter().flatten().collect())
    }

    /// Runs `write`, renewing the fences meanwhile.
    pub async fn hold<F: Future>(&mut self, write: F) -> F::Output {
        let renewals = async {
            join_all(self.0.iter_mut().map(Fence::renew_for_ever)).await;
            std::future::pending::<Infallible>().await
        };
        let (write, renewals) = (std::pin::pin!(write), std::pin::pin!(renewals));
        // Not `select!`, which would keep the output across an await and need it to be `Send`.
        match futures_util::future::select(write, renewals).await {
            futures_util::future::Either::Left((output, _)) => output,
            futures_util::future::Either::Right((never, _)) => match never {},
        }
    }

    /// Adds what only the write's result could tell: its version, and further keys.
    pub fn amend(&mut self, cache: &Cache, eviction: Eviction) {
        let known = self.0.iter().position(|fence| fence.debt.cache.is(cache));
        let place = known.unwrap_or_else(|| {
            self.0.push(Fence::new(cache.clone()));
            self.0.len() - 1
        });
        let fence = &mut self.0[place];
        let fenced = fence.debt.targets.len();
        cache.add_targets(&mut fence.debt.targets, [eviction]);
        if fence.debt.targets.len() > fenced {
            fence.standing = None;
        }
    }

    /// The write is over: evicts, and lifts the fences. Finishes even if it is dropped.
    pub async fn release(self) {
        self.release_with(None).await;
    }

    /// Also leaves `value` at the first key, if nothing else has touched its fence. Returns
    /// whether it did.
    pub async fn release_with(self, mut value: Option<NewValue>) -> bool {
        if self.0.is_empty() {
            return false;
        }
        to_completion(async move {
            // No key is released while a near cache could still feed an old value to its load.
            let windows = self
                .0
                .iter()
                .map(|fence| fence.debt.cache.inner.window.get());
            let window = windows.max().unwrap_or_default();
            let acknowledged = self.0.iter().filter_map(|fence| fence.standing);
            if let Some(last) = acknowledged.map(|standing| standing.acknowledged).max()
                && !window.is_zero()
            {
                sleep_until(last + window).await;
            }
            let released = self
                .0
                .into_iter()
                .map(|fence| fence.release(window, value.take()));
            join_all(released).await.contains(&true)
        })
        .await
    }
}

impl Fence {
    fn new(cache: Cache) -> Self {
        Self {
            debt: Debt::new(cache),
            writer: nonce(),
            standing: None,
            span: Span::current(),
        }
    }

    async fn raise(cache: Cache, evictions: Vec<Eviction>) -> Option<Self> {
        let mut targets = Vec::new();
        cache.add_targets(&mut targets, evictions);
        if targets.is_empty() {
            return None;
        }
        let mut fence = Self::new(cache);
        // Owed only from here on: a caller that is dropped sooner has written nothing.
        fence.standing = fence.send(&targets).await;
        fence.debt.targets = targets;
        let Debt {
            cache,
            targets,
            began,
        } = &fence.debt;
        let raised = fence.standing.is_some();
        cache.report(Event::Fence { raised }, targets, *began);
        Some(fence)
    }

    async fn send(&self, targets: &[Target]) -> Option<Standing> {
        let cache = &self.debt.cache;
        let until = Instant::now() + cache.inner.config.fence_term;
        let replies = cache
            .send_fences(Patience::Writer, targets, self.writer)
            .await;
        let &Reply::Raised { seal } = replies.ok()?.first()? else {
            return None;
        };
        Some(Standing {
            acknowledged: Instant::now(),
            until,
            seal,
        })
    }

    async fn renew_for_ever(&mut self) {
        loop {
            sleep(self.debt.cache.inner.config.fence_term / RENEWALS).await;
            // A renewal may raise anew a fence that the server lost, so it counts as the raising.
            let earlier = self.standing.take();
            let renewed = self.send(&self.debt.targets).await;
            let earlier = earlier.filter(Standing::has_time_left);
            self.standing = earlier.zip(renewed).map(|(earlier, renewed)| Standing {
                seal: earlier.seal,
                ..renewed
            });
        }
    }

    fn stands(&self) -> bool {
        self.standing.as_ref().is_some_and(Standing::has_time_left)
    }

    /// `waited` is how long near caches have had to hear of the fence.
    async fn release(mut self, waited: Duration, value: Option<NewValue>) -> bool {
        self.debt.began = Instant::now();
        let Debt { cache, targets, .. } = &self.debt;
        let write_through = self
            .standing
            .zip(value)
            .map(|(standing, value)| WriteThrough {
                seal: standing.seal,
                value,
            });
        let released = cache
            .send_evictions(Patience::Writer, targets, self.writer, write_through)
            .await;
        let (result, stored) = match released {
            Ok(replies)
                if self.stands()
                    && !replies.contains(&Reply::Lost)
                    && cache.inner.window.get() <= waited =>
            {
                (Ok(()), replies.first() == Some(&Reply::Stored))
            }
            // Old values may have got in, and from there into near caches or other entries.
            Ok(_) => (
                cache
                    .evict_now(Patience::Writer, targets, self.writer)
                    .await,
                false,
            ),
            Err(cause) => (Err(cause), false),
        };
        self.debt.settle(result);
        stored
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if self.debt.targets.is_empty() {
            return;
        }
        // The write may land at any time until the fence's deadline.
        let _in_callers_span = self.span.enter();
        let cache = &self.debt.cache;
        let term = cache.inner.config.fence_term;
        let stands = self.stands();
        let targets = mem::take(&mut self.debt.targets);
        cache.schedule_double_deletes(&targets, term);
        if !stands {
            cache.schedule(targets.clone(), Reason::Delayed(term));
            cache.schedule(targets, Reason::Owed);
        }
    }
}
