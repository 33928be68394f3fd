//! The one way to evict: fence every key, wait for near caches, release.
//!
//! All keys are fenced before any is released, or the load of one could copy another's old value.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::{Eviction, Evictor, Serving, Target};
use crate::backend::{Action, BackendError, NewValue, Reply, WriteThrough};
use crate::client::{CHUNK_KEYS, Caller, Replies};
use crate::protocol::nonce;
use crate::task::together;

/// A fence is renewed this many times in each of its terms.
pub(super) const RENEWALS: u32 = 3;
/// A server that keeps dropping fences for room has still evicted on each release.
const MOST_ROUNDS: usize = 4;

/// Past this many keys, the namespace is fenced in their place. No batch of the outbox has more.
const MOST_KEYS: usize = 128_000;

/// One writer's fence on some keys of one cache.
pub(super) struct Fence {
    pub evictor: Arc<Evictor>,
    pub targets: Vec<Target>,
    /// Present once the namespace stands in for the keys: those of them that still need a floor.
    floors: Option<Vec<Target>>,
    /// It has taken over other fences since its keys were last made distinct.
    may_repeat_keys: bool,
    caller: Caller,
    /// Present while the fence is known to have stood without a gap.
    raised: Option<Raised>,
    /// The last attempt to raise it got no answer, and may have landed all the same.
    is_in_doubt: bool,
    /// How its release ended. `Ok(true)` if it left a value at its first key.
    pub released: Option<Result<bool, BackendError>>,
}

#[derive(Clone, Copy)]
struct Raised {
    acknowledged: Instant,
    until: Instant,
    /// The first target's.
    seal: u64,
    serving: Serving,
}

/// Evicts the keys of all `fences`, and sets each one's `released`.
///
/// `value` is left at the very first key, if its fence has stood since before the write and no
/// other write has touched it.
pub(super) fn release_all(fences: &mut [Fence], value: Option<NewValue>) -> BoxFuture<'_, ()> {
    let mut value = value
        .filter(|_| (fences.first()).is_some_and(|first| first.stands() && first.floors.is_none()));
    // Boxed, since a deeply nested future counts against the user's recursion limit.
    Box::pin(async move {
        for fence in fences.iter_mut() {
            fence.released = fence.send_floors().await.err().map(Err);
        }
        for round in 1..=MOST_ROUNDS {
            // One in doubt is lifted first, since that evicts in a single call.
            let lapsed = unreleased(fences).filter(|fence| !fence.stands() && !fence.is_in_doubt);
            together(lapsed.map(Fence::raise_or_give_up)).await;
            wait_for_near_caches(fences).await;
            together(unreleased(fences).map(|fence| fence.lift(value.take(), round))).await;
            if unreleased(fences).next().is_none() {
                return;
            }
        }
    })
}

fn unreleased(fences: &mut [Fence]) -> impl Iterator<Item = &mut Fence> {
    fences.iter_mut().filter(|fence| fence.released.is_none())
}

/// Waits until every strict near cache has dropped the keys or has stopped serving.
pub(super) async fn wait_for_near_caches(fences: &mut [Fence]) {
    // Each wait is counted from its own fence, so they need not run at the same time.
    for fence in fences {
        fence.wait_for_near_caches().await;
    }
}

impl Fence {
    pub fn new(evictor: Arc<Evictor>, caller: Caller) -> Self {
        evictor.open_fences.fetch_add(1, SeqCst);
        Self {
            evictor,
            targets: Vec::new(),
            floors: None,
            may_repeat_keys: false,
            caller,
            raised: None,
            is_in_doubt: false,
            released: None,
        }
    }

