//! A bus whose listeners write down what they hear.

use std::sync::Arc;

use cachekit::EventBus;
use cachekit_tests::eventually;
use parking_lot::Mutex;

pub struct Note(pub i64);

#[derive(Clone, Default)]
pub struct Journal {
    pub bus: EventBus,
    lines: Arc<Mutex<Vec<String>>>,
}

impl Journal {
    pub fn new() -> Self {
        let journal = Self::default();
        let writer = |phase: &'static str| {
            let lines = journal.lines.clone();
            move |note: Arc<Note>| {
                lines.lock().push(format!("{phase} {}", note.0));
                async {}
            }
        };
        let lines = journal.lines.clone();
        journal
            .bus
            .before_commit(writer("before"))
            .after_commit(writer("commit"))
            .after_rollback(writer("rollback"))
            .after_completion(move |note: Arc<Note>, outcome| {
                lines.lock().push(format!("{outcome:?} {}", note.0));
                async {}
            });
        journal
    }

    pub fn write(&self, line: impl Into<String>) {
        self.lines.lock().push(line.into());
    }

    /// What was heard since the last time.
    pub fn take(&self) -> String {
        std::mem::take(&mut *self.lines.lock()).join(", ")
    }

    /// Like `take`, once there are this many lines.
    pub async fn take_eventually(&self, lines: usize) -> String {
        eventually("the listeners", || async {
            self.lines.lock().len() >= lines
        })
        .await;
        self.take()
    }
}
