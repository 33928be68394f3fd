//! Taking leases, and giving back those that are not filled.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::slot::{Slot, State};
use crate::backend::{Action, Lease, Reply, Step};
use crate::client::{Caller, Client};
use crate::protocol::nonce;
use crate::task::{spawn, to_completion};

/// A token outlives its deadline by this much, so that a slow load can still fill.
const TOKEN_LINGERS: Duration = Duration::from_secs(600);

/// Leases that are given back when dropped, so that no waiter sits out their deadline.
pub(super) struct Leases {
    client: Arc<Client>,
    held: Vec<(Bytes, Lease)>,
}

/// One step for each missing key, and the places of those keys.
pub(super) fn requests(slots: &[Slot<'_>], term: Duration) -> (Vec<usize>, Vec<Step>) {
    let nonce = nonce();
    let request = |(place, slot): (usize, &Slot<'_>)| {
        let State::Missing {
            replaces,
            keep_value,
        } = &slot.state
        else {
            return None;
        };
        let action = Action::Lease {
            nonce,
            term,
            life: term + TOKEN_LINGERS,
            replaces: replaces.clone(),
            keep_value: *keep_value,
        };
        let key = slot.location().clone();
        Some((place, Step { key, action }))
    };
    slots.iter().enumerate().filter_map(request).unzip()
}

pub(super) fn abandon((key, lease): (Bytes, Lease)) -> Step {
    let action = Action::Abandon(lease);
    Step { key, action }
}

impl Leases {
    /// Finishes even if its caller is dropped: only the replies tell which leases to give back.
    pub async fn take(client: Arc<Client>, steps: Vec<Step>) -> Option<(Vec<Reply>, Self)> {
        to_completion(async move {
            let replies = client.apply(Caller::Reader, steps.clone()).await.ok()?;
            let granted = |(step, reply): (Step, &Reply)| match reply {
                Reply::Leased(lease) => Some((step.key, *lease)),
                _ => None,
            };
            let held = Vec::from_iter(steps.into_iter().zip(&replies).filter_map(granted));
            Some((replies, Self { client, held }))
        })
        .await
    }

    /// They have been filled or abandoned.
    pub fn forget(mut self) {
        self.held.clear();
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        if !self.held.is_empty() && self.client.is_trusted() {
            let client = self.client.clone();
            let steps = mem::take(&mut self.held).into_iter().map(abandon).collect();
            spawn(async move { client.apply(Caller::Reader, steps).await });
        }
    }
}
