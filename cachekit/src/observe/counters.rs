//! The running counts behind [`Stats`](super::Stats).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::striped::Striped;
use super::{Event, Got, Loaded, TemplateStats};

/// The upper bounds of the load latency buckets, in milliseconds.
const LATENCY_BOUNDS: [u64; 12] = [1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000];

/// Counters by a label from the program's text, so that their number is bounded.
pub(super) struct Labelled<T>(papaya::HashMap<&'static str, Arc<T>, foldhash::fast::RandomState>);

impl<T> Default for Labelled<T> {
    fn default() -> Self {
        Self(papaya::HashMap::default())
    }
}

impl<T: Default> Labelled<T> {
    pub fn with<R>(&self, label: &'static str, with: impl FnOnce(&Arc<T>) -> R) -> R {
        with(self.0.pin().get_or_insert_with(label, Arc::default))
    }

    pub fn snapshot<R>(&self, read: impl Fn(&T) -> R) -> BTreeMap<&'static str, R> {
        let map = self.0.pin();
        map.iter()
            .map(|(label, counters)| (*label, read(counters)))
            .collect()
    }
}

#[derive(Default)]
pub(crate) struct TemplateCounters {
    hits: Striped<2>,
    joins: AtomicU64,
    fallbacks: AtomicU64,
    misses: AtomicU64,
    bypasses: AtomicU64,
    refreshes: AtomicU64,
    audits: AtomicU64,
    load_errors: AtomicU64,
    loading: AtomicU64,
    load_micros: AtomicU64,
    load_latency: [AtomicU64; LATENCY_BOUNDS.len() + 1],
    lease_waits: AtomicU64,
    fills: AtomicU64,
    refused_fills: AtomicU64,
    pub(super) audit_mismatches: AtomicU64,
    pub(super) warned: AtomicBool,
}

const NEAR: usize = 0;
const BACKEND: usize = 1;

impl TemplateCounters {
    #[inline]
    pub(super) fn count(&self, event: Event) {
        let counter = match event {
            Event::Get(Got::NearHit) => return self.hits.increment(NEAR),
            Event::Get(Got::Hit) => return self.hits.increment(BACKEND),
            Event::Get(Got::Joined) => &self.joins,
            Event::Get(Got::Fallback) => &self.fallbacks,
            Event::Get(Got::Miss | Got::Fenced | Got::Unavailable) => &self.misses,
            Event::Get(Got::Refresh) => &self.refreshes,
            Event::Get(Got::Audit) => &self.audits,
            Event::Get(Got::Bypass) => &self.bypasses,
            Event::Load(Loaded::Error) => &self.load_errors,
            Event::Set => &self.fills,
            Event::Refused(_) => &self.refused_fills,
            Event::Load(_) | Event::Fence { .. } | Event::Evict(_) => return,
        };
        counter.fetch_add(1, Relaxed);
    }

    pub fn waited(&self) {
        self.lease_waits.fetch_add(1, Relaxed);
    }

    pub fn load_began(&self) {
        self.loading.fetch_add(1, Relaxed);
    }

    pub fn load_ended(&self, took: Duration) {
        let micros = took.as_micros() as u64;
        let bucket = LATENCY_BOUNDS.partition_point(|bound| bound * 1000 < micros);
        self.load_latency[bucket].fetch_add(1, Relaxed);
        self.load_micros.fetch_add(micros, Relaxed);
        self.loading.fetch_sub(1, Relaxed);
    }

    pub(super) fn snapshot(&self) -> TemplateStats {
        let at_most = |buckets: usize| -> u64 {
            self.load_latency[..buckets]
                .iter()
                .map(|count| count.load(Relaxed))
                .sum()
        };
        let bucket = |(index, &bound)| (Duration::from_millis(bound), at_most(index + 1));
        TemplateStats {
            near_hits: self.hits.total(NEAR),
            hits: self.hits.total(BACKEND),
            joins: self.joins.load(Relaxed),
            misses: self.misses.load(Relaxed),
            bypasses: self.bypasses.load(Relaxed),
            refreshes: self.refreshes.load(Relaxed),
            fallbacks: self.fallbacks.load(Relaxed),
            load_latency: LATENCY_BOUNDS.iter().enumerate().map(bucket).collect(),
            loads: at_most(self.load_latency.len()),
            load_errors: self.load_errors.load(Relaxed),
            load_time: Duration::from_micros(self.load_micros.load(Relaxed)),
            loading: self.loading.load(Relaxed),
            lease_waits: self.lease_waits.load(Relaxed),
            fills: self.fills.load(Relaxed),
            refused_fills: self.refused_fills.load(Relaxed),
            audits: self.audits.load(Relaxed),
            audit_mismatches: self.audit_mismatches.load(Relaxed),
        }
    }
}
