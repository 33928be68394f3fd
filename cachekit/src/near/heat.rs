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
/// Sizes are counted in units of this many bytes.
const UNIT: u64 = 64;
const BYTES_FOR_EACH_PLACE: u64 = 512;

/// Counts hits in a fixed table. An error here changes only what is held.
pub(super) struct Heat {
    places: Box<[AtomicU64]>,
    /// The size of all hits so far.
    read: AtomicU64,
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
            reach: (capacity / UNIT).min(1 << 30) as u32,
        }
    }

    /// Counts a hit on the value that was `written` then, and says whether `entry`, a hash, is hot.
    pub fn count(&self, entry: u64, (written, age): (Millis, Duration), weight: u64) -> bool {
        let place = &self.places[entry as usize % self.places.len()];
        let last = Count::unpack(place.load(Relaxed));
        let mut this = Count {
            entry: (entry >> 48) as u16,
            value: written as u8,
            points: 1,
            at: self.read.fetch_add(weight / UNIT, Relaxed) as u32,
        };
        let distance = this.at.abs_diff(last.at);
        let is_recent = last.points > 0 && distance <= self.reach;
        if is_recent && last.entry != this.entry && fastrand::u8(..TAKEOVER_ODDS) != 0 {
            return false;
        }
        if is_recent && (last.entry, last.value) == (this.entry, this.value) {
            let is_soon = distance <= self.reach / SOON_DIVISOR;
            this.points = HOT.min(last.points + 1 + u8::from(is_soon));
        }
        place.store(this.pack(), Relaxed);
        this.points == HOT && age >= LEAST_AGE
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

    const CAPACITY: u64 = 64 << 20;

    /// How many hits make the value hot, with `between` bytes of other hits after each.
    fn hits_until_hot(between: u64) -> Option<u32> {
        let heat = Heat::new(CAPACITY);
        (1..100).find(|_| {
            heat.count(2, (0, LEAST_AGE), between);
            heat.count(1, (0, LEAST_AGE), 512)
        })
    }

    #[test]
    fn hits_that_are_far_apart_count_for_less() {
        let gaps = [0, CAPACITY / 2, CAPACITY * 2];
        assert_eq!(gaps.map(hits_until_hot), [Some(3), Some(4), None]);
    }
}
