//! Divides a call's steps between a server's two connections, so that no eviction waits for a value.

use std::slice;

use cachekit::backend::{Action, NewValue, Reply, Request, Step, Ticket, Waiter};
use foldhash::{HashSet, HashSetExt};

use super::Server;
use crate::error::Failure;
use crate::script::{SMALL, payload_len};
use crate::transport::{BATCH_BYTES, Transport};

impl Server {
    /// Adds `request` to a group, if that needs no waiting.
    pub fn queue(&self, request: Request<'_>, waiter: Waiter<'_>) -> Option<Ticket> {
        let transport = match request {
            _ if self.is_sharded() => return None,
            Request::Read(_) => &self.values.transport,
            Request::Apply(steps) if must_be_divided(steps) => return None,
            Request::Apply(steps) => self.transport_for(steps),
        };
        transport.queue(request, waiter)
    }

    /// Returns one reply for each step. With `asking`, a cluster node has redirected them here.
    pub async fn apply(&self, steps: &[Step], asking: bool) -> Result<Vec<Reply>, Failure> {
        if must_be_divided(steps) {
            return Box::pin(self.evict_before_storing(steps, asking)).await;
        }
        self.transport_for(steps).apply(steps, asking).await
    }

    /// A load's steps travel with the reads. Any other step may be one that a writer waits for.
    fn transport_for(&self, steps: &[Step]) -> &Transport {
        use Action::{Abandon, Fill, Lease, Mark};
        let is_load = |step: &Step| {
            matches!(
                step.action,
                Lease { .. } | Fill { .. } | Abandon(_) | Mark { .. }
            )
        };
        let is_for_loads = steps.iter().any(is_load) && !steps.iter().any(evicts);
        match is_for_loads || payload_len(steps) > SMALL {
            true => &self.values.transport,
            false => &self.evictions.transport,
        }
    }

    /// Sends the evictions first and the values after them. A step stays behind any earlier value
    /// for its key.
    async fn evict_before_storing(
        &self,
        steps: &[Step],
        asking: bool,
    ) -> Result<Vec<Reply>, Failure> {
        let mut replies = vec![Reply::Done; steps.len()];
        let (mut first, mut second) = (Vec::new(), Vec::new());
        let mut keys_with_values = HashSet::new();
        for (place, step) in steps.iter().cloned().enumerate() {
            if keys_with_values.contains(&step.key) {
                second.push((place, step));
            } else if payload_len(slice::from_ref(&step)) == 0 {
                first.push((place, step));
            } else {
                // A write-through needs no such step: its fence has evicted the key already.
                first.extend(eviction_of_put(&step).map(|eviction| (place, eviction)));
                keys_with_values.insert(step.key.clone());
                second.push((place, step));
            }
        }
        let (first_places, first): (Vec<_>, Vec<_>) = first.into_iter().unzip();
        let (second_places, mut second): (Vec<_>, Vec<_>) = second.into_iter().unzip();
        let mut answers = match first.is_empty() {
            true => Vec::new(),
            false => self.evictions.transport.apply(&first, asking).await?,
        };
        // Behind other values, a writer gives up its write-through, and the next reader loads.
        if self.values.transport.backlog() > BATCH_BYTES {
            for step in &mut second {
                if let Action::Evict { write_through, .. } = &mut step.action {
                    *write_through = None;
                }
            }
        }
        answers.extend(self.transport_for(&second).apply(&second, asking).await?);
        for (place, reply) in first_places.into_iter().chain(second_places).zip(answers) {
            replies[place] = reply;
        }
        Ok(replies)
    }
}

fn must_be_divided(steps: &[Step]) -> bool {
    payload_len(steps) > SMALL && steps.iter().any(evicts)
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
