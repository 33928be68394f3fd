//! The near cache's map, bounded in bytes by the CLOCK algorithm.
//!
//! It is not quick_cache, whose every hit takes a shard's read lock and so makes threads on one hot
//! key slow each other. Here a hit writes to no shared memory.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, Hasher};
use std::sync::atomic::Ordering::Relaxed;

use papaya::Guard;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Item;

/// How many items each insert checks for being dead, so that dead ones do not wait for a full map.
const SWEEP: usize = 2;
/// Each thread frees removed items in batches of 32 or more. An item that weighs more than the
/// capacity divided by this is freed at once, so that the batches stay a small part of it.
const FREE_AT_ONCE_DIVISOR: u64 = 4096;

pub(super) struct Store {
    /// By the key's hash, so that the key itself can lie beside its item. Keys that collide
    /// replace each other.
    map: papaya::HashMap<u64, Slot, BuildHasherDefault<Prehashed>>,
    hasher: foldhash::fast::RandomState,
    /// Held for every change to the map.
    clock: Mutex<Clock>,
    capacity: u64,
}

/// In this order, so that a hit reads few cache lines.
#[repr(C)]
struct Slot {
    key: SmallVec<[u8; 48]>,
    item: Item,
    weight: u64,
    serial: u64,
}

#[derive(Default)]
struct Clock {
    /// Hashes and serials, oldest first. A serial that the map no longer has marks an item that is gone.
    ring: VecDeque<(u64, u64)>,
    weight: u64,
    serials: u64,
}

#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }

    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn write(&mut self, _: &[u8]) {}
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
            hasher: Default::default(),
            clock: Mutex::default(),
            capacity,
        }
    }

    /// `variant` is 0 for the entry at the key itself.
    #[inline]
    pub fn with<T>(
        &self,
        key: &str,
        variant: u64,
        read: impl FnOnce(&Item) -> Option<T>,
    ) -> Option<T> {
        let guard = self.map.guard();
        let slot = self.map.get(&(self.hash(key) ^ variant), &guard)?;
        (*slot.key == *key.as_bytes()).then(|| read(&slot.item))?
    }

    #[inline]
    fn hash(&self, key: &str) -> u64 {
        self.hasher.hash_one(key)
    }

    pub fn remove_if(&self, is_unwanted: impl Fn(&Item) -> bool) {
        let (guard, mut clock) = (self.map.guard(), self.clock.lock());
        for (hash, slot) in self.map.iter(&guard) {
            if is_unwanted(&slot.item) {
                self.take(&mut clock, *hash, &guard);
            }
        }
    }

    pub fn clear(&self) {
        let (guard, mut clock) = (self.map.guard(), self.clock.lock());
        self.map.clear(&guard);
        *clock = Clock::default();
        guard.flush();
    }

    /// One value may not push out most of the others.
    pub fn has_room_for(&self, weight: u64) -> bool {
        weight <= self.capacity / 4
    }

    pub fn insert(
        &self,
        (key, variant, item, weight): (&str, u64, Item, u64),
        is_alive: impl Fn(&Item) -> bool,
    ) {
        let (hash, guard) = (self.hash(key) ^ variant, self.map.guard());
        let mut clock = self.clock.lock();
        self.take(&mut clock, hash, &guard);
        clock.weight += weight;
        self.make_room(&mut clock, is_alive, &guard);
        clock.serials += 1;
        let serial = clock.serials;
        clock.ring.push_back((hash, serial));
        let slot = Slot {
            key: key.as_bytes().into(),
            item,
            weight,
            serial,
        };
        // Left alone, the map grows only when it is nearly full, and its searches are long by then.
        self.map.reserve(self.map.len(), &guard);
        self.map.insert(hash, slot, &guard);
    }

    fn make_room(&self, clock: &mut Clock, is_alive: impl Fn(&Item) -> bool, guard: &impl Guard) {
        // Readers mark items again during the sweep, so only its first lap spares them.
        let lap = clock.ring.len();
        for visited in 0.. {
            let full = clock.weight > self.capacity;
            if !full && visited >= SWEEP {
                return;
            }
            let Some((hash, serial)) = clock.ring.pop_front() else {
                return;
            };
            let Some(slot) = self.map.get(&hash, guard).filter(|s| s.serial == serial) else {
                continue;
            };
            let spared = !full || (visited < lap && slot.item.used.swap(false, Relaxed));
            if spared && is_alive(&slot.item) {
                clock.ring.push_back((hash, serial));
            } else {
                self.take(clock, hash, guard);
            }
        }
    }

    fn take(&self, clock: &mut Clock, hash: u64, guard: &impl Guard) {
        if let Some(slot) = self.map.remove(&hash, guard) {
            clock.weight -= slot.weight;
            if slot.weight > self.capacity / FREE_AT_ONCE_DIVISOR {
                guard.flush();
            }
        }
    }
}
