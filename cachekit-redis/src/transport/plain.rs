//! What leases and fills need in order to go around the full script: the two records that they
//! write, and whether that is worth trying. docs/formats.md describes the records.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::BufMut;
use cachekit::backend::{Generation, Lease, Millis, Token};

use super::Transport;

/// A lease's deadline comes from the estimate of the server's clock, so it may be this much early.
const CLOCK_ERROR: Duration = Duration::from_millis(10);
/// Beside these, that error is small and the times fit their fields.
pub(super) const TIMES: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(1 << 30);
/// A failure cost a second round trip, so this many steps of its kind then go to the script.
const SKIPPED_AFTER_FAILURE: usize = 16;

pub(super) const LEASE_LEN: usize = 38;
/// Where a record with a lease has its token.
pub(super) const TOKEN: Range<usize> = 16..32;

pub(crate) struct Plain {
    leases_to_skip: AtomicUsize,
    fills_to_skip: AtomicUsize,
    /// That of the latest lease. A fill does not say its lease's deadline, so that is guessed.
    term: AtomicU64,
    has_ifeq: AtomicBool,
}

impl Plain {
    pub(super) fn new() -> Self {
        Self {
            // The first lease loads the script, so that no large fill is sent twice for want of it.
            leases_to_skip: AtomicUsize::new(1),
            fills_to_skip: AtomicUsize::new(0),
            term: AtomicU64::new(0),
            has_ifeq: AtomicBool::new(false),
        }
    }

    pub fn set_has_ifeq(&self, has_ifeq: bool) {
        self.has_ifeq.store(has_ifeq, Relaxed);
    }

    pub(super) fn has_ifeq(&self) -> bool {
        self.has_ifeq.load(Relaxed)
    }

    pub(super) fn may_lease(&self, term: Millis, transport: &Transport) -> bool {
        if self.term.load(Relaxed) != term {
            self.term.store(term, Relaxed);
        }
        !skips(&self.leases_to_skip) && knows_the_time(transport)
    }

    pub(super) fn may_fill(&self, transport: &Transport) -> bool {
        !skips(&self.fills_to_skip) && knows_the_time(transport)
    }

    pub(super) fn lease_failed(&self) {
        self.leases_to_skip.store(SKIPPED_AFTER_FAILURE, Relaxed);
    }

    pub(super) fn fill_failed(&self) {
        self.fills_to_skip.store(SKIPPED_AFTER_FAILURE, Relaxed);
    }

    pub(super) fn lease_of(&self, token: Token) -> Lease {
        lease_for(token, self.term.load(Relaxed))
    }
}

fn skips(left: &AtomicUsize) -> bool {
    (left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))).is_ok()
}

fn knows_the_time(transport: &Transport) -> bool {
    // With hidden shards, the clock that is known may be another shard's.
    !transport.is_sharded() && transport.clock.is_within(CLOCK_ERROR)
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
    let (written, unique) = (micros / 1000, micros & 0xFFFF_FFFF);
    let mut header = [0; 22];
    let mut rest = &mut header[..];
    rest.put_slice(&[0xC1, 2]);
    rest.put_u64(version);
    rest.put_uint(unique, 6);
    rest.put_uint(written, 6);
    let generation = Generation {
        began: written,
        serial: (unique + (version & 0xFFFF_FFFF) * 65537) % (1 << 48),
    };
    (header, generation)
}
