//! What leases and fills need in order to go around the full script: the two records that they
//! write, and whether that is worth trying. docs/formats.md describes the records.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use bytes::BufMut;
use cachekit::backend::{Generation, Lease, Millis, Token};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Transport;

/// A lease's deadline comes from the estimate of the server's clock, so it may be this much early.
const CLOCK_ERROR: Duration = Duration::from_millis(10);
/// Beside these, that error is small and the times fit their fields.
pub(super) const TIMES: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(1 << 30);
/// A failure cost a second round trip, so at least this many leases then go to the script.
const SKIPPED_AFTER_FAILURE: usize = 16;
const MOST_SKIPPED: usize = 1024;
const LEASES_REMEMBERED: usize = 4096;

const LOW_HALF: u64 = 0xFFFF_FFFF;

pub(super) const LEASE_LEN: usize = 38;
/// Where a record with a lease has its token.
pub(super) const TOKEN: Range<usize> = 16..32;

pub(crate) struct Plain {
    leases_to_skip: AtomicUsize,
    /// Recent plain leases, each as a half of its token's hash and its term. The fill of any other
    /// lease goes to the script, since this connection's clock may be behind that lease.
    granted: LazyLock<Box<[AtomicU64]>>,
    has_ifeq: AtomicBool,
}

impl Plain {
    pub(super) fn new() -> Self {
        Self {
            // The first lease loads the script, so that no large fill is sent twice for want of it.
            leases_to_skip: AtomicUsize::new(1),
            granted: LazyLock::new(|| (0..LEASES_REMEMBERED).map(|_| AtomicU64::new(0)).collect()),
            has_ifeq: AtomicBool::new(false),
        }
    }

    pub fn set_has_ifeq(&self, has_ifeq: bool) {
        self.has_ifeq.store(has_ifeq, Relaxed);
    }

    pub(super) fn has_ifeq(&self) -> bool {
        self.has_ifeq.load(Relaxed)
    }

    pub(super) fn may_lease(&self, transport: &Transport) -> bool {
        let skip = |left: usize| left.checked_sub(1);
        // With hidden shards, the clock that is known may be another shard's.
        (self.leases_to_skip.fetch_update(Relaxed, Relaxed, skip)).is_err()
            && !transport.is_sharded()
            && transport.clock.is_within(CLOCK_ERROR)
    }

    pub(super) fn lease_failed(&self) {
        // Each lease that failed comes again, and must be among those that are skipped.
        let more = |left: usize| Some((left + 1).clamp(SKIPPED_AFTER_FAILURE, MOST_SKIPPED));
        _ = self.leases_to_skip.fetch_update(Relaxed, Relaxed, more);
    }

    pub(super) fn remember(&self, token: Token, term: Millis) {
        let (place, check) = self.place_of(token);
        place.store(check << 32 | term & LOW_HALF, Release);
    }

    /// Gives it only once, so that a fill which has failed goes to the script.
    pub(super) fn take_lease(&self, token: Token) -> Option<Lease> {
        let (place, check) = self.place_of(token);
        let take = |entry: u64| (entry != 0 && entry >> 32 == check).then_some(0);
        let entry = place.fetch_update(Acquire, Relaxed, take).ok()?;
        Some(lease_for(token, entry & LOW_HALF))
    }

    fn place_of(&self, Token { nonce, minted }: Token) -> (&AtomicU64, u64) {
        let hash = xxh3_64_with_seed(&nonce.to_ne_bytes(), minted);
        (&self.granted[hash as usize % LEASES_REMEMBERED], hash >> 32)
    }
}

pub(super) fn lease_for(token: Token, term: Millis) -> Lease {
    let deadline = token.minted / 1000 + term;
    Lease { token, deadline }
}

/// A record with that lease and no floor.
pub(super) fn lease_record(Lease { token, deadline }: Lease) -> [u8; LEASE_LEN] {
    let mut record = [0; LEASE_LEN];
    record[..2].copy_from_slice(&[0xC1, 1]);
    let mut rest = &mut record[TOKEN.start..];
    rest.put_u64(token.nonce);
    rest.put_u64(token.minted);
    rest.put_uint(deadline, 6);
    record
}

/// What precedes a value's body in a record with no floor, and the generation that it gives the key.
pub(super) fn value_header(version: u64, micros: u64) -> ([u8; 22], Generation) {
    let (written, unique) = (micros / 1000, micros & LOW_HALF);
    let mut header = [0; 22];
    let mut rest = &mut header[..];
    rest.put_slice(&[0xC1, 2]);
    rest.put_u64(version);
    rest.put_uint(unique, 6);
    rest.put_uint(written, 6);
    let generation = Generation {
        began: written,
        serial: (unique + (version & LOW_HALF) * 65537) % (1 << 48),
    };
    (header, generation)
}
