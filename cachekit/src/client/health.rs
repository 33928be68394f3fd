//! Whether the backend is to be trusted.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone, Copy)]
pub(super) enum Health {
    Trusted,
    Down,
    /// It answers again, but other instances' retries may not have landed yet.
    Recovering,
}

pub(super) struct HealthState {
    health: AtomicU8,
    answering_since: Mutex<Instant>,
}

impl HealthState {
    pub fn new() -> Self {
        Self {
            health: AtomicU8::new(Health::Trusted as u8),
            answering_since: Mutex::new(Instant::now()),
        }
    }

    #[inline]
    pub fn is(&self, health: Health) -> bool {
        self.health.load(SeqCst) == health as u8
    }

    /// Notes that a ping succeeded. Returns how long ago the last failure ended.
    pub fn answered(&self) -> Duration {
        let mut since = self.answering_since.lock();
        if self.change(Health::Down, Health::Recovering) {
            *since = Instant::now();
        }
        since.elapsed()
    }

    /// Returns whether the health was `from`, and so has changed.
    pub fn change(&self, from: Health, to: Health) -> bool {
        let (from, to) = (from as u8, to as u8);
        self.health.compare_exchange(from, to, SeqCst, SeqCst) == Ok(from)
    }
}
