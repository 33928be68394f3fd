//! Finds a forgotten eviction in a user's test.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Observer;

/// The first ones are enough to act on.
const MOST_REPORTED: usize = 100;

#[derive(Debug, Default)]
pub(super) struct HitChecks {
    open: AtomicUsize,
    stale: Mutex<Vec<String>>,
}

impl HitChecks {
    pub fn found(&self, key: &str, reader: &str) {
        let mut stale = self.stale.lock();
        if self.open.load(Relaxed) > 0 && stale.len() < MOST_REPORTED {
            stale.push(format!("  {key}, read by `{reader}`"));
        }
    }
}

/// While it lives, every hit also runs its function. From
/// [`Cache::check_hits`](crate::Cache::check_hits).
///
/// # Panics
///
/// When it is dropped, if any hit differed from its function's result.
#[derive(Debug)]
#[must_use = "hits are checked only until this is dropped: write `let _check = …`"]
pub struct HitCheck(Arc<HitChecks>);

impl Observer {
    pub fn check_hits(&self) -> HitCheck {
        self.hit_checks.open.fetch_add(1, Relaxed);
        HitCheck(self.hit_checks.clone())
    }

    #[inline]
    pub fn checks_hits(&self) -> bool {
        self.hit_checks.open.load(Relaxed) > 0
    }
}

impl Drop for HitCheck {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
        let stale = std::mem::take(&mut *self.0.stale.lock());
        assert!(
            stale.is_empty() || std::thread::panicking(),
            "these cached values were stale, so some write does not evict what they were built \
             from (if that is intended, as with `untracked`, give the reader `audit = false`):\n{}",
            stale.join("\n")
        );
    }
}
