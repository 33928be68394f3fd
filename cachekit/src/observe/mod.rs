//! Everything that the cache tells the outside: tracing events, counters and test recordings.
//!
//! The read and write paths describe what happened as an [`Event`], and only this module decides
//! what that means for each of the three.

mod counters;
mod event;
#[cfg(feature = "metrics")]
mod metrics;
mod recording;
mod stats;
mod striped;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Level;

use crate::Version;
use crate::backend::BackendError;
use crate::namespace::Namespace;
use counters::Labelled;
pub(crate) use counters::TemplateCounters;
pub(crate) use event::{Event, Evicted, Got, Loaded, Refusal};
use recording::Recorders;
pub use recording::Recording;
pub use stats::{Follower, Stats, TemplateStats};

/// Names a cache among the instances of a service, in logs and in the entries that it writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Instance(pub u32);

impl fmt::Display for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(crate) struct Observer {
    pub instance: Instance,
    namespace: Namespace,
    templates: Labelled<TemplateCounters>,
    evictions: Labelled<AtomicU64>,
    evictions_failed: AtomicU64,
    lags: Mutex<[Option<Duration>; 2]>,
    recorders: Recorders,
    #[cfg(feature = "metrics")]
    published: metrics::Published,
}

/// The entry or tag that an event is about.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub name: &'a [u8],
    pub version: Option<Version>,
    pub began: Instant,
}

impl Observer {
    pub fn new(namespace: Namespace) -> Self {
        Self {
            instance: Instance(crate::protocol::nonce() as u32),
            namespace,
            templates: Labelled::default(),
            evictions: Labelled::default(),
            evictions_failed: AtomicU64::new(0),
            lags: Mutex::default(),
            recorders: Recorders::default(),
            #[cfg(feature = "metrics")]
            published: metrics::Published::default(),
        }
    }

    /// Lends a template's counters. A clone for each call would make threads contend.
    #[inline]
    pub fn counters<T>(
        &self,
        template: &'static str,
        with: impl FnOnce(&Arc<TemplateCounters>) -> T,
    ) -> T {
        self.templates.with(template, with)
    }

    #[inline]
    pub fn near_hit(&self, counters: &TemplateCounters, key: &str, version: Option<Version>) {
        let event = Event::Get(Got::NearHit);
        counters.count(event);
        if self.is_heard() {
            self.tell(event, key, version, Duration::ZERO);
        }
    }

    /// Reports an event of the read path.
    #[inline]
    pub fn read(&self, template: &'static str, event: Event, subject: Subject<'_>) {
        self.counters(template, |counters| counters.count(event));
        self.announce(event, subject);
    }

    /// Reports an event of the write path, caused by the function `origin`.
    pub fn write(&self, origin: &'static str, event: Event, subject: Subject<'_>) {
        match event {
            Event::Evict(Evicted::Failed) => {
                self.evictions_failed.fetch_add(1, Relaxed);
            }
            Event::Evict(Evicted::Done | Evicted::Retried) => {
                self.evictions
                    .with(origin, |count| count.fetch_add(1, Relaxed));
            }
            _ => {}
        }
        self.announce(event, subject);
    }

    #[inline]
    fn announce(&self, event: Event, subject: Subject<'_>) {
        if self.is_heard() {
            let key = self.namespace.text(subject.name);
            self.tell(event, key, subject.version, subject.began.elapsed());
        }
    }

    #[inline]
    fn is_heard(&self) -> bool {
        tracing::event_enabled!(target: "cachekit", Level::DEBUG) || self.recorders.any()
    }

    #[cold]
    fn tell(&self, event: Event, key: &str, version: Option<Version>, duration: Duration) {
        self.recorders.record(event, key);
        let (name, outcome) = event.labels();
        tracing::debug!(
            target: "cachekit",
            event = name,
            namespace = &*self.namespace.label,
            key,
            version = version.map(Version::get),
            instance = %self.instance,
            duration_us = duration.as_micros() as u64,
            outcome,
        );
    }

    /// Says once per template why its values are not cached.
    pub fn unstorable(&self, template: &'static str, name: &[u8], why: &dyn fmt::Display) {
        if !self.counters(template, |counters| counters.warned.swap(true, Relaxed)) {
            tracing::warn!(
                target: "cachekit",
                namespace = &*self.namespace.label,
                key = self.namespace.text(name),
                instance = %self.instance,
                "a value is returned but not cached: {why}",
            );
        }
    }

    /// The audit found that the entry, written by `writer`, differed from the function's result.
    pub fn audit_mismatch(
        &self,
        template: &'static str,
        loaded: Subject<'_>,
        cached_version: Option<Version>,
        writer: Instance,
    ) {
        self.counters(template, |counters| {
            counters.audit_mismatches.fetch_add(1, Relaxed)
        });
        tracing::warn!(
            target: "cachekit",
            event = "audit_mismatch",
            namespace = &*self.namespace.label,
            key = self.namespace.text(loaded.name),
            version = loaded.version.map(Version::get),
            cached_version = cached_version.map(Version::get),
            written_by = %writer,
            instance = %self.instance,
            duration_us = loaded.began.elapsed().as_micros() as u64,
            outcome = "repaired",
            "a cached value was stale: some write does not evict this key",
        );
    }

    pub fn backend_lost(&self, cause: &BackendError) {
        tracing::warn!(
            target: "cachekit",
            namespace = &*self.namespace.label,
            instance = %self.instance,
            cause = ?cause.to_string(),
            "the cache backend failed: calls go around it until it recovers",
        );
    }

    pub fn backend_recovered(&self) {
        tracing::info!(
            target: "cachekit",
            namespace = &*self.namespace.label,
            instance = %self.instance,
            "the cache backend is trusted again",
        );
    }

    pub fn backlog_overflowed(&self) {
        tracing::warn!(
            target: "cachekit",
            namespace = &*self.namespace.label,
            instance = %self.instance,
            "too many evictions are pending: the namespace will be cleared instead",
        );
    }

    pub fn shut_down_with(&self, pending: usize) {
        tracing::error!(
            target: "cachekit",
            namespace = &*self.namespace.label,
            instance = %self.instance,
            pending,
            "shut down with evictions pending: their entries may be stale until they expire",
        );
    }
}
