//! Storing a value that no load produced: by its version, or as a write's result.

use std::pin::pin;

use futures_util::future::join;
use tokio::time::{Instant, sleep};

use super::Entry;
use super::fill::Row;
use super::kind::{Erased, erase};
use super::look::Purpose;
use super::lookup::{Lookup, Status};
use crate::backend::{Action, Reply};
use crate::link::Patience;
use crate::observe::Got;
use crate::returned::rejoin;
use crate::write::{Debt, Fences, Target};
use crate::{Cache, Eviction, Key, Returned, Value, Version};

/// How [`Cache::put_if_newer`] went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Put {
    /// The value is cached.
    Stored,
    /// The key has seen a newer version.
    Older,
    /// A write to the key is under way.
    Fenced,
    /// The value could not be cached, so the key is evicted instead.
    Evicted,
}

impl Cache {
    /// Caches `value` unless its key has seen a newer version or is being written.
    ///
    /// An equal version replaces the value. This is fresh only if every writer of the key gives a
    /// version.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # use cachekit::{Cache, Put, key};
    /// # let cache = Cache::memory();
    /// assert_eq!(cache.put_if_newer(key!("price"), &900, 8).await, Put::Stored);
    /// assert_eq!(cache.put_if_newer(key!("price"), &1000, 7).await, Put::Older);
    /// assert_eq!(cache.get(key!("price")).await, Some(900));
    /// # }
    /// ```
    pub async fn put_if_newer<V: Value>(
        &self,
        key: Key,
        value: &V,
        version: impl Into<Version>,
    ) -> Put {
        self.entry(key).put_if_newer(value, version).await
    }
}

impl<V: Value> Entry<V> {
    /// [`Cache::put_if_newer`], with this entry's TTL, tags and schema.
    pub async fn put_if_newer(mut self, value: &V, version: impl Into<Version>) -> Put {
        let version = version.into();
        if !self.keys.is_usable() || !self.cache.inner.config.enabled {
            return Put::Evicted;
        }
        let mut lookup = Lookup::one(&self.cache, &mut self.settings, &self.hooks, &self.keys);
        lookup.put(value, version).await
    }

    /// Runs a write that commits by itself and caches its result: the plain form of `#[puts]`.
    ///
    /// `eviction` names whatever else the write makes stale. If another write touches the key
    /// meanwhile, neither stores, and the next reader loads.
    pub fn write_through<R: Returned<V>>(
        mut self,
        mut eviction: Eviction,
        write: impl Future<Output = R>,
    ) -> impl Future<Output = R> {
        Box::pin(async move {
            let mut lookup = Lookup::one(&self.cache, &mut self.settings, &self.hooks, &self.keys);
            eviction
                .keys
                .splice(..0, self.keys.is_usable().then_some(self.keys));
            let mut fences = lookup.fence(eviction.clone()).await;
            let value = match R::split(fences.hold(pin!(write)).await) {
                Ok(value) => value,
                Err(failure) => return failure,
            };
            lookup
                .release(fences, eviction, erase(value.as_ref()))
                .await;
            rejoin(value)
        })
    }
}

impl Lookup<'_> {
    /// Reads the stamps that a value will carry, creating any that are missing.
    async fn take_stamps(&mut self) {
        self.look(Purpose::Store).await;
        let (tags, steps) = self.stamps.renewals(self.stamp_life());
        if self.may_store()
            && let Ok(replies) = self.cache.apply(Patience::Full, steps).await
        {
            self.stamps.renewed(tags, &mut replies.into_iter());
        }
    }

    fn may_store(&self) -> bool {
        !self.any(|s| matches!(s, Status::Apart(_) | Status::Unvouched(Got::Unavailable)))
    }

    async fn put(&mut self, value: &Erased, version: Version) -> Put {
        let mut debt = Debt::new(self.cache.clone());
        debt.targets.push(Target {
            version: Some(version),
            ..Target::new(self.items[0].name.clone(), "(put_if_newer)")
        });
        self.take_stamps().await;
        let row = Row {
            place: 0,
            value: Some(value),
            version: Some(version),
        };
        let new_value = self.may_store().then(|| self.new_value(row, self.began));
        let Some(value) = new_value.flatten() else {
            debt.pay().await;
            return Put::Evicted;
        };
        _ = self
            .cache
            .apply(Patience::Full, self.longer_stamps(Some(value.life)))
            .await;
        let floor = self.cache.floor(version);
        let put = |_: &Target| Action::Put {
            floor,
            value: value.clone(),
        };
        let replies = self.cache.send(Patience::Writer, &debt.targets, put).await;
        let reply = replies.map(|mut replies| replies.pop());
        self.report_store(row, reply.clone().ok().flatten(), self.began);
        let outcome = match reply {
            Ok(Some(Reply::Stored)) => Put::Stored,
            Ok(Some(Reply::Older)) => Put::Older,
            Ok(_) => Put::Fenced,
            Err(cause) => {
                debt.settle(Err(cause));
                return Put::Evicted;
            }
        };
        debt.targets.clear();
        let window = self.cache.inner.window.get();
        if !window.is_zero() {
            sleep(window).await;
        }
        outcome
    }

    /// The stamps are taken before the write, so that a `clear` during it is not undone.
    async fn fence(&mut self, eviction: Eviction) -> Fences {
        let raised = Fences::raise(vec![(self.cache.clone(), eviction)]);
        join(raised, self.take_stamps()).await.0
    }

    async fn release(&mut self, mut fences: Fences, eviction: Eviction, value: Option<&Erased>) {
        let began = Instant::now();
        let version = value.and_then(|value| self.kind.version(value));
        if let Some(version) = version {
            fences.amend(self.cache, eviction.version(version));
        }
        let row = Row {
            place: 0,
            value,
            version,
        };
        let Some(value) = self
            .may_store()
            .then(|| self.new_value(row, began))
            .flatten()
        else {
            return fences.release().await;
        };
        let longer_stamps = self.longer_stamps(Some(value.life));
        let stored = fences.release_with(Some(value)).await;
        let reply = if stored { Reply::Stored } else { Reply::Fenced };
        self.report_store(row, Some(reply), began);
        _ = self.cache.apply(Patience::Writer, longer_stamps).await;
    }
}
