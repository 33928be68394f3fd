//! Everything that the cache tells the outside: tracing events, counters and test recordings.
//!
//! The read and write paths describe what happened as an [`Event`], and only this module decides
//! what that means for each of the three.

mod counters;
mod event;
mod hit_check;
mod losses;
#[cfg(feature = "metrics")]
mod metrics;
mod recording;
mod stats;
mod striped;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Level;

use crate::backend::BackendError;
use crate::version::Version;
use counters::Labelled;
pub(crate) use counters::TemplateCounters;
pub(crate) use event::{Event, Evicted, Got, Loaded, Refusal};
pub use hit_check::HitCheck;
use hit_check::HitChecks;
use losses::Losses;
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
    namespace: Box<str>,
    templates: Labelled<Arc<TemplateCounters>>,
    evictions: Labelled<AtomicU64>,
    evictions_failed: AtomicU64,
    warned_of_near_cache: AtomicBool,
    losses: Losses,
    warned_writers: Labelled<AtomicBool>,
    lags: Mutex<[Option<Duration>; 2]>,
    recorders: Arc<Recorders>,
    hit_checks: Arc<HitChecks>,
    #[cfg(feature = "metrics")]
    published: metrics::Published,
}

/// The entry or tag that an event is about.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    /// A key's text, or `#` and a tag's.
    pub key: &'a str,
    pub version: Option<Version>,
    /// `None` if it took no time worth measuring.
    pub began: Option<Instant>,
}

impl<'a> Subject<'a> {
    #[inline]
    pub fn new(key: &'a str, version: Option<Version>, began: Option<Instant>) -> Self {
        Self {
            key,
            version,
            began,
        }
    }

    fn micros(self) -> u64 {
        self.began.map_or(0, |at| at.elapsed().as_micros() as u64)
    }
}

impl Observer {
    pub fn new(namespace: &str) -> Self {
        Self {
            instance: Instance(crate::protocol::nonce() as u32),
            namespace: namespace.into(),
            templates: Labelled::default(),
            evictions: Labelled::default(),
            evictions_failed: AtomicU64::new(0),
            warned_of_near_cache: AtomicBool::new(false),
            losses: Losses::new(),
            warned_writers: Labelled::default(),
            lags: Mutex::default(),
            recorders: Arc::default(),
            hit_checks: Arc::default(),
            #[cfg(feature = "metrics")]
            published: metrics::Published::default(),
        }
    }

    #[inline]
    pub fn counters(&self, template: &'static str) -> &Arc<TemplateCounters> {
        self.templates.of(template)
    }

    /// Reports an event of the read path.
    #[inline]
    pub fn read(&self, counters: &TemplateCounters, event: Event, subject: Subject<'_>) {
        counters.count(event);
        self.log(event, subject);
    }

    /// Reports an event of the write path, caused by the function `origin`.
    pub fn write(&self, origin: &'static str, event: Event, subject: Subject<'_>) {
        match event {
            Event::Evict(Evicted::Failed) => {
                self.evictions_failed.fetch_add(1, Relaxed);
            }
            Event::Evict(Evicted::Done | Evicted::Retried) => {
                self.evictions.of(origin).fetch_add(1, Relaxed);
            }
            _ => {}
        }
        if subject.key == "#" && matches!(event, Event::Evict(how) if how != Evicted::Failed) {
            self.cleared(origin, None);
        }
        self.log(event, subject);
    }

    /// Whether events here go anywhere but to the counters.
    #[inline]
    pub fn logs(&self) -> bool {
        tracing::event_enabled!(target: "cachekit", Level::DEBUG) || self.recorders.any()
    }

    #[inline]
    fn log(&self, event: Event, subject: Subject<'_>) {
        if self.logs() {
            self.log_and_record(event, subject);
        }
    }

    #[cold]
    fn log_and_record(&self, event: Event, subject: Subject<'_>) {
        self.recorders.record(event, subject.key);
        let (name, outcome) = event.labels();
        tracing::debug!(
            target: "cachekit",
            event = name,
            namespace = &*self.namespace,
            key = subject.key,
            version = subject.version.map(Version::get),
            instance = %self.instance,
            duration_us = subject.micros(),
            outcome,
        );
    }

    /// Says once per template why its values are not cached.
    pub fn unstorable(
        &self,
        template: &'static str,
        key: &str,
        value_type: &str,
        why: &dyn fmt::Display,
    ) {
        if !self.counters(template).warned.swap(true, Relaxed) {
            tracing::warn!(
                target: "cachekit",
                namespace = &*self.namespace,
                key,
                value_type,
                instance = %self.instance,
                "a value is returned but not cached: {why}",
            );
        }
    }

    /// The audit found that the entry, written by `writer`, differed from the function's result.
    pub fn audit_mismatch(
        &self,
        (template, reader): (&'static str, &str),
        loaded: Subject<'_>,
        cached_version: Option<Version>,
        writer: Instance,
    ) {
        self.hit_checks.found(loaded.key, reader);
        self.counters(template)
            .audit_mismatches
            .fetch_add(1, Relaxed);
        tracing::warn!(
            target: "cachekit",
            event = "audit_mismatch",
            namespace = &*self.namespace,
            key = loaded.key,
            version = loaded.version.map(Version::get),
            cached_version = cached_version.map(Version::get),
            written_by = %writer,
            instance = %self.instance,
            duration_us = loaded.micros(),
            outcome = "repaired",
            "a cached value was stale: some write does not evict this key",
        );
    }

    pub fn backend_lost(&self, cause: &BackendError) {
        tracing::warn!(
            target: "cachekit",
            namespace = &*self.namespace,
            instance = %self.instance,
            cause = ?cause.to_string(),
            "the cache backend failed: calls go around it until it recovers",
        );
    }

    pub fn backend_recovered(&self) {
        tracing::info!(
            target: "cachekit",
            namespace = &*self.namespace,
            instance = %self.instance,
            "the cache backend is trusted again",
        );
    }

    /// Says so once for each writer.
    pub fn commit_is_unseen(&self, writer: &'static str) {
        if !self.warned_writers.of(writer).swap(true, Relaxed) {
            tracing::warn!(
                target: "cachekit",
                namespace = &*self.namespace,
                instance = %self.instance,
                writer,
                "a writer that says `autocommit` ran inside a transaction, so its keys stay fenced \
                 for a whole term: say `ambient`, and put `#[commits]` where the transaction begins",
            );
        }
    }

    /// Says so once.
    pub fn near_cache_is_off(&self, cause: &BackendError) {
        if !self.warned_of_near_cache.swap(true, Relaxed) {
            tracing::warn!(
                target: "cachekit",
                namespace = &*self.namespace,
                instance = %self.instance,
                cause = ?cause.to_string(),
                "the near cache is off while the backend cannot support it",
            );
        }
    }

    pub fn clears_for_overflow(&self) {
        tracing::warn!(
            target: "cachekit",
            namespace = &*self.namespace,
            instance = %self.instance,
            "too many keys to evict one by one: the namespace will be cleared instead",
        );
    }

    pub fn shut_down_with(&self, pending: usize) {
        tracing::error!(
            target: "cachekit",
            namespace = &*self.namespace,
            instance = %self.instance,
            pending,
            "shut down with evictions pending: their entries may be stale until they expire",
        );
    }
}
