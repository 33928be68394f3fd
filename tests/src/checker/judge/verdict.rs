//! What the judge found.

use std::fmt;
use std::time::Duration;

use crate::history::{Gauges, Outcome, Time};

/// How far the judge has got, which the nemesis and the end of the run go by.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub checked_until: Time,
    /// Rows returned by cached functions: a batch or a list counts each of its rows.
    pub reads: u64,
    pub last_stale_read: Time,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub progress: Progress,
    pub loads: u64,
    pub writes: u64,
    pub interrupted_writes: u64,
    /// Statements that landed after their writer's fence had ended.
    pub late_statements: u64,
    pub faults: u64,
    /// Inside the admitted windows too.
    pub stale_reads: u64,
    pub longest_staleness: Duration,
    /// Old rows that came straight from a lagging database replica, not from the cache.
    pub answered_by_replica: u64,
    pub slowest_read: Duration,
    /// By promise.
    pub violations: [u64; 4],
    pub timelines: Vec<String>,
    /// For each admitted window, the time from the end of its fault to its last stale read.
    pub convergence: Vec<Duration>,
    /// Of the first instance, which is never killed.
    pub gauges: Vec<(Duration, Gauges)>,
}

impl Verdict {
    pub fn kept_promises(&self) -> bool {
        self.violations == [0; 4]
    }

    /// The share of rows read that were not loaded from the database, in percent.
    pub fn hit_rate(&self) -> f64 {
        let reads = self.progress.reads;
        100.0 * reads.saturating_sub(self.loads) as f64 / reads.max(1) as f64
    }

    pub(super) fn count_write(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Returned(_) => self.writes += 1,
            Outcome::Interrupted | Outcome::StillRunning => self.interrupted_writes += 1,
            Outcome::RolledBack => {}
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for timeline in &self.timelines {
            writeln!(f, "{timeline}")?;
        }
        writeln!(f, "reads: {}", self.progress.reads)?;
        writeln!(f, "writes: {}", self.writes)?;
        writeln!(f, "interrupted writes: {}", self.interrupted_writes)?;
        writeln!(f, "late statements: {}", self.late_statements)?;
        writeln!(f, "faults: {}", self.faults)?;
        writeln!(f, "hit rate: {:.1}%", self.hit_rate())?;
        writeln!(f, "slowest read: {:.1?}", self.slowest_read)?;
        writeln!(f, "stale reads: {}", self.stale_reads)?;
        writeln!(f, "longest staleness: {:.1?}", self.longest_staleness)?;
        if self.answered_by_replica > 0 {
            writeln!(
                f,
                "old rows straight from the replica: {}",
                self.answered_by_replica
            )?;
        }
        if let Some((_, gauges)) = self.gauges.last() {
            for (kind, hits) in [
                ("near", gauges.near_hits),
                ("nested", gauges.nested_hits),
                ("joined", gauges.joined_hits),
            ] {
                writeln!(f, "{kind} hits of the first instance: {hits}")?;
            }
        }
        let mut times = self.convergence.clone();
        times.sort();
        if let Some(longest) = times.last() {
            let median = times[times.len() / 2];
            writeln!(
                f,
                "time to converge: median {median:.1?}, longest {longest:.1?}"
            )?;
        }
        for (promise, count) in (1..).zip(self.violations) {
            writeln!(f, "violations of promise {promise}: {count}")?;
        }
        Ok(())
    }
}
