//! Logs and counts each loss of many entries at once: a clear, or a server's new era.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Observer;
use super::counters::Labelled;
use crate::backend::{EraChange, Monitor, Repair};

const AFTER_FAILOVER: &str = "(failover)";

/// Each cause's label, and its explanation in the log.
fn describe(cause: EraChange) -> (&'static str, &'static str) {
    match cause {
        EraChange::Restart => ("restart", "it restarted"),
        EraChange::Failover => ("failover", "it was promoted"),
        EraChange::ReplicationId => (
            "replication_id",
            "it took a new replication id, as it does for a first replica or `redis-cli --rdb`, \
             and again when repl-backlog-ttl has passed",
        ),
        EraChange::Resharding => ("resharding", "it took over slots of another primary"),
        EraChange::BehindProxy => ("behind_proxy", "a shard behind it was replaced"),
    }
}

pub(super) struct Losses {
    pub clears: Labelled<AtomicU64>,
    pub era_changes: Labelled<AtomicU64>,
}

impl Losses {
    /// Each known cause starts at zero, since an alert must see a counter before it rises.
    pub fn new() -> Self {
        use EraChange::{BehindProxy, Failover, ReplicationId, Resharding, Restart};
        let (clears, era_changes) = (Labelled::default(), Labelled::default());
        clears.of(AFTER_FAILOVER);
        for cause in [Restart, Failover, ReplicationId, Resharding, BehindProxy] {
            era_changes.of(describe(cause).0);
        }
        Self {
            clears,
            era_changes,
        }
    }
}

impl Observer {
    /// `cause` is the origin of the eviction.
    pub(super) fn cleared(&self, cause: &'static str, server: Option<&str>) {
        (self.losses.clears).of(cause).fetch_add(1, Relaxed);
        tracing::info!(
            target: "cachekit",
            namespace = &*self.namespace,
            instance = %self.instance,
            cause,
            server,
            "the namespace was cleared",
        );
    }
}

impl Monitor for Observer {
    fn era_changed(&self, server: &str, cause: EraChange) {
        let (cause, why) = describe(cause);
        (self.losses.era_changes).of(cause).fetch_add(1, Relaxed);
        tracing::warn!(
            target: "cachekit",
            namespace = &*self.namespace,
            instance = %self.instance,
            cause,
            server,
            "a server's entries are misses in its new era: {why}",
        );
    }

    fn repaired(&self, server: &str, repair: &Repair) {
        if repair.clears(&self.namespace) {
            self.cleared(AFTER_FAILOVER, Some(server));
        }
    }
}
