//! Divides a call's steps between the two connections, so that no eviction waits for a value.

use std::sync::Arc;

use cachekit::backend::{Action, BackendError, NewValue, Reply, Step};
use foldhash::{HashSet, HashSetExt};
use tokio::sync::Semaphore;

use super::batcher::{BATCH_BYTES, BYTES_IN_FLIGHT, Sender};
use crate::script::payload_len;

/// Values of this many bytes in one call cost little more than the steps themselves.
const SMALL: usize = 1024;

pub(crate) struct Steps {
    values: Sender<Step>,
    evictions: Sender<Step>,
    /// One permit for each byte of the large values that are queued or in flight.
    room: Arc<Semaphore>,
}

impl Steps {
    pub fn new(values: Sender<Step>, evictions: Sender<Step>) -> Self {
        let room = Arc::new(Semaphore::new(BYTES_IN_FLIGHT));
        Self {
            values,
            evictions,
            room,
        }
    }

    pub fn are_small(steps: &[Step]) -> bool {
        value_bytes(steps) <= SMALL
    }

    /// A load's steps travel with the reads. Any other step may be one that a writer waits for.
    pub fn sender_for_small(&self, steps: &[Step]) -> &Sender<Step> {
        use Action::{Abandon, Fill, Lease, Mark};
        let is_load = |step: &Step| {
            matches!(
                step.action,
                Lease { .. } | Fill { .. } | Abandon(_) | Mark { .. }
            )
        };
        match steps.iter().any(is_load) && !steps.iter().any(evicts) {
            true => &self.values,
            false => &self.evictions,
        }
    }

    /// Sends the evictions first and the values after them. A step stays behind any earlier value
    /// for its key.
    pub async fn apply_large(&self, steps: Vec<Step>) -> Result<Vec<Reply>, BackendError> {
        if !steps.iter().any(evicts) {
            return self.send_values(steps).await;
        }
        let mut replies = vec![Reply::Done; steps.len()];
        let (mut first, mut second) = (Vec::new(), Vec::new());
        let mut keys_with_values = HashSet::new();
        for (place, step) in steps.into_iter().enumerate() {
            if keys_with_values.contains(&step.key) {
                second.push((place, step));
            } else if payload_len(&step) == 0 {
                first.push((place, step));
            } else {
                // A write-through needs no such step: its fence has evicted the key already.
                first.extend(eviction_of_put(&step).map(|eviction| (place, eviction)));
                keys_with_values.insert(step.key.clone());
                second.push((place, step));
            }
        }
        let (first_places, first): (Vec<_>, Vec<_>) = first.into_iter().unzip();
        let (second_places, second): (Vec<_>, Vec<_>) = second.into_iter().unzip();
        let mut answers = match first.is_empty() {
            true => Vec::new(),
            false => self.evictions.call(first, None).await?,
        };
        answers.extend(self.send_values(second).await?);
        for (place, reply) in first_places.into_iter().chain(second_places).zip(answers) {
            replies[place] = reply;
        }
        Ok(replies)
    }

    async fn send_values(&self, mut steps: Vec<Step>) -> Result<Vec<Reply>, BackendError> {
        // Behind other values, a writer gives up its write-through, and the next reader loads.
        if self.room.available_permits() < BYTES_IN_FLIGHT - BATCH_BYTES {
            for step in &mut steps {
                if let Action::Evict { write_through, .. } = &mut step.action {
                    *write_through = None;
                }
            }
        }
        if Self::are_small(&steps) {
            return self.sender_for_small(&steps).call(steps, None).await;
        }
        let bytes = value_bytes(&steps).min(BYTES_IN_FLIGHT) as u32;
        let room = Arc::clone(&self.room).acquire_many_owned(bytes).await;
        self.values.call(steps, room.ok()).await
    }
}

fn value_bytes(steps: &[Step]) -> usize {
    steps.iter().map(payload_len).sum()
}

fn evicts(step: &Step) -> bool {
    use Action::{Evict, Fence, Put};
    matches!(step.action, Fence { .. } | Evict { .. } | Put { .. })
}

/// The script takes a put with an empty body to remove whatever the real put would replace.
fn eviction_of_put(step: &Step) -> Option<Step> {
    let Action::Put { floor, value } = &step.action else {
        return None;
    };
    let value = NewValue {
        body: bytes::Bytes::new(),
        ..*value
    };
    Some(Step {
        key: step.key.clone(),
        action: Action::Put {
            floor: *floor,
            value,
        },
    })
}
