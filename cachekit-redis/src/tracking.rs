//! What the near caches are told: which keys changed, and up to when that news is complete.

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LinkId(u64);

/// How far one link's reports are known to be complete.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    /// It has been read from, and its server reports nothing.
    Untracked,
    Until(Instant),
    /// It has nothing to report.
    Unread,
}

#[derive(Default)]
pub(crate) struct Tracking {
    is_wanted: AtomicBool,
    watchers: watch::Sender<Watchers>,
    links: Mutex<Vec<(LinkId, Progress)>>,
    links_added: AtomicU64,
    /// Passes a watcher's wish for a confirmation from the link that heard it to all the others.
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

    pub fn add_link(&self) -> LinkId {
        let id = LinkId(self.links_added.fetch_add(1, Ordering::Relaxed));
        self.links.lock().push((id, Progress::Unread));
        id
    }

    /// From now on, confirmations wait for this link. What it reads later is newer than now.
    pub fn begin_reads(&self, id: LinkId, is_tracked: bool) {
        if let Some((_, progress)) = self.links.lock().iter_mut().find(|link| link.0 == id) {
            *progress = match is_tracked {
                true => Progress::Until(Instant::now()),
                false => Progress::Untracked,
            };
        }
    }

    /// The link has answered a request that was sent at or after `sent`.
    pub fn answered(&self, id: LinkId, sent: Instant) {
        let mut links = self.links.lock();
        let Some((_, progress)) = links.iter_mut().find(|link| link.0 == id) else {
            return;
        };
        *progress = Progress::Until(sent).max(*progress);
        let slowest = links.iter().map(|link| link.1).min();
        // Still under the lock, so that watchers never hear an older time after a newer one.
        if let Some(Progress::Until(until)) = slowest {
            self.each(|watcher| watcher.confirm(until));
        }
    }

    pub fn remove_link(&self, id: LinkId) {
        let mut links = self.links.lock();
        let index = links.iter().position(|link| link.0 == id);
        // Under the lock, so that no confirmation leaves this link out before the reset is done.
        if index.is_some_and(|index| links.swap_remove(index).1 != Progress::Unread) {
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

/// One link's view of the watchers' wishes for confirmations.
pub(crate) struct Demand<'a> {
    tracking: &'a Tracking,
    watchers: watch::Receiver<Watchers>,
    relayed: watch::Receiver<()>,
}

impl Demand<'_> {
    pub async fn next(&mut self) {
        loop {
            let watchers = self.watchers.borrow_and_update().clone();
            let wishes = watchers.iter().map(|watcher| watcher.wants_confirmation());
            let mut wishes: FuturesUnordered<_> = wishes.collect();
            tokio::select! {
                biased;
                Some(()) = wishes.next() => {
                    self.tracking.demand.send_replace(());
                    return self.relayed.mark_unchanged();
                }
                _ = self.relayed.changed() => return,
                _ = self.watchers.changed() => {}
            }
        }
    }
}
