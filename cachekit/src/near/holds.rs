//! The keys that the near cache's values rest on, and how far the backend knows of each.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::namespace::hash_of;
use crate::protocol::nonce;

/// The most keys that one update adds, or drops.
const BATCH: usize = 256;
/// No value is admitted while more keys than this wait to be sent.
const MOST_WAITING: usize = 50_000;
/// Holds that no value uses are looked for when their number has doubled, and grown by this many.
const SWEEP_SLACK: usize = 1024;

/// One generation of one key.
pub(super) struct Hold {
    pub name: Bytes,
    generation: u64,
    stage: AtomicU8,
}

const WAITING: u8 = 0;
const SENT: u8 = 1;
/// The backend had the key at this generation, and will report its next change.
const LIVE: u8 = 2;
const ENDED: u8 = 3;

/// The holds that one value rests on.
pub(super) struct Basis {
    holds: Box<[Arc<Hold>]>,
    /// [`Holds::ends`] when all of them were last seen live.
    checked_at: AtomicU64,
}

impl Basis {
    pub fn has_ended(&self) -> bool {
        self.holds
            .iter()
            .any(|hold| hold.stage.load(SeqCst) == ENDED)
    }
}

pub(super) struct Holds {
    /// Grows after a live hold has ended. While it stands still, a hit need look at no hold.
    ends: AtomicU64,
    /// Whether the backend keeps a table of holders, which must be told of each end.
    is_recorded: bool,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// This near cache's name in the backend's table. A reset takes a new one.
    holder: u64,
    sequence: u64,
    by_name: HashMap<Bytes, Arc<Hold>>,
    sweep_at: usize,
    waiting: Vec<Arc<Hold>>,
    dropped: Vec<u64>,
}

/// The next changes to send. If it is dropped, those that were not settled end.
pub(super) struct Batch<'a> {
    holds: &'a Holds,
    pub holder: u64,
    pub sequence: u64,
    pub dropped: Vec<u64>,
    pub added: Vec<Arc<Hold>>,
}

impl Holds {
    pub fn new(is_recorded: bool) -> Self {
        Self {
            ends: AtomicU64::new(1),
            is_recorded,
            table: Mutex::new(Table::new()),
        }
    }

    pub fn holder(&self) -> u64 {
        self.table.lock().holder
    }

    #[inline]
    pub fn are_live(&self, basis: &Basis) -> bool {
        let ends = self.ends.load(SeqCst);
        if basis.checked_at.load(SeqCst) != ends {
            if !(basis.holds.iter()).all(|hold| hold.stage.load(SeqCst) == LIVE) {
                return false;
            }
            basis.checked_at.store(ends, SeqCst);
        }
        true
    }

    /// Holds each key at its generation. `None` if one is held at another, or too many wait.
    pub fn hold(&self, keys: &[(Bytes, u64)]) -> Option<Basis> {
        let mut table = self.table.lock();
        if table.waiting.len() > MOST_WAITING {
            return None;
        }
        if table.by_name.len() > table.sweep_at {
            self.sweep(&mut table);
        }
        let holds = keys.iter().map(|(name, generation)| {
            let hold = table.get_or_add(name, *generation);
            (hold.generation == *generation).then_some(hold)
        });
        Some(Basis {
            holds: holds.collect::<Option<_>>()?,
            checked_at: AtomicU64::new(0),
        })
    }

    /// Returns whether the backend's table must be told.
    pub fn end(&self, name: &[u8]) -> bool {
        self.end_in(&mut self.table.lock(), name)
    }

    fn end_in(&self, table: &mut Table, name: &[u8]) -> bool {
        let Some(hold) = table.by_name.remove(name) else {
            return false;
        };
        let was_sent = hold.stage.swap(ENDED, SeqCst) != WAITING;
        self.ends.fetch_add(1, SeqCst);
        let must_tell = was_sent && self.is_recorded;
        table.dropped.extend(must_tell.then(|| hash_of(name)));
        must_tell
    }

    /// Ends every hold. Under its old name, the near cache soon counts as stopped.
    pub fn reset(&self) {
        let mut table = self.table.lock();
        for hold in mem::replace(&mut *table, Table::new()).by_name.values() {
            hold.stage.store(ENDED, SeqCst);
        }
        self.ends.fetch_add(1, SeqCst);
    }

    fn sweep(&self, table: &mut Table) {
        let unused = (table.by_name.values()).filter(|hold| Arc::strong_count(hold) == 1);
        for name in Vec::from_iter(unused.map(|hold| hold.name.clone())) {
            self.end_in(table, &name);
        }
        table.sweep_at = 2 * table.by_name.len() + SWEEP_SLACK;
    }

    pub fn has_changes(&self) -> bool {
        let table = self.table.lock();
        !table.waiting.is_empty() || !table.dropped.is_empty()
    }

    pub fn has_full_batch(&self) -> bool {
        let table = self.table.lock();
        table.waiting.len().max(table.dropped.len()) >= BATCH
    }

    pub fn next_batch(&self) -> Batch<'_> {
        let mut table = self.table.lock();
        let dropped = take_batch(&mut table.dropped);
        // A key that is held anew must not be sent before the end of its last hold.
        let mut added = match table.dropped.is_empty() {
            true => take_batch(&mut table.waiting),
            false => Vec::new(),
        };
        added.retain(|hold| hold.advance(WAITING, SENT));
        table.sequence += 1;
        Batch {
            holds: self,
            holder: table.holder,
            sequence: table.sequence,
            dropped,
            added,
        }
    }
}

fn take_batch<T>(queue: &mut Vec<T>) -> Vec<T> {
    queue.split_off(queue.len().saturating_sub(BATCH))
}

impl Table {
    fn new() -> Self {
        Self {
            holder: nonce(),
            ..Self::default()
        }
    }

    fn get_or_add(&mut self, name: &[u8], generation: u64) -> Arc<Hold> {
        if let Some(hold) = self.by_name.get(name) {
            return hold.clone();
        }
        let hold = Arc::new(Hold {
            // A copy, since the name may be a slice of a far larger buffer.
            name: Bytes::copy_from_slice(name),
            generation,
            stage: AtomicU8::new(WAITING),
        });
        self.by_name.insert(hold.name.clone(), hold.clone());
        self.waiting.push(hold.clone());
        hold
    }
}

impl Hold {
    fn advance(&self, from: u8, to: u8) -> bool {
        self.stage.compare_exchange(from, to, SeqCst, SeqCst) == Ok(from)
    }
}

impl Batch<'_> {
    /// Takes the generation at which the backend has begun to track each added key.
    pub fn settle(self, generations: impl Iterator<Item = Option<u64>>) {
        for (hold, generation) in self.added.iter().zip(generations) {
            if generation == Some(hold.generation) {
                hold.advance(SENT, LIVE);
            }
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let mut table = self.holds.table.lock();
        for hold in &self.added {
            if hold.stage.load(SeqCst) == SENT {
                self.holds.end_in(&mut table, &hold.name);
            }
        }
    }
}
