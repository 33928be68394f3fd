//! When the near cache may serve: for one window after each confirmation from the backend.
//!
//! A strict near cache also needs writers to wait for that window, so it keeps a record of it in
//! the backend. The record is stored as a key's floor: the longest window in use wins, and it
//! expires once no near cache renews it.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::backend::{Floor, Reading};
use crate::protocol::record::Record;
use crate::settings::{Freshness, LONGEST_WINDOW, NearCache};

/// Writers go on waiting for this long after the last strict near cache has gone.
const RECORD_LIFE: Duration = Duration::from_secs(20 * 60);

/// Nanoseconds since the near cache was made.
pub(super) type Nanos = u64;

pub(crate) struct Window {
    length: Nanos,
    is_strict: bool,
    origin: Instant,
    /// Values may be served until then. It follows from `known`.
    open_until: AtomicU64,
    /// The first hit after this asks for a new confirmation.
    ask_after: AtomicU64,
    pub(super) asking: Notify,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// Every change from before this has been reported.
    confirmed: Option<Nanos>,
    /// From when the record was read until it expires, unless it has changed since.
    recorded: Option<Range<Nanos>>,
    record_changes: u64,
}

/// Taken before the record is read. It shows whether the answer still holds.
pub(crate) struct RecordTicket {
    changes: u64,
    taken: Nanos,
}

impl Window {
    pub(super) fn new(settings: NearCache) -> Self {
        Self {
            length: nanos(settings.window),
            is_strict: settings.freshness == Freshness::Strict,
            origin: Instant::now(),
            open_until: AtomicU64::new(0),
            ask_after: AtomicU64::new(0),
            asking: Notify::new(),
            known: Mutex::default(),
        }
    }

    /// The time that writers must wait for this near cache.
    pub fn strict_length(&self) -> Option<Duration> {
        self.is_strict.then(|| Duration::from_nanos(self.length))
    }

    #[inline]
    pub(super) fn now_if_open(&self) -> Option<Nanos> {
        let now = self.time(Instant::now());
        if now >= self.ask_after.load(SeqCst) {
            self.ask(now);
        }
        (now < self.open_until.load(SeqCst)).then_some(now)
    }

    #[cold]
    fn ask(&self, now: Nanos) {
        self.ask_after.fetch_max(now + self.length / 2, SeqCst);
        self.asking.notify_one();
    }

    pub(super) fn confirm(&self, asked: Instant) {
        let asked = self.time(asked);
        self.ask_after.fetch_max(asked + self.length / 2, SeqCst);
        self.learn(|known| known.confirmed = known.confirmed.max(Some(asked)));
    }

    /// Stops serving until the record has been read again. The values are kept.
    pub(super) fn forget_record(&self) {
        self.learn(|known| {
            (known.recorded, known.record_changes) = (None, known.record_changes + 1)
        });
    }

    /// `None` if this near cache needs no record.
    pub fn record_ticket(&self, now: Instant) -> Option<RecordTicket> {
        self.is_strict.then(|| RecordTicket {
            changes: self.known.lock().record_changes,
            taken: self.time(now),
        })
    }

    /// Takes in the record. Returns what to write there if it is missing, too short or half over.
    pub fn saw_record(&self, ticket: RecordTicket, reading: Reading) -> Option<Floor> {
        let own = (self.length / 1000).into();
        let record = Record::at(reading.bytes, reading.now);
        let lasts = match record.floor(reading.now) >= Some(own) {
            true => Duration::from_millis(record.floor_until - reading.now),
            false => Duration::ZERO,
        };
        let now = self.time(Instant::now());
        let until = (ticket.taken).saturating_add(nanos(lasts.saturating_sub(LONGEST_WINDOW)));
        self.learn(|known| {
            if known.record_changes == ticket.changes && known.recorded.is_none() && until > now {
                known.recorded = Some(now..until);
                self.ask(now);
            }
        });
        let is_due = lasts.is_zero() || (record.version == own && lasts < RECORD_LIFE / 2);
        is_due.then_some(Floor {
            version: own,
            life: RECORD_LIFE,
        })
    }

    fn learn(&self, change: impl FnOnce(&mut Known)) {
        let mut known = self.known.lock();
        change(&mut known);
        let until = match (known.confirmed, &known.recorded) {
            (Some(confirmed), _) if !self.is_strict => confirmed + self.length,
            // Writers from before the record did not wait, so their changes must all be in.
            (Some(confirmed), Some(recorded)) if confirmed >= recorded.start => {
                recorded.end.min(confirmed + self.length)
            }
            _ => 0,
        };
        self.open_until.store(until, SeqCst);
    }

    #[inline]
    pub(super) fn time(&self, instant: Instant) -> Nanos {
        nanos(instant.saturating_duration_since(self.origin))
    }
}

#[inline]
pub(super) fn nanos(duration: Duration) -> Nanos {
    duration
        .as_secs()
        .saturating_mul(1_000_000_000)
        .saturating_add(duration.subsec_nanos().into())
}
