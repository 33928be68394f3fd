//! How long a writer waits for strict near caches, on this instance or any other.
//!
//! Their window is recorded in the backend as the floor of one key, so the longest in use wins and
//! lapses by itself once no near cache renews it.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Cache;
use crate::backend::{Action, Floor, Reading, Reply, Step};
use crate::builder::LONGEST;
use crate::link::Patience;
use crate::near::LONGEST_WINDOW;
use crate::protocol::record::Record;

/// Writers go on waiting for this long after the last strict near cache has gone.
const RECORD_LIFE: Duration = Duration::from_secs(20 * 60);

pub(crate) struct KnownWindow {
    own: Duration,
    /// Remembered until it would lapse, in case the backend loses it sooner.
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

    /// Takes in the reply to [`Cache::ask_window`].
    pub fn learn(&self, reply: Option<Reply>) {
        if let Some(Reply::Floor(Some(floor))) = reply {
            let window = Duration::from_micros(floor.version.get()).min(LONGEST_WINDOW);
            *self.recorded.lock() = Some((window, Instant::now() + floor.life.min(LONGEST)));
        }
    }
}

/// What a strict near cache makes of the window's record.
pub(crate) struct Recorded {
    /// How much longer writers are sure to wait for it.
    pub honoured_for: Duration,
    /// The window to record, if the record is missing, too short or half over.
    pub renewal: Option<Floor>,
}

impl Cache {
    pub(crate) fn judge_window(&self, own: Duration, reading: Reading) -> Recorded {
        let own = Floor {
            version: (own.as_micros() as u64).into(),
            life: RECORD_LIFE,
        };
        let record = Record::at(reading.bytes, reading.now);
        let honoured_for = match record.floor(reading.now) >= Some(own.version) {
            true => Duration::from_millis(record.floor_until - reading.now),
            false => Duration::ZERO,
        };
        let is_ours_and_old = record.version == own.version && honoured_for < RECORD_LIFE / 2;
        Recorded {
            honoured_for: honoured_for.saturating_sub(LONGEST_WINDOW),
            renewal: (honoured_for.is_zero() || is_ours_and_old).then_some(own),
        }
    }

    pub(crate) async fn record_window(&self, window: Floor) {
        let mut step = self.ask_window();
        step.action = Action::Floor(Some(window));
        // If this fails, nothing is admitted and the next read tries again.
        _ = self.apply(Patience::Full, [step]).await;
    }

    pub(crate) fn ask_window(&self) -> Step {
        Step {
            key: self.inner.namespace.window.clone(),
            action: Action::Floor(None),
        }
    }
}
