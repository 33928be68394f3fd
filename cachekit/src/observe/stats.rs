//! A snapshot of a cache's counters.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Observer;

/// What one cache has done since it was built. From [`Cache::stats`](crate::Cache::stats).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Whether readers use the backend now. False during an outage and its grace.
    pub trusted: bool,
    /// Reads, by key template such as `product:{id}`.
    pub templates: BTreeMap<&'static str, TemplateStats>,
    /// Keys and tags evicted, by the function that evicted them.
    pub evictions: BTreeMap<&'static str, u64>,
    /// Evictions that the backend did not confirm at first.
    pub evictions_failed: u64,
    /// Evictions that wait for a retry, or for their double delete.
    pub evictions_pending: u64,
    /// Clears of the whole namespace, by the function that asked, or else `(by hand)`, `(outbox)`,
    /// `(cdc)`, `(overflow)` or `(failover)`.
    pub clears: BTreeMap<&'static str, u64>,
    /// The times that a server's entries all became misses, by cause: `restart`, `failover`,
    /// `replication_id`, `resharding` or `behind_proxy`.
    pub era_changes: BTreeMap<&'static str, u64>,
    /// How far the outbox relay on this cache is behind, if one has reported.
    pub outbox_lag: Option<Duration>,
    /// How far change data capture on this cache is behind, if it has reported.
    pub cdc_lag: Option<Duration>,
}

/// The reads of one key template. A batch counts once for each id, except in `loads`,
/// `load_time`, `load_latency` and `loading`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TemplateStats {
    /// Served from this process's memory.
    pub near_hits: u64,
    /// Served from the backend.
    pub hits: u64,
    /// Served by another caller's load.
    pub joins: u64,
    /// Found nothing usable: no entry, a writer's fence, or no backend.
    pub misses: u64,
    /// Went around the cache on purpose, as in a transaction.
    pub bypasses: u64,
    /// Found an entry and reloaded it ahead of its expiry.
    pub refreshes: u64,
    /// Served an earlier value because the function failed.
    pub fallbacks: u64,
    /// Runs of the function that have ended.
    pub loads: u64,
    /// Loads that returned an error.
    pub load_errors: u64,
    /// The time that all loads took together.
    pub load_time: Duration,
    /// For each bound, the number of loads that took no longer.
    pub load_latency: Vec<(Duration, u64)>,
    /// Runs of the function that are under way.
    pub loading: u64,
    /// Calls that waited for another caller's load.
    pub lease_waits: u64,
    /// Values stored.
    pub fills: u64,
    /// Values not stored: a write overtook the load, the version was old, the server was full, or it
    /// cannot be stored. A load under a fence or in an outage is not counted.
    pub refused_fills: u64,
    /// Hits that the audit checked.
    pub audits: u64,
    /// Audited entries that were stale.
    pub audit_mismatches: u64,
}

/// A task that evicts by following the database.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Follower {
    /// The outbox relay.
    Outbox,
    /// Change data capture.
    Cdc,
}

impl Observer {
    pub fn stats(&self, trusted: bool, evictions_pending: usize) -> Stats {
        let lags = *self.lags.lock();
        Stats {
            trusted,
            templates: self.templates.snapshot(|counters| counters.snapshot()),
            evictions: self.evictions.snapshot(|count| count.load(Relaxed)),
            evictions_failed: self.evictions_failed.load(Relaxed),
            evictions_pending: evictions_pending as u64,
            clears: self.losses.clears.snapshot(|count| count.load(Relaxed)),
            era_changes: (self.losses.era_changes).snapshot(|count| count.load(Relaxed)),
            outbox_lag: lags[Follower::Outbox as usize],
            cdc_lag: lags[Follower::Cdc as usize],
        }
    }

    pub fn set_lag(&self, follower: Follower, lag: Duration) {
        self.lags.lock()[follower as usize] = Some(lag);
    }
}
