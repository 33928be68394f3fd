//! The near cache's map, bounded in bytes by the CLOCK algorithm.
//!
//! A hit writes to no shared memory, not even a lock's reader count, so threads on one hot key do
//! not slow each other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use papaya::Guard;
use parking_lot::Mutex;

use super::Item;

/// What one item costs beyond its key and value.
const OVERHEAD: u64 = 256;
/// How many items each insert checks for being dead, so that dead ones do not wait for a full map.
const SWEEP: usize = 2;
/// Removed items are freed in batches, but not once they weigh this much.
const FREE_AT_ONCE: u64 = 64 << 10;

pub(super) struct Store {
    map: papaya::HashMap<Arc<str>, Slot, foldhash::fast::RandomState>,
    /// Held for every change to the map.
    clock: Mutex<Clock>,
    capacity: u64,
}

struct Slot {
    item: Item,
    weight: u64,
    serial: u64,
}

#[derive(Default)]
struct Clock {
    /// Oldest first. A serial that the map no longer has marks an item that is gone.
    ring: VecDeque<(Arc<str>, u64)>,
    weight: u64,
    serials: u64,
}

#[inline]
pub(super) fn mark_used(item: &Item) {
    if !item.used.load(Relaxed) {
        item.used.store(true, Relaxed);
    }
}

impl Store {
    pub fn new(capacity: u64) -> Self {
        Self {
            map: papaya::HashMap::default(),
            clock: Mutex::default(),
            capacity,
        }
    }

    #[inline]
    pub fn with<T>(&self, key: &str, read: impl FnOnce(&Item) -> Option<T>) -> Option<T> {
        read(&self.map.get(key, &self.map.guard())?.item)
    }

    pub fn remove(&self, key: &str) {
        let guard = self.map.guard();
        self.take(&mut self.clock.lock(), key, &guard);
    }

    /// Inserts unless `still_wanted`, asked under the same lock as [`Self::remove`], says no.
    pub fn insert_if(
        &self,
        still_wanted: impl FnOnce() -> bool,
        (key, item, weight): (&str, Item, u64),
        is_alive: impl Fn(&Item) -> bool,
    ) {
        let weight = weight + OVERHEAD;
        // One value may not push out most of the others.
        if weight > self.capacity / 4 {
            return;
        }
        let guard = self.map.guard();
        let mut clock = self.clock.lock();
        if !still_wanted() {
            return;
        }
        self.take(&mut clock, key, &guard);
        clock.weight += weight;
        self.make_room(&mut clock, is_alive, &guard);
        clock.serials += 1;
        let (key, serial) = (Arc::<str>::from(key), clock.serials);
        clock.ring.push_back((key.clone(), serial));
        let slot = Slot {
            item,
            weight,
            serial,
        };
        self.map.insert(key, slot, &guard);
    }

    fn make_room(&self, clock: &mut Clock, is_alive: impl Fn(&Item) -> bool, guard: &impl Guard) {
        // Readers mark items again while the hand turns, so only its first lap spares them.
        let lap = clock.ring.len();
        for visited in 0.. {
            let full = clock.weight > self.capacity;
            if !full && visited >= SWEEP {
                return;
            }
            let Some((key, serial)) = clock.ring.pop_front() else {
                return;
            };
            let Some(slot) = self.map.get(&key, guard).filter(|s| s.serial == serial) else {
                continue;
            };
            let spared = !full || (visited < lap && slot.item.used.swap(false, Relaxed));
            if spared && is_alive(&slot.item) {
                clock.ring.push_back((key, serial));
            } else {
                self.take(clock, &key, guard);
            }
        }
    }

    fn take(&self, clock: &mut Clock, key: &str, guard: &impl Guard) {
        if let Some(slot) = self.map.remove(key, guard) {
            clock.weight -= slot.weight;
            if slot.weight >= FREE_AT_ONCE {
                guard.flush();
            }
        }
    }
}
