//! An estimate of a server's clock that costs no request.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cachekit::backend::Millis;

use crate::resp::Value;

/// The reply to `TIME`: seconds and microseconds.
pub(crate) type ServerTime = (u64, u64);

pub(crate) struct Clock {
    origin: Instant,
    /// The server's time at `origin`, in microseconds.
    offset: AtomicU64,
    /// How many microseconds the server may be ahead of the estimate.
    lag: AtomicU64,
}

impl Clock {
    pub fn new() -> Self {
        Self {
            origin: Instant::now(),
            offset: AtomicU64::new(0),
            lag: AtomicU64::new(u64::MAX),
        }
    }

    /// `time` has just arrived, in reply to a request sent at `asked`. The estimate moves no further
    /// than that demands, so a slow reply does not spoil it, and it errs on the early side.
    pub fn correct(&self, asked: Instant, time: ServerTime) {
        let offset_if_read_at = |moment| micros(time).saturating_sub(self.micros_at(moment));
        let (lowest, highest) = (offset_if_read_at(Instant::now()), offset_if_read_at(asked));
        let offset = self.offset.load(Relaxed).max(lowest).min(highest);
        self.offset.store(offset, Relaxed);
        self.lag.store(highest - offset, Relaxed);
    }

    /// The estimate is no earlier than `time` from now on.
    pub fn has_passed(&self, time: ServerTime) {
        let lowest = micros(time).saturating_sub(self.micros_at(Instant::now()));
        if lowest > self.offset.load(Relaxed) {
            self.offset.fetch_max(lowest, Relaxed);
        }
    }

    pub fn now(&self) -> Millis {
        self.now_micros() / 1000
    }

    pub fn now_micros(&self) -> u64 {
        let elapsed = self.micros_at(Instant::now());
        self.offset.load(Relaxed).saturating_add(elapsed)
    }

    pub fn is_within(&self, error: Duration) -> bool {
        Duration::from_micros(self.lag.load(Relaxed)) <= error
    }

    fn micros_at(&self, moment: Instant) -> u64 {
        moment.saturating_duration_since(self.origin).as_micros() as u64
    }
}

/// From the reply to `TIME`.
pub(crate) fn server_time(reply: &Value) -> Option<ServerTime> {
    let [seconds, micros] = reply.list()? else {
        return None;
    };
    Some((seconds.number()?, micros.number()?))
}

fn micros((seconds, micros): ServerTime) -> u64 {
    seconds.saturating_mul(1_000_000).saturating_add(micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_follows_a_clock_that_is_set_either_way() {
        let clock = Clock::new();
        clock.correct(Instant::now(), (5_000, 0));
        for seconds in [9_000, 1_000] {
            clock.correct(Instant::now(), (seconds, 0));
            assert!((seconds..seconds + 60).contains(&(clock.now() / 1000)));
        }
    }
}
