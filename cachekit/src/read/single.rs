//! Reading one entry: what `#[cached]` expands to.

use std::any::TypeId;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::time::Duration;

use super::Entry;
use super::kind::{erase, unerase};
use super::lookup::Lookup;
use crate::builder::LONGEST;
use crate::context::Mode;
use crate::returned::rejoin;
use crate::{Cache, Key, Returned, Value};

impl Cache {
    /// The entry at `key`, whose values have type `V`: the plain form of `#[cached]`.
    pub fn entry<V: Value>(&self, key: Key) -> Entry<V> {
        Entry::new(self, key)
    }

    /// The value at `key`, if one of this type is cached with no tags and no `schema`.
    pub async fn get<V: Value>(&self, key: Key) -> Option<V> {
        self.entry(key).get().await
    }

    /// A near hit, or else the entry. A hit allocates nothing and writes to no shared memory.
    #[doc(hidden)]
    #[inline]
    pub fn begin<V: Value, R: Returned<V>>(
        &self,
        key: Key,
        schema: u32,
        near: bool,
    ) -> ControlFlow<R, Entry<V>> {
        let audited = self.picks_for_audit();
        if near
            && !audited
            && let Some(hit) = self.near_hit::<V, R>(&key, schema)
        {
            return ControlFlow::Break(hit);
        }
        let mut entry = self.entry(key).schema(schema).near(near);
        entry.settings.audited = Some(audited);
        ControlFlow::Continue(entry)
    }

    #[inline]
    fn near_hit<V: Value, R: Returned<V>>(&self, key: &Key, schema: u32) -> Option<R> {
        let inner = &*self.inner;
        let near = inner.near.as_deref()?;
        if Mode::current() != Mode::Normal || !self.trusts_backend() {
            return None;
        }
        near.get(key.as_str(), (TypeId::of::<V>(), schema), |held| {
            let value = held.value.as_deref().and_then(|value| value.downcast_ref());
            let hit = R::join(value.cloned())?;
            inner
                .observer
                .near_hit(&held.counters, key.as_str(), held.version);
            Some(hit)
        })
    }

    #[inline]
    pub(super) fn picks_for_audit(&self) -> bool {
        let share = self.inner.config.audit;
        share > 0.0 && fastrand::f64() < share
    }
}

impl<V: Value> Entry<V> {
    /// The cached value, or else the result of `load`, which is then cached unless it is an `Err`.
    ///
    /// Concurrent callers, on all instances, share one load. A load that a write overtakes is
    /// returned to its caller and not stored. If the backend fails, `load` runs.
    pub fn or_load<R: Returned<V>>(
        mut self,
        load: impl Future<Output = R>,
    ) -> impl Future<Output = R> {
        // Boxed, so that the caller's future stays small and a near hit has little to move.
        Box::pin(async move {
            let mut lookup = Lookup::one(&self.cache, &mut self.settings, &self.hooks, &self.keys);
            attempt(&mut lookup, pin!(load))
                .await
                .unwrap_or_else(|failure| {
                    lookup.fall_back_to_current();
                    found(&mut lookup).unwrap_or(failure)
                })
        })
    }

    /// Like [`or_load`](Self::or_load), but if `load` fails, an entry that expired less than
    /// `stale_if_error` ago is served. An entry that was evicted never is.
    pub fn or_load_fail_safe<R: Returned<V>>(
        mut self,
        stale_if_error: Duration,
        load: impl Future<Output = R>,
    ) -> impl Future<Output = R> {
        self.settings.stale_if_error = stale_if_error.min(LONGEST);
        Box::pin(async move {
            let mut lookup = Lookup::one(&self.cache, &mut self.settings, &self.hooks, &self.keys);
            let failure = match attempt(&mut lookup, pin!(load)).await {
                Ok(result) => return result,
                Err(failure) => failure,
            };
            lookup.fall_back_to_expired().await;
            found(&mut lookup).unwrap_or(failure)
        })
    }

    /// The cached value, if there is one. It loads nothing and waits for no load.
    pub async fn get(mut self) -> Option<V> {
        let mut lookup = Lookup::one(&self.cache, &mut self.settings, &self.hooks, &self.keys);
        lookup.peek().await;
        unerase(lookup.take_found(0)?)
    }
}

/// `Err` holds the load's own `Err`, which may not be `Send` and so crosses no await here.
async fn attempt<V: Value, R: Returned<V>>(
    lookup: &mut Lookup<'_>,
    load: Pin<&mut impl Future<Output = R>>,
) -> Result<R, R> {
    lookup.find(R::OPTIONAL).await;
    if let Some(hit) = found(lookup) {
        return Ok(hit);
    }
    let value = R::split(lookup.load(load).await)?;
    lookup.fill(&[erase(value.as_ref())]).await;
    Ok(found(lookup).unwrap_or_else(|| rejoin(value)))
}

fn found<V: Value, R: Returned<V>>(lookup: &mut Lookup<'_>) -> Option<R> {
    R::join(unerase(lookup.take_found(0)?))
}
