//! One process's part of the history.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Actor, Event, What, now};

const HEARTBEAT: Duration = Duration::from_millis(20);

type Sink = Box<dyn FnMut(Vec<Event>) + Send>;

/// Stamps events under one lock, so that they leave in the order of their times.
#[derive(Clone)]
pub struct Recorder {
    actor: Actor,
    state: Arc<Mutex<(Vec<Event>, Sink)>>,
}

impl Recorder {
    pub fn new(actor: Actor, sink: impl FnMut(Vec<Event>) + Send + 'static) -> Self {
        let state = Arc::new(Mutex::new((Vec::new(), Box::new(sink) as Sink)));
        let weak = Arc::downgrade(&state);
        std::thread::spawn(move || {
            while let Some(state) = weak.upgrade() {
                Self { actor, state }.publish(What::Heartbeat);
                std::thread::sleep(HEARTBEAT);
            }
        });
        Self { actor, state }
    }

    /// Records an event that may be lost if the process is killed before its next heartbeat.
    pub fn record(&self, what: What) {
        let (events, _) = &mut *self.state.lock();
        events.push(Event {
            at: now(),
            actor: self.actor,
            what,
        });
    }

    /// Records an event that has left the process when this returns.
    pub fn publish(&self, what: What) {
        self.record(what);
        let (events, sink) = &mut *self.state.lock();
        sink(std::mem::take(events));
    }
}
