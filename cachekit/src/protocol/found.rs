//! A record as a reader found it, and its generation as entries store that.

use bytes::{Buf, Bytes};
use xxhash_rust::xxh3::xxh3_64;

use super::record::Record;
use super::step::{Generation, Millis, Reading};

/// A longer record is not fetched just to learn its generation.
pub(crate) const LARGE: usize = 1024;
/// How far a backend may misjudge its server's clock.
const CLOCK_DOUBT: Millis = 1000;

/// A key's generation as entries store it. The era is part of it, because a server that has gone
/// back in time may hold an old generation again.
pub(crate) fn generation_id(generation: Generation, era: u64) -> u64 {
    let words = [generation.began, generation.serial, era].map(u64::to_be_bytes);
    xxh3_64(words.as_flattened())
}

/// A key's record, and where and when it was read.
pub(crate) struct Found<B = Bytes> {
    pub record: Record<B>,
    pub now: Millis,
    pub era: u64,
    pub is_large: bool,
}

impl Found {
    pub fn new(reading: Reading) -> Self {
        Self::at(reading.bytes, reading.now, reading.era)
    }
}

impl<'r> Found<&'r [u8]> {
    /// Threads contend for the reference count of a reply's bytes, and this leaves it alone.
    pub fn borrowing(reading: &'r Reading) -> Self {
        Self::at(reading.bytes.as_deref(), reading.now, reading.era)
    }
}

impl<B: Buf + AsRef<[u8]>> Found<B> {
    fn at(bytes: Option<B>, now: Millis, era: u64) -> Self {
        Self {
            is_large: (bytes.as_ref()).is_some_and(|bytes| bytes.remaining() > LARGE),
            record: Record::at(bytes, now),
            now,
            era,
        }
    }

    pub fn generation(&self) -> Option<u64> {
        Some(generation_id(self.record.generation()?, self.era))
    }

    /// Like [`Self::generation`], but `None` if another value could yet be given the same. 0.1.0
    /// writes no serial, so its values differ only in their millisecond.
    pub fn lasting_generation(&self) -> Option<u64> {
        let began = self.record.generation()?.began;
        let may_repeat = self.record.is_from_first_release() && self.now < began + CLOCK_DOUBT;
        self.generation().filter(|_| !may_repeat)
    }
}
