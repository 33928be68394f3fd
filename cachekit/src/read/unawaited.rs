//! A fill that goes on after its caller has returned.
//!
//! A task would cost more than the fill itself. So whoever answers it also ends it, and it gets a
//! task only if it is late, has failed or is to be logged.

use std::mem;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::call::store_event;
use super::leases::Leases;
use super::queued::Listed;
use crate::backend::Reply;
use crate::client::{Caller, Queued, Steps};
use crate::few::Few;
use crate::key::Key;
use crate::observe::Subject;
use crate::task::spawn;
use crate::version::Version;

/// It has ended when it is dropped.
pub(super) struct UnawaitedFill {
    pub listed: Listed,
    pub leases: Leases,
    /// The first are those of `rows`.
    pub steps: Steps,
    pub rows: Few<(Key, Option<Version>)>,
    pub template: &'static str,
    pub began: Instant,
}

/// The waker of a queued fill.
#[derive(Default)]
struct Ending(Mutex<Stage>);

#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "nearly every one is `Sent`")]
enum Stage {
    #[default]
    Unsent,
    Sent(UnawaitedFill, Queued),
    Woken,
}

impl UnawaitedFill {
    pub fn send(mut self) {
        let reader = &self.leases.reader;
        let ending = Arc::new(Ending::default());
        // Only a task keeps the caller's span and subscriber.
        let queued = (!reader.observer.logs() && reader.evictor.trusts_backend())
            .then(|| Waker::from(ending.clone()))
            .and_then(|waker| {
                (reader.client).queue_steps(Caller::UnawaitedFill, &self.steps, &waker, self.began)
            });
        let Some(queued) = queued else {
            return spawn(async move {
                let replies = self.leases.reader.apply(&self.steps).await;
                self.end(&replies.unwrap_or_default());
            });
        };
        let mut stage = ending.0.lock();
        match *stage {
            Stage::Unsent => *stage = Stage::Sent(self, queued),
            _ => self.go_on(queued),
        }
    }

    fn go_on(mut self, queued: Queued) {
        if let Some(replies) = queued.replies() {
            return self.end(&replies);
        }
        spawn(async move {
            let reader = &self.leases.reader;
            let replies = (reader.client).finish_apply(Caller::Reader, Some(queued), &self.steps);
            let replies = reader.unless_failed(replies.await);
            self.end(&replies.unwrap_or_default());
        });
    }

    /// There are no `replies` if the backend failed.
    fn end(&mut self, replies: &[Reply]) {
        self.leases.settle(replies);
        let observer = &self.leases.reader.observer;
        let counters = observer.counters(self.template);
        for (place, (key, version)) in self.rows.iter().enumerate() {
            let subject = Subject::new(key.as_str(), *version, Some(self.began));
            observer.read(counters, store_event(replies.get(place).copied()), subject);
        }
    }
}

impl Drop for UnawaitedFill {
    fn drop(&mut self) {
        self.leases.reader.fills.end(&self.listed);
    }
}

impl Wake for Ending {
    fn wake(self: Arc<Self>) {
        let mut stage = self.0.lock();
        // In place, since it is large.
        if let Stage::Sent(fill, queued) = &mut *stage
            && let Some(replies) = queued.replies()
        {
            fill.end(&replies);
            *stage = Stage::Woken;
        } else if let Stage::Sent(fill, queued) = mem::replace(&mut *stage, Stage::Woken) {
            drop(stage);
            fill.go_on(queued);
        }
    }
}