    /// Adds what `evictions` name, each key once, in the order of first mention.
    pub fn add(&mut self, evictions: impl IntoIterator<Item = Eviction>) {
        if !self.evictor.settings.enabled {
            return;
        }
        let mut places = HashMap::default();
        for eviction in evictions {
            for (name, version) in eviction.names(&self.evictor.namespace) {
                // Each is listed only once there is a later one, so a lone key needs no map.
                let unlisted = self.targets[places.len()..].iter().zip(places.len()..);
                places.extend(unlisted.map(|(target, place)| (target.name.clone(), place)));
                let place = places.get(&name).copied().unwrap_or_else(|| {
                    self.raised = None;
                    self.targets
                        .reserve_exact(usize::from(self.targets.is_empty()));
                    self.targets.push(Target::new(name, eviction.origin));
                    self.targets.len() - 1
                });
                let target = &mut self.targets[place];
                target.version = target.version.max(version);
                target.double_delete = target.double_delete.max(eviction.double_delete);
            }
        }
    }

    /// Takes over `other`, whose keys may be among its own, under the same writer.
    pub fn absorb(&mut self, mut other: Self) {
        self.is_in_doubt |= other.was_sent() && other.raised.is_none();
        self.raised = self.raised.zip(other.raised).map(|(own, _)| own);
        self.targets.append(&mut other.targets);
        self.may_repeat_keys = true;
        if let Some(floors) = other.floors.take() {
            self.floors.get_or_insert_default().extend(floors);
        }
    }

    pub fn drop_repeated_keys(&mut self) {
        if !mem::take(&mut self.may_repeat_keys) {
            return;
        }
        self.targets.sort_by(|a, b| a.name.cmp(&b.name));
        self.targets.dedup_by(|next, kept| {
            if next.name == kept.name {
                kept.version = kept.version.max(next.version);
                kept.double_delete = kept.double_delete.max(next.double_delete);
            }
            next.name == kept.name
        });
    }

    /// The same fence, for another task to renew. This one does not learn how that went, so its
    /// release fences anew, and waits for near caches.
    pub fn copy_to_renew(&mut self) -> Self {
        self.drop_repeated_keys();
        (self.raised, self.is_in_doubt) = (None, false);
        let mut copy = Self::new(self.evictor.clone(), self.caller);
        copy.targets = self.targets.clone();
        copy
    }

    pub fn stands(&self) -> bool {
        self.raised
            .is_some_and(|raised| raised.until > Instant::now())
    }

    /// Whether the backend may hold it.
    pub fn was_sent(&self) -> bool {
        self.raised.is_some() || self.is_in_doubt
    }

    /// Every key that is still to be evicted or given its floor.
    pub fn take_targets(&mut self) -> Vec<Target> {
        let mut targets = mem::take(&mut self.targets);
        targets.extend(self.floors.take().into_iter().flatten());
        targets
    }

    /// Fences the keys, or the namespace if they are too many to keep fenced.
    pub async fn raise(&mut self) -> Result<(), BackendError> {
        let (term, began) = (self.evictor.settings.fence_term, Instant::now());
        if self.targets.len() <= MOST_KEYS {
            self.send_fences().await?;
            // Renewals must keep up with a writer's fences. Other fences need only last one round.
            let allowed = term
                / if self.caller == Caller::Writer {
                    RENEWALS
                } else {
                    1
                };
            if self.targets.len() <= CHUNK_KEYS || began.elapsed() <= allowed {
                return Ok(());
            }
            self.widen_to_namespace();
        } else {
            self.widen_to_namespace();
            self.send_floors().await?;
        }
        self.send_fences().await
    }

    fn widen_to_namespace(&mut self) {
        let (keys, stamp) = (self.take_targets(), &self.evictor.namespace.stamp);
        // If the namespace is fenced already, its release must lift that same fence.
        // Otherwise the first key's writer serves, so that a copy and its original agree on it.
        let fenced = keys.iter().find(|key| key.name == stamp).cloned();
        let mut clear = fenced.unwrap_or_else(|| Target {
            writer: keys.first().map_or_else(nonce, |first| first.writer),
            ..Target::clear(stamp)
        });
        clear.double_delete = keys.iter().filter_map(|key| key.double_delete).max();
        let floor = |key: Target| {
            key.version.map(|_| Target {
                double_delete: None,
                ..key
            })
        };
        self.floors = Some(keys.into_iter().filter_map(floor).collect());
        (self.targets, self.raised) = (vec![clear], None);
        self.evictor.observer.clears_for_overflow();
    }

