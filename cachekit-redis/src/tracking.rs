//! What the near caches are told: which keys changed, and up to when all changes are known.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cachekit::backend::Watcher;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};
use tokio::sync::watch;
use tokio::time::Instant;

type Watchers = Vec<Arc<dyn Watcher>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId(u64);

/// How far one connection's reports are known to be complete.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    /// It has been read from, and its server reports nothing.
    Untracked,
    Until(Instant),
    /// No near cache holds anything that was read from it.
    Unread,
}

#[derive(Default)]
pub(crate) struct Tracking {
    is_wanted: AtomicBool,
    watchers: watch::Sender<Watchers>,
    connections: Mutex<BTreeMap<ConnectionId, Progress>>,
    next_id: AtomicU64,
    /// When a watcher asks one connection for a confirmation, this tells all the others.
    demand: watch::Sender<()>,
}

impl Tracking {
    pub fn add_watcher(&self, watcher: Arc<dyn Watcher>) {
        self.watchers.send_modify(|all| {
            all.retain(|watcher| !watcher.is_closed());
            all.push(watcher);
        });
        self.is_wanted.store(true, Ordering::Release);
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Ordering::Acquire)
    }

    pub fn add_connection(&self) -> ConnectionId {
        let id = ConnectionId(self.next_id.fetch_add(1, Ordering::Relaxed));
        self.connections.lock().insert(id, Progress::Unread);
        id
    }

    /// From now on, confirmations wait for this connection. It has no earlier change to report.
    pub fn begin_reads(&self, id: ConnectionId, is_tracked: bool) {
        if let Some(progress) = self.connections.lock().get_mut(&id) {
            *progress = match is_tracked {
                true => Progress::Until(Instant::now()),
                false => Progress::Untracked,
            };
        }
    }

    /// The connection has answered a request that was sent at or after `sent`.
    pub fn answered(&self, id: ConnectionId, sent: Instant) {
        let mut connections = self.connections.lock();
        let Some(progress) = connections.get_mut(&id) else {
            return;
        };
        *progress = Progress::Until(sent).max(*progress);
        let slowest = connections.values().copied().min();
        // Still under the lock, so that watchers never hear an older time after a newer one.
        if let Some(Progress::Until(until)) = slowest {
            self.each(|watcher| watcher.confirm(until));
        }
    }

    pub fn remove_connection(&self, id: ConnectionId) {
        let mut connections = self.connections.lock();
        // Under the lock, so that the reset precedes any confirmation without this connection.
        if connections.remove(&id) != Some(Progress::Unread) {
            self.reset();
        }
    }

    pub fn reset(&self) {
        self.each(|watcher| watcher.reset());
    }

    /// Called by a connection's driver, before it hands out any reply that came after `push`.
    pub fn deliver(&self, push: &PushInfo) {
        if push.kind != PushKind::Invalidate {
            return;
        }
        // A flush comes with no keys.
        let Some(Value::Array(keys)) = push.data.first() else {
            return self.reset();
        };
        self.each(|watcher| {
            for key in keys {
                match key {
                    Value::BulkString(key) => watcher.changed(key),
                    _ => watcher.reset(),
                }
            }
        });
    }

    pub fn demand(&self) -> Demand<'_> {
        Demand {
            tracking: self,
            watchers: self.watchers.subscribe(),
            relayed: self.demand.subscribe(),
        }
    }

    fn each(&self, tell: impl Fn(&dyn Watcher)) {
        for watcher in self.watchers.borrow().iter() {
            tell(&**watcher);
        }
    }
}

/// Lets one connection wait until a watcher wants a confirmation.
pub(crate) struct Demand<'a> {
    tracking: &'a Tracking,
    watchers: watch::Receiver<Watchers>,
    relayed: watch::Receiver<()>,
}

impl Demand<'_> {
    pub async fn next(&mut self) {
        loop {
            let watchers = self.watchers.borrow_and_update().clone();
            let wanted = watchers.iter().map(|watcher| watcher.wants_confirmation());
            let mut wanted: FuturesUnordered<_> = wanted.collect();
            tokio::select! {
                biased;
                Some(()) = wanted.next() => {
                    self.tracking.demand.send_replace(());
                    return self.relayed.mark_unchanged();
                }
                _ = self.relayed.changed() => return,
                _ = self.watchers.changed() => {}
            }
        }
    }
}
