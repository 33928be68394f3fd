//! The running counts behind [`Stats`](super::Stats).

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::striped::Striped;
use super::{Event, Got, Loaded, TemplateStats};
use crate::once_map::OnceMap;

/// The upper bounds of the load latency buckets, in milliseconds.
const LATENCY_BOUNDS: [u64; 12] = [1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000];
const BUCKETS: usize = LATENCY_BOUNDS.len() + 1;

/// Counters by a label from the program's text, so that their number is bounded.
#[derive(Default)]
pub(super) struct Labelled<T>(OnceMap<&'static str, T>);

impl<T: Default> Labelled<T> {
    #[inline]
    pub fn of(&self, label: &'static str) -> &T {
        self.0.get_or_insert_with(label, T::default)
    }

    pub fn snapshot<R>(&self, read: impl Fn(&T) -> R) -> BTreeMap<&'static str, R> {
        let each = self.0.iter();
        each.map(|(label, counters)| (*label, read(counters)))
            .collect()
    }
}

#[derive(Default)]
pub(crate) struct TemplateCounters {
    counts: Striped<{ Count::FirstLatency as usize + BUCKETS }>,
    pub(super) audit_mismatches: AtomicU64,
    pub(super) warned: AtomicBool,
}

#[derive(Clone, Copy)]
enum Count {
    NearHits,
    Hits,
    Misses,
    LoadsBegun,
    LoadMicros,
    Fills,
    RefusedFills,
    Joins,
    Fallbacks,
    Bypasses,
    Refreshes,
    Audits,
    LoadErrors,
    LeaseWaits,
    /// The other buckets follow it.
    FirstLatency,
}

impl TemplateCounters {
    #[inline]
    pub(super) fn count(&self, event: Event) {
        let count = match event {
            Event::Get(Got::NearHit) => Count::NearHits,
            Event::Get(Got::Hit) => Count::Hits,
            Event::Get(Got::Joined) => Count::Joins,
            Event::Get(Got::Fallback) => Count::Fallbacks,
            Event::Get(Got::Miss | Got::Fenced | Got::Unavailable) => Count::Misses,
            Event::Get(Got::Refresh) => Count::Refreshes,
            Event::Get(Got::Audit) => Count::Audits,
            Event::Get(Got::Bypass) => Count::Bypasses,
            Event::Load(Loaded::Error) => Count::LoadErrors,
            Event::Set => Count::Fills,
            Event::Refused(_) => Count::RefusedFills,
            Event::Load(_) | Event::Fence { .. } | Event::Evict(_) => return,
        };
        self.counts.add(count as usize, 1);
    }

    pub fn waited(&self) {
        self.counts.add(Count::LeaseWaits as usize, 1);
    }

    pub fn load_began(&self) {
        self.counts.add(Count::LoadsBegun as usize, 1);
    }

    pub fn load_ended(&self, took: Duration) {
        let micros = took.as_micros() as u64;
        let bucket = LATENCY_BOUNDS.partition_point(|bound| bound * 1000 < micros);
        self.counts.add(Count::FirstLatency as usize + bucket, 1);
        self.counts.add(Count::LoadMicros as usize, micros);
    }

    pub(super) fn snapshot(&self) -> TemplateStats {
        let total = |count: Count| self.counts.total(count as usize);
        let latencies: [u64; BUCKETS] =
            std::array::from_fn(|bucket| self.counts.total(Count::FirstLatency as usize + bucket));
        let at_most = |buckets: usize| latencies[..buckets].iter().sum();
        let bucket = |(index, &bound)| (Duration::from_millis(bound), at_most(index + 1));
        TemplateStats {
            near_hits: total(Count::NearHits),
            hits: total(Count::Hits),
            joins: total(Count::Joins),
            misses: total(Count::Misses),
            bypasses: total(Count::Bypasses),
            refreshes: total(Count::Refreshes),
            fallbacks: total(Count::Fallbacks),
            load_latency: LATENCY_BOUNDS.iter().enumerate().map(bucket).collect(),
            loads: at_most(BUCKETS),
            load_errors: total(Count::LoadErrors),
            load_time: Duration::from_micros(total(Count::LoadMicros)),
            loading: total(Count::LoadsBegun).saturating_sub(at_most(BUCKETS)),
            lease_waits: total(Count::LeaseWaits),
            fills: total(Count::Fills),
            refused_fills: total(Count::RefusedFills),
            audits: total(Count::Audits),
            audit_mismatches: self.audit_mismatches.load(Relaxed),
        }
    }
}
