//! The evictions of the changes that have been read and not yet sent.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use cachekit::{Eviction, Key, Version};
use tokio::time::Instant;

use crate::rule::{Row, Rule};

/// The most keys of one transaction that are remembered, which bounds memory.
const MAX_REPEATED: usize = 50_000;

/// Names change data capture in the cache's statistics and logs.
const ORIGIN: &str = "(cdc)";

#[derive(Default)]
pub(crate) struct Batch {
    keys: HashMap<Key, Option<Version>>,
    tags: HashSet<Key>,
    /// Why the whole namespace must go, if it must.
    clear: Option<String>,
    oldest_commit: Option<Instant>,
}

impl Batch {
    /// Adds an insert (only `new`), an update (both) or a delete (only `old`).
    pub fn add_change(&mut self, rule: &Rule, old: Option<&Row>, new: Option<&Row>) {
        let version = match new {
            Some(new) => new.version,
            None => {
                (old.and_then(|old| old.version)).map(|last| last.get().saturating_add(1).into())
            }
        };
        let moved_from = old.filter(|old| new.is_none_or(|new| new.cells != old.cells));
        for row in moved_from.into_iter().chain(new) {
            if self.add_row(rule, row, version).is_none() {
                let table = &rule.table;
                self.clear(|| {
                    format!(
                        "a change to {table} lacks a value for its keys, or has too many spellings"
                    )
                });
            }
        }
    }

    fn add_row(&mut self, rule: &Rule, row: &Row, version: Option<Version>) -> Option<()> {
        for template in &rule.keys {
            for key in template.keys_of(row)? {
                self.add_key(key, version);
            }
        }
        for template in &rule.tags {
            self.tags.extend(template.keys_of(row)?);
        }
        Some(())
    }

    fn add_key(&mut self, key: Key, version: Option<Version>) {
        let floor = self.keys.entry(key).or_default();
        *floor = version.max(*floor);
    }

    /// Asks for the whole namespace to be cleared, for a change whose keys cannot be known.
    pub fn clear(&mut self, reason: impl FnOnce() -> String) {
        self.clear.get_or_insert_with(reason);
    }

    pub fn reason_to_clear(&self) -> Option<&str> {
        self.clear.as_deref()
    }

    /// Notes that the change being read was committed `age` ago.
    pub fn note_age(&mut self, age: Duration) {
        let now = Instant::now();
        (self.oldest_commit).get_or_insert_with(|| now.checked_sub(age).unwrap_or(now));
    }

    pub fn oldest_commit(&self) -> Option<Instant> {
        self.oldest_commit
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.tags.is_empty() && self.clear.is_none()
    }

    pub fn size(&self) -> usize {
        self.keys.len() + self.tags.len()
    }

    fn merge(&mut self, other: Self) {
        for (key, version) in other.keys {
            self.add_key(key, version);
        }
        self.tags.extend(other.tags);
        self.clear = self.clear.take().or(other.clear);
    }

    /// Keys are evicted even with a clear, because a clear sets no version floors.
    pub fn evictions(&self) -> Vec<Eviction> {
        let mut by_version: HashMap<Option<Version>, Vec<Key>> = HashMap::new();
        for (key, version) in &self.keys {
            by_version.entry(*version).or_default().push(key.clone());
        }
        let keys = by_version.into_iter().map(|(version, keys)| {
            (version.into_iter()).fold(eviction().keys(keys), Eviction::version)
        });
        let tags = (!self.tags.is_empty())
            .then(|| self.tags.iter().cloned().fold(eviction(), Eviction::tag));
        let everything = self.clear.as_ref().map(|_| eviction().all());
        keys.chain(tags).chain(everything).collect()
    }
}

/// What has been evicted of a transaction that is still being read.
///
/// Between two parts, the load of a key in the first can copy the old value of a key in the
/// second. So at its end such a transaction is evicted again, as a whole.
#[derive(Default)]
pub(crate) struct EvictedParts {
    evicted: Batch,
    count: usize,
}

impl EvictedParts {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn add(&mut self, part: Batch) {
        self.count += usize::from(!part.is_empty());
        self.evicted.merge(part);
        if self.evicted.size() > MAX_REPEATED {
            self.evicted = Batch::default();
            let reason = || format!("a transaction changed more than {MAX_REPEATED} keys");
            self.evicted.clear(reason);
        }
    }

    /// Adds to the transaction's `last` part whatever must be evicted again.
    pub fn repeat_in(self, last: &mut Batch) {
        if self.count + usize::from(!last.is_empty()) > 1 {
            last.merge(self.evicted);
        }
    }
}

pub(crate) fn eviction() -> Eviction {
    Eviction::new().origin(ORIGIN)
}

#[cfg(test)]
mod tests {
    use cachekit::key;

    use super::*;

    /// The last eviction of a transaction that came in parts of these sizes.
    fn ending(earlier: &[usize], last: usize) -> Batch {
        let mut ids = 0_u32..;
        let mut part = |size| Batch {
            tags: ids.by_ref().take(size).map(|id| key!("tag:{id}")).collect(),
            ..Batch::default()
        };
        let mut parts = EvictedParts::default();
        for size in earlier {
            parts.add(part(*size));
            assert!(parts.evicted.size() <= MAX_REPEATED);
        }
        let mut last = part(last);
        parts.repeat_in(&mut last);
        last
    }

    #[test]
    fn a_transaction_in_several_parts_is_evicted_again_and_a_huge_one_clears() {
        assert!(ending(&[3, 0], 0).is_empty());
        assert_eq!(ending(&[3], 2).size(), 5);
        assert_eq!(ending(&[3, 2], 0).size(), 5);
        assert!(ending(&[MAX_REPEATED], 1).reason_to_clear().is_none());
        assert!(ending(&[MAX_REPEATED, 1], 0).reason_to_clear().is_some());
    }
}
