//! What a transaction has queued, and what its savepoints took back.

use crate::events::Pending;
use crate::{Cache, Eviction};

#[derive(Default)]
pub(crate) struct Queue {
    pub evictions: Vec<(Cache, Eviction)>,
    /// From savepoints that were rolled back. They are owed after all if it turns out that the
    /// database had already ended the transaction, because then nothing was undone.
    #[cfg(feature = "__sqlx")]
    pub undone: Vec<(Cache, Eviction)>,
    pub events: Pending,
}

/// How long the queue was when a savepoint began.
#[cfg(feature = "__sqlx")]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mark {
    evictions: usize,
    events: usize,
}

#[cfg(feature = "__sqlx")]
impl Queue {
    pub fn is_empty(&self) -> bool {
        self.evictions.is_empty() && self.undone.is_empty() && self.events.len() == 0
    }

    pub fn mark(&mut self) -> Mark {
        Mark {
            evictions: self.evictions.len(),
            events: self.events.len(),
        }
    }

    pub fn undo_since(&mut self, mark: Mark) {
        let kept = mark.evictions.min(self.evictions.len());
        self.undone.extend(self.evictions.drain(kept..));
        self.events.undo_since(mark.events);
    }
}
