//! Which fills are under way that their callers do not wait for.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::few::{Few, few};
use crate::namespace::hash_of;

/// Past this many bytes, callers wait for their fills.
const MOST_BYTES: usize = 8 << 20;
/// What one key's fill costs beyond its value.
const OVERHEAD: usize = 1024;

/// The hashes of backend keys.
type Hashes = Few<u64>;

/// Aligned, so that fills do not slow the hits that read its neighbours.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct QueuedFills {
    state: Mutex<State>,
    /// Spares readers the lock while there are none.
    any: AtomicBool,
    ended: Notify,
}

#[derive(Default)]
struct State {
    keys: HashSet<u64>,
    bytes: usize,
    is_awaited: bool,
}

/// One call's fill, to be given to [`QueuedFills::end`].
pub(super) struct Listed {
    keys: Hashes,
    bytes: usize,
}

impl QueuedFills {
    /// `None` if the caller is to wait for its fill.
    pub(super) fn begin<'n>(
        &self,
        names: impl Iterator<Item = &'n [u8]>,
        value_bytes: usize,
    ) -> Option<Listed> {
        // Elsewhere the runtime may stop when the caller returns, and leave the lease unfilled.
        tokio::task::try_id()?;
        (Handle::try_current().ok()?.runtime_flavor() == RuntimeFlavor::MultiThread)
            .then_some(())?;

        let keys = few(names.map(hash_of));
        let bytes = value_bytes + keys.len() * OVERHEAD;
        let mut state = self.state.lock();
        if state.bytes + bytes > MOST_BYTES || keys.iter().any(|key| state.keys.contains(key)) {
            return None;
        }
        state.bytes += bytes;
        state.keys.extend(&keys);
        self.any.store(true, SeqCst);
        Some(Listed { keys, bytes })
    }

    pub(super) fn end(&self, fill: &Listed) {
        let mut state = self.state.lock();
        state.bytes -= fill.bytes;
        for key in &fill.keys {
            state.keys.remove(key);
        }
        if state.keys.is_empty() {
            self.any.store(false, SeqCst);
        }
        if std::mem::take(&mut state.is_awaited) {
            drop(state);
            self.ended.notify_waiters();
        }
    }

    /// Those of `names` that have a fill under way.
    #[inline]
    pub fn of<'n>(&self, names: impl Iterator<Item = &'n [u8]>) -> Hashes {
        if !self.any.load(SeqCst) {
            return Hashes::new();
        }
        let state = self.state.lock();
        let is_listed = |key: &u64| state.keys.contains(key);
        few(names.map(hash_of).filter(is_listed))
    }

    pub fn all(&self) -> Hashes {
        self.state.lock().keys.iter().copied().collect()
    }

    /// Gives up after `limit`, since a fill's runtime may be blocked.
    pub async fn wait(&self, mut keys: Hashes, limit: Duration) {
        let mut have_ended = || {
            let mut state = self.state.lock();
            keys.retain(|key| state.keys.contains(key));
            state.is_awaited |= !keys.is_empty();
            keys.is_empty()
        };
        let all = async {
            while let ended = self.ended.notified()
                && !have_ended()
            {
                ended.await;
            }
        };
        _ = timeout(limit, all).await;
    }
}
