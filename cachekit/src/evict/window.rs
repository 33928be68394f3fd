//! How long a writer waits for strict near caches, on this instance or any other.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::backend::Reply;
use crate::settings::{LONGEST, LONGEST_WINDOW};

pub(super) struct KnownWindow {
    own: Duration,
    /// Remembered until the record would expire, in case the backend loses it sooner.
    recorded: Mutex<Option<(Duration, Instant)>>,
}

impl KnownWindow {
    pub fn new(own: Option<Duration>) -> Self {
        Self {
            own: own.unwrap_or_default(),
            recorded: Mutex::default(),
        }
    }

    pub fn get(&self) -> Duration {
        match *self.recorded.lock() {
            Some((window, until)) if until > Instant::now() => window.max(self.own),
            _ => self.own,
        }
    }

    /// Takes in what the backend says of the record that near caches keep.
    pub fn learn(&self, reply: Option<Reply>) {
        if let Some(Reply::Floor(Some(floor))) = reply {
            let window = Duration::from_micros(floor.version.get()).min(LONGEST_WINDOW);
            *self.recorded.lock() = Some((window, Instant::now() + floor.life.min(LONGEST)));
        }
    }
}
