//! The read path.
//!
//! `lookup` is the one flow, for one key or many, and knows no value type. `fetch` reads the
//! backend, unless an `early` read has, and `classify` says what each record means. The call then
//! takes `leases` on what is missing or goes to `wait` for whoever has them, runs the function under
//! a `tracker`, and `fill`s.
//! `typed` puts the caller's types around it. Every value that the cache serves leaves through
//! [`Reader::served`].

mod audit;
mod call;
mod classify;
mod early;
mod fetch;
mod fill;
mod leases;
mod lookup;
mod options;
mod queued;
mod related;
mod sharing;
mod slot;
mod stamps;
mod tracker;
mod ttl;
pub(crate) mod typed;
mod unawaited;
mod wait;

use std::sync::Arc;

use bytes::Bytes;

use crate::backend::{BackendError, Reading, Step};
use crate::client::{Caller, Client, Replies};
use crate::context::{CacheId, Load, Mode};
use crate::erased::Cached;
use crate::evict::Evictor;
use crate::namespace::Namespace;
use crate::near::{Expected, Near, NearValue};
use crate::observe::{Event, Got, Observer, Subject, TemplateCounters};
use crate::settings::Settings;
use crate::sources::{Sources, Unfit};
pub(crate) use call::{Call, Row};
pub(crate) use early::EarlyRead;
use leases::MissStreaks;
pub(crate) use lookup::Lookup;
pub(crate) use options::Options;
use queued::QueuedFills;
use related::Hints;
use related::Related;
use sharing::SharedLoads;
pub(crate) use stamps::Stamps;
use tracker::Eras;
pub(crate) use tracker::Tracker;
pub(crate) use ttl::{SHORTEST_DEFAULT_TTL, Ttls};

/// Aligned, so that threads which clone its `Arc` do not slow those which read these fields.
#[repr(align(128))]
pub(crate) struct Reader {
    pub settings: Settings,
    pub ttls: Ttls,
    pub namespace: Namespace,
    pub client: Arc<Client>,
    pub evictor: Arc<Evictor>,
    pub observer: Arc<Observer>,
    pub near: Option<Arc<Near>>,
    pub loads: SharedLoads,
    pub fills: QueuedFills,
    pub streaks: MissStreaks,
    pub hints: Hints,
    pub eras: Eras,
}

impl Reader {
    /// Serves `key` from the near cache, if it is there. It hands the row to `take`, allocates nothing
    /// and writes to no shared memory.
    #[inline]
    pub fn near_hit(
        &self,
        key: &str,
        (expected, optional): (impl FnOnce() -> Expected, bool),
        mut take: impl FnMut(&Cached),
    ) -> Option<()> {
        let near = self.near.as_deref()?;
        if Mode::current() != Mode::Normal || !self.evictor.trusts_backend() {
            return None;
        }
        near.get(key, expected(), |held: &NearValue| {
            let row = held.value.row().filter(|row| optional || row.is_some())?;
            let subject = Subject::new(key, held.version, None);
            self.served(&held.counters, Got::NearHit, subject, Some(&held.sources));
            take(&row);
            Some(())
        })
    }

    /// The one exit of the read path: a caller gets a value that it did not load itself. If that
    /// caller is a load, it now depends on the value's `sources`.
    #[inline]
    fn served(
        &self,
        counters: &TemplateCounters,
        how: Got,
        subject: Subject<'_>,
        sources: Option<&Sources>,
    ) {
        self.observer.read(counters, Event::Get(how), subject);
        Load::with_current(|load| match sources {
            Some(sources) if how != Got::Fallback => load.add(self.id(), sources),
            _ => load.add(self.id(), &Sources::unfit(Unfit::MayBeStale)),
        });
    }

    #[inline]
    fn id(&self) -> CacheId {
        CacheId(std::ptr::from_ref(self).addr())
    }

    #[inline]
    pub fn picks_for_audit(&self) -> bool {
        let share = self.settings.audit;
        (share > 0.0 && fastrand::f64() < share) || self.observer.checks_hits()
    }

    /// `None` if the backend is not trusted, or fails.
    pub async fn read(&self, names: &[Bytes]) -> Option<Vec<Reading>> {
        if names.is_empty() {
            return Some(Vec::new());
        }
        self.evictor.trusts_backend().then_some(())?;
        self.unless_failed(self.client.read(names).await)
    }

    /// `None` if the backend is not trusted, or fails.
    async fn read_heads(&self, names: &[Bytes]) -> Option<Vec<Reading>> {
        if names.is_empty() {
            return Some(Vec::new());
        }
        self.evictor.trusts_backend().then_some(())?;
        self.unless_failed(self.client.read_heads(names).await)
    }

    /// `None` if the backend is not trusted, or fails.
    pub async fn apply(&self, steps: &[Step]) -> Option<Replies> {
        self.evictor.trusts_backend().then_some(())?;
        self.unless_failed(self.client.apply(Caller::Reader, steps).await)
    }

    /// After a failure, the worker finds out when the backend has recovered.
    fn unless_failed<T>(&self, answer: Result<T, BackendError>) -> Option<T> {
        answer.inspect_err(|_| self.evictor.start_worker()).ok()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if let Some(near) = &self.near {
            near.close();
        }
    }
}
