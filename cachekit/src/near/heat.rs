//! Which entries are read often enough, and written rarely enough, to be worth holding.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::backend::Millis;

/// A value with this many points is hot. Each hit gives one, or two if it soon follows another.
const HOT: u8 = 4;
/// Soon is within the [reach](Heat::reach) divided by this.
const SOON_DIVISOR: u32 = 8;
/// A value must have lasted this long, so that no writer keeps meeting holders of its key.
const LEAST_AGE: Duration = Duration::from_millis(10);
/// Another entry takes over a count at one in this many of its hits, so that two hot entries
/// which share a place do not keep each other cold.
const TAKEOVER_ODDS: u8 = 8;
/// While fewer than one hit in this many repeats a recent one, counting costs more than it finds.
/// Only one hit in as many is counted then.
const SAMPLING: u64 = 8;
const SAMPLED_FOR: Millis = 10_000;
/// Sizes are counted in units of this many bytes.
const UNIT: u64 = 64;
const BYTES_FOR_EACH_PLACE: u64 = 512;

/// Counts hits in a fixed table. An error here changes only what is held.
pub(super) struct Heat {
    places: Box<[AtomicU64]>,
    /// The size of all hits so far.
    read: AtomicU64,
    /// The size of those that repeated a recent one, since `read` last passed a multiple of `reach`.
    repeated: AtomicU64,
    sampled_until: AtomicU64,
    /// The near cache's capacity. A value that is read again only after more than this has been
    /// read would have been pushed out by then.
    reach: u32,
}

struct Count {
    entry: u16,
    value: u8,
    points: u8,
    /// [`Heat::read`] at the last hit.
    at: u32,
}

impl Heat {
    pub fn new(capacity: u64) -> Self {
        let places = (capacity / BYTES_FOR_EACH_PLACE).clamp(1 << 10, 1 << 20);
        Self {
            places: (0..places).map(|_| AtomicU64::new(0)).collect(),
            read: AtomicU64::new(0),
            repeated: AtomicU64::new(0),
            sampled_until: AtomicU64::new(0),
            reach: (capacity / UNIT).clamp(1, 1 << 30) as u32,
        }
    }

    /// Counts a hit on the value that was `written` then, and says whether `entry`, a hash, is hot.
    #[inline]
    pub fn count(
        &self,
        entry: impl FnOnce() -> u64,
        (written, age): (Millis, Duration),
        weight: u64,
    ) -> bool {
        let now = written.saturating_add(age.as_millis() as Millis);
        let stands_for = match now < self.sampled_until.load(Relaxed) {
            true if fastrand::u64(..SAMPLING) != 0 => return false,
            true => SAMPLING,
            false => 1,
        };
        let (entry, size) = (entry(), weight / UNIT * stands_for);
        let place = &self.places[entry as usize % self.places.len()];
        let last = Count::unpack(place.load(Relaxed));
        let mut this = Count {
            entry: (entry >> 48) as u16,
            value: written as u8,
            points: 1,
            at: self.advance(size, now),
        };
        let distance = this.at.abs_diff(last.at);
        let is_recent = last.points > 0 && distance <= self.reach;
        if is_recent && last.entry != this.entry && fastrand::u8(..TAKEOVER_ODDS) != 0 {
            return false;
        }
        if is_recent && (last.entry, last.value) == (this.entry, this.value) {
            // Both hits had to be picked.
            self.repeated.fetch_add(size * stands_for, Relaxed);
            let is_soon = distance <= self.reach / SOON_DIVISOR;
            this.points = HOT.min(last.points + 1 + u8::from(is_soon));
        }
        place.store(this.pack(), Relaxed);
        this.points == HOT && age >= LEAST_AGE
    }

    /// Returns how much had been read before.
    fn advance(&self, size: u64, now: Millis) -> u32 {
        let (before, reach) = (self.read.fetch_add(size, Relaxed), u64::from(self.reach));
        if before % reach + size >= reach {
            let are_rare = self.repeated.swap(0, Relaxed) < reach / SAMPLING;
            let until = if are_rare { now + SAMPLED_FOR } else { 0 };
            self.sampled_until.store(until, Relaxed);
        }
        before as u32
    }
}

impl Count {
    fn unpack(bits: u64) -> Self {
        Self {
            entry: (bits >> 48) as u16,
            value: (bits >> 40) as u8,
            points: (bits >> 32) as u8,
            at: bits as u32,
        }
    }

    fn pack(&self) -> u64 {
        u64::from(self.entry) << 48
            | u64::from(self.value) << 40
            | u64::from(self.points) << 32
            | u64::from(self.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRIES_THAT_FIT: u64 = 1000;

    fn hit(heat: &Heat, entry: u64, age: Duration) -> bool {
        heat.count(|| entry << 48 | entry, (0, age), 512)
    }

    /// With hits on `between` other entries after each.
    fn hits_until_hot(between: u64) -> Option<u32> {
        let heat = Heat::new(ENTRIES_THAT_FIT * 512);
        (1..100).find(|_| {
            (1..=between).for_each(|other| _ = hit(&heat, other % 1000 + 1, LEAST_AGE));
            hit(&heat, 0, LEAST_AGE)
        })
    }

    #[test]
    fn hits_that_are_far_apart_count_for_less() {
        let gaps = [0, ENTRIES_THAT_FIT / 2, ENTRIES_THAT_FIT * 2];
        assert_eq!(gaps.map(hits_until_hot), [Some(3), Some(4), None]);
    }

    #[test]
    fn a_scan_is_sampled_and_a_hot_entry_is_found_during_it_and_sooner_after_it() {
        fastrand::seed(1);
        let heat = Heat::new(ENTRIES_THAT_FIT * 512);
        let scan =
            |from: u64| (from..from + 5000).for_each(|it| _ = hit(&heat, 2 * it + 1, LEAST_AGE));
        let hits = |entry, age| (1..).find(|_| hit(&heat, entry, age)).unwrap();
        scan(0);
        assert!((4..200).contains(&hits(2, LEAST_AGE)));
        scan(5000);
        assert_eq!(hits(4, Duration::from_millis(2 * SAMPLED_FOR)), 3);
    }
}
