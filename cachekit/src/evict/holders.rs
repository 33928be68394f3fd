//! A writer's wait for the strict near caches that hold its keys.
//!
//! A near cache records a hold before the backend tracks the key for it. So a writer that asks
//! after its fence finds every holder of the old value. Each drops its hold when it hears of the
//! fence, and one that hears nothing stops serving within its window.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::Target;
use crate::backend::{Action, Reply, Step};
use crate::client::{CHUNK_KEYS, Caller, Client};
use crate::namespace::{Namespace, hash_of};
use crate::near::Near;
use crate::settings::{DEFAULT_WINDOW, LONGEST, LONGEST_WINDOW};

/// A timer takes longer than a holder on a fast link, so this many polls follow each other at once.
const POLLS_WITH_NO_PAUSE: u32 = 12;
/// Later ones come after this share of the time waited so far.
const PAUSE_DIVISOR: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const BETWEEN_READS_OF_RECORD: Duration = Duration::from_secs(60);

pub(crate) struct Holders {
    own: Option<Arc<Near>>,
    namespace: Namespace,
    recorded: Mutex<Recorded>,
}

/// The longest window of any strict near cache, as the backend's record last gave it.
#[derive(Default)]
struct Recorded {
    /// Kept until the record would expire, in case the backend loses it sooner.
    window: Option<(Duration, Instant)>,
    read: Option<Instant>,
}

/// Which near caches may still serve a writer's keys. The greater of two answers covers both.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Serving {
    Nobody,
    /// Some, whose longest window is this.
    Within(Duration),
    Unknown,
    /// The server keeps the table of holders from this writer.
    Refused,
}

impl From<Reply> for Serving {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Done => Self::Nobody,
            Reply::Serving(window) => Self::Within(window.min(2 * LONGEST_WINDOW)),
            _ => Self::Refused,
        }
    }
}

type Asker<'a> = (&'a Client, Caller);

impl Holders {
    pub fn new(own: Option<Arc<Near>>, namespace: Namespace) -> Self {
        let recorded = Mutex::default();
        Self {
            own,
            namespace,
            recorded,
        }
    }

    /// This instance's name in the table, and the window to assume of holders that are not known.
    fn own(&self) -> (u64, Duration) {
        let own = self.own.as_ref().and_then(|near| near.as_holder());
        let (holder, window) = own.unwrap_or_default();
        (
            holder,
            window.max(DEFAULT_WINDOW).max(self.recorded_window()),
        )
    }

    /// Tells this instance's near cache at once, so that a writer need not wait for it.
    pub(super) fn wrote(&self, targets: &[Target]) {
        if let Some(near) = &self.own {
            targets.iter().for_each(|target| near.wrote(&target.name));
        }
    }

    pub(super) fn question(&self, targets: &[Target]) -> Step {
        let (except, window) = self.own();
        let keys = targets.iter().map(|target| hash_of(&target.name)).collect();
        Step {
            key: self.namespace.holders.clone(),
            action: Action::Holders {
                keys,
                except,
                window,
            },
        }
    }

    /// Returns once no near cache can serve `targets`, which were `fenced` then.
    pub(super) async fn wait(
        &self,
        asker: Asker<'_>,
        targets: &[Target],
        fenced: Instant,
        mut serving: Serving,
    ) {
        if self.is_record_due() {
            let assumed = self.own().1;
            self.read_record(asker).await;
            if self.own().1 > assumed {
                serving = Serving::Unknown;
            }
        }
        if serving == Serving::Unknown {
            serving = self.ask(asker, targets).await;
        }
        let window = match serving {
            Serving::Nobody => return,
            Serving::Within(window) => {
                _ = timeout_at(fenced + window, self.poll(asker, targets, fenced)).await;
                return;
            }
            Serving::Unknown => self.own().1,
            Serving::Refused => match self.read_record(asker).await {
                Some(()) => self.recorded_window(),
                None => self.own().1,
            },
        };
        if !window.is_zero() {
            sleep_until(fenced + window).await;
        }
    }

    async fn poll(&self, asker: Asker<'_>, targets: &[Target], fenced: Instant) {
        for polls in 1.. {
            match self.ask(asker, targets).await {
                Serving::Nobody => return,
                Serving::Within(_)
                    if polls < POLLS_WITH_NO_PAUSE && targets.len() <= CHUNK_KEYS => {}
                _ => sleep(SHORTEST_PAUSE.max(fenced.elapsed() / PAUSE_DIVISOR)).await,
            }
        }
    }

    async fn ask(&self, (client, caller): Asker<'_>, targets: &[Target]) -> Serving {
        // One call for each part, so that no script runs for long.
        let parts = targets.chunks(CHUNK_KEYS);
        let calls = parts.map(|part| async { client.apply(caller, &[self.question(part)]).await });
        let Ok(replies) = try_join_all(calls).await else {
            return Serving::Unknown;
        };
        let answers = replies.into_iter().flatten().map(Serving::from);
        answers.max().unwrap_or(Serving::Nobody)
    }

    pub(super) fn is_record_due(&self) -> bool {
        (self.recorded.lock().read).is_none_or(|read| read.elapsed() >= BETWEEN_READS_OF_RECORD)
    }

    /// Zero if there is no strict near cache.
    fn recorded_window(&self) -> Duration {
        let window = self.recorded.lock().window;
        let standing = window.filter(|(_, until)| *until > Instant::now());
        standing.map_or(Duration::ZERO, |(window, _)| window)
    }

    /// `None` if the backend failed.
    async fn read_record(&self, (client, caller): Asker<'_>) -> Option<()> {
        let (key, action) = (self.namespace.window.clone(), Action::Floor(None));
        let replies = client.apply(caller, &[Step { key, action }]).await;
        let (mut recorded, now) = (self.recorded.lock(), Instant::now());
        if let Reply::Floor(Some(floor)) = replies.ok()?.pop()? {
            let window = Duration::from_micros(floor.version.get()).min(LONGEST_WINDOW);
            recorded.window = Some((window, now + floor.life.min(LONGEST)));
        }
        recorded.read = Some(now);
        Some(())
    }
}