    async fn send_floors(&self) -> Result<(), BackendError> {
        if let Some(keys) = self.floors.as_ref().filter(|keys| !keys.is_empty()) {
            let floor = |_: &Target, floor| Action::Floor(floor);
            self.evictor.send(self.caller, keys, floor).await?;
        }
        Ok(())
    }

    async fn send_fences(&mut self) -> Result<(), BackendError> {
        let term = self.evictor.settings.fence_term;
        let until = Instant::now() + term;
        (self.raised, self.is_in_doubt) = (None, true);
        let fence = |target: &Target, floor| Action::Fence {
            writer: target.writer,
            term,
            floor,
        };
        let (replies, serving) = (self.evictor)
            .send_and_ask(self.caller, &self.targets, fence)
            .await?;
        self.is_in_doubt = false;
        if let Some(&Reply::Raised { seal }) = replies.first() {
            self.raised = Some(Raised {
                acknowledged: Instant::now(),
                until,
                seal,
                serving,
            });
        }
        Ok(())
    }

    async fn wait_for_near_caches(&mut self) {
        if let (Some(raised), Some(holders)) = (&mut self.raised, &self.evictor.holders)
            && (raised.serving != Serving::Nobody || holders.is_record_due())
        {
            let asker = (&*self.evictor.client, self.caller);
            Box::pin(holders.wait(asker, &self.targets, raised.acknowledged, raised.serving)).await;
            raised.serving = Serving::Nobody;
        }
    }

    pub async fn renew_for_ever(&mut self) {
        loop {
            sleep(self.evictor.settings.fence_term / RENEWALS).await;
            // A renewal may raise anew a fence that the server lost, so it is waited for anew.
            let earlier = self.raised;
            _ = self.raise().await;
            let earlier = earlier.filter(|earlier| earlier.until > Instant::now());
            self.raised = earlier.zip(self.raised).map(|(earlier, renewed)| Raised {
                seal: earlier.seal,
                ..renewed
            });
        }
    }

    /// [`release_all`], for this fence alone.
    pub async fn release(&mut self) -> Result<(), BackendError> {
        if !self.targets.is_empty() {
            release_all(std::slice::from_mut(self), None).await;
        }
        self.released.take().transpose().map(drop)
    }

    async fn raise_or_give_up(&mut self) {
        self.released = self.raise().await.err().map(Err);
    }

    async fn lift(&mut self, value: Option<NewValue>, round: usize) {
        let seal = self.raised.map(|raised| raised.seal);
        let mut through = (seal.zip(value)).map(|(seal, value)| WriteThrough { seal, value });
        let evict = |target: &Target, floor| Action::Evict {
            writer: Some(target.writer),
            floor,
            write_through: through.take(),
        };
        let replies = self.evictor.send(self.caller, &self.targets, evict).await;
        // After a gap, old values may have got in, and from there into near caches or other entries.
        let had_gap = |replies: &Replies| !self.stands() || replies.contains(&Reply::Lost);
        if round < MOST_ROUNDS && replies.as_ref().is_ok_and(had_gap) {
            (self.raised, self.is_in_doubt) = (None, false);
        } else {
            self.released = Some(replies.map(|replies| replies.first() == Some(&Reply::Stored)));
        }
    }

    /// Stores `value` at the only key by its version, in place of a fence and its release.
    pub async fn put(&mut self, value: NewValue) -> Result<Option<Reply>, BackendError> {
        let put = |target: &Target, _| Action::Put {
            floor: self.evictor.floor(target.version.unwrap_or_default()),
            value: value.clone(),
        };
        let (mut replies, serving) = (self.evictor)
            .send_and_ask(self.caller, &self.targets, put)
            .await?;
        let now = Instant::now();
        self.raised = Some(Raised {
            acknowledged: now,
            until: now,
            seal: 0,
            serving,
        });
        self.wait_for_near_caches().await;
        Ok(replies.pop())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.evictor.closed_fences.fetch_add(1, SeqCst);
        self.evictor.open_fences.fetch_sub(1, SeqCst);
    }
}
