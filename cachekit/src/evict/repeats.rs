//! Evicts again after a write whose outcome is unknown, since its statement may still land.
//!
//! Each interval is as long as the time since the writer ended. So a statement that lands that late
//! leaves the cache stale for no longer than that.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use super::Target;

/// The repeats go on until this long after the writer ended.
const LATEST_STATEMENT: Duration = Duration::from_secs(600);
/// Sooner repeats would cost a failed validation more hits than they are worth.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(64);
/// Past this many keys, clears of the namespace stand in for those that are due last.
const MOST_KEYS: usize = 250_000;

#[derive(Default)]
pub(super) struct Repeats {
    by_name: HashMap<Bytes, Repeat>,
    by_due: BTreeSet<(Instant, Bytes)>,
}

#[derive(Clone, Copy)]
struct Repeat {
    /// When the key's latest writer ended. Its repeats also serve every earlier writer.
    ended: Instant,
    due: Instant,
    origin: &'static str,
}

impl Repeats {
    /// The writer of `targets` has just ended, and the first repeat is due `after` from now.
    pub fn add(&mut self, targets: &[Target], after: Duration, namespace: &Bytes) {
        self.add_within(targets, after, namespace, MOST_KEYS);
    }

    fn add_within(&mut self, targets: &[Target], after: Duration, namespace: &Bytes, most: usize) {
        let ended = Instant::now();
        let due = ended + after.max(SHORTEST_INTERVAL);
        for &Target {
            ref name, origin, ..
        } in targets
        {
            self.merge(name.clone(), Repeat { ended, due, origin });
        }
        while self.by_name.len() > most {
            let last = self.by_due.iter().rfind(|(_, name)| name != namespace);
            let Some(repeat) = last.cloned().and_then(|(_, name)| self.remove(&name)) else {
                return;
            };
            self.merge(namespace.clone(), repeat);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.by_due.first().map(|(due, _)| *due)
    }

    /// Returns up to `most` keys that are due, and sets their next repeats.
    pub fn take_due(&mut self, most: usize) -> Vec<Target> {
        let (now, mut targets) = (Instant::now(), Vec::new());
        while targets.len() < most
            && let Some((_, name)) = self.by_due.first().filter(|(due, _)| *due <= now).cloned()
            && let Some(mut repeat) = self.remove(&name)
        {
            targets.push(Target::new(name.clone(), repeat.origin));
            let since = now - repeat.ended;
            if since < LATEST_STATEMENT {
                repeat.due = now + since.max(SHORTEST_INTERVAL);
                self.merge(name, repeat);
            }
        }
        targets
    }

    /// The keys whose latest writer ended less than `ago`.
    pub fn ended_within(&self, ago: Duration) -> Vec<Target> {
        let recent = self
            .by_name
            .iter()
            .filter(|(_, repeat)| repeat.ended.elapsed() < ago);
        recent
            .map(|(name, repeat)| Target::new(name.clone(), repeat.origin))
            .collect()
    }

    fn merge(&mut self, name: Bytes, mut repeat: Repeat) {
        if let Some(other) = self.remove(&name) {
            repeat.ended = repeat.ended.max(other.ended);
            repeat.due = repeat.due.min(other.due);
        }
        self.by_due.insert((repeat.due, name.clone()));
        self.by_name.insert(name, repeat);
    }

    fn remove(&mut self, name: &Bytes) -> Option<Repeat> {
        let (name, repeat) = self.by_name.remove_entry(name)?;
        self.by_due.remove(&(repeat.due, name));
        Some(repeat)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn past_the_limit_a_clear_takes_over_the_repeat_that_is_due_last() {
        let (mut repeats, namespace) = (Repeats::default(), Bytes::from("ns:#"));
        for (name, seconds) in [("a", 100), ("b", 50), ("c", 1), ("d", 1)] {
            let target = Target::new(name.into(), "test");
            repeats.add_within(&[target], Duration::from_secs(seconds), &namespace, 3);
        }
        let mut due_after = async |seconds| {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            Vec::from_iter(repeats.take_due(9).into_iter().map(|target| target.name))
        };
        assert_eq!(due_after(49).await, ["c", "d"]);
        assert_eq!(due_after(1).await, ["ns:#"]);
    }
}
