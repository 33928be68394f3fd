//! Taking leases on what is missing, and giving back those that are not filled.

use std::mem;
use std::time::Duration;

use bytes::Bytes;

use super::lookup::{Lookup, Status};
use crate::Cache;
use crate::backend::{Action, Lease, Reply, Step};
use crate::link::Patience;
use crate::observe::Got;
use crate::protocol::nonce;
use crate::task::{spawn, to_completion};

/// A token outlives its deadline by this much, so that a slow load can still fill.
const LINGER: Duration = Duration::from_secs(600);

/// Leases that are given back when dropped, so that no waiter sits out their deadline.
pub(super) struct Leases {
    cache: Cache,
    held: Vec<(Bytes, Lease)>,
}

impl Leases {
    /// They have been filled or abandoned.
    pub fn forget(mut self) {
        self.held.clear();
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        if self.held.is_empty() || !self.cache.inner.link.is_trusted() {
            return;
        }
        let cache = self.cache.clone();
        let steps = mem::take(&mut self.held).into_iter().map(abandon);
        spawn(async move { cache.apply(Patience::Full, steps).await });
    }
}

pub(super) fn abandon((key, lease): (Bytes, Lease)) -> Step {
    let action = Action::Abandon(lease);
    Step { key, action }
}

impl Lookup<'_> {
    /// Asks for a lease on every open key, and for the stamps that its fill will need.
    pub async fn lease(&mut self) {
        let (places, requests) = self.lease_requests();
        if places.is_empty() {
            return;
        }
        let (tags, mut steps) = self.stamps.renewals(self.stamp_life());
        steps.extend(requests);
        let Some((replies, leases)) = request(self.cache.clone(), steps).await else {
            return self.give_up(|| Status::Unvouched(Got::Unavailable));
        };
        self.leases = Some(leases);
        let mut replies = replies.into_iter();
        let overtaken = self.stamps.renewed(tags, &mut replies);
        for (place, reply) in places.into_iter().zip(replies) {
            let status = match reply {
                Reply::Leased(lease) => {
                    self.lead(place, lease);
                    // An audit must not compare its load with a hit that a write has since ended.
                    self.items[place].extra().current.take_if(|_| overtaken);
                    continue;
                }
                Reply::Held { token, remaining } => Status::Held { token, remaining },
                Reply::Changed => Status::Unread,
                Reply::Fenced => Status::Unvouched(Got::Fenced),
                _ => Status::Unvouched(Got::Unavailable),
            };
            self.set_unleased(place, status);
        }
    }

    /// How long the tags' stamps must last for an entry that is loaded now.
    pub fn stamp_life(&self) -> Duration {
        self.settings.longest_life() + self.settings.lease
    }

    fn lease_requests(&mut self) -> (Vec<usize>, Vec<Step>) {
        let (term, nonce) = (self.settings.lease, nonce());
        let open = self
            .items
            .iter_mut()
            .enumerate()
            .filter_map(|(place, item)| {
                let Status::Open {
                    replaces,
                    keep_value,
                } = &mut item.status
                else {
                    return None;
                };
                let action = Action::Lease {
                    nonce,
                    term,
                    life: term + LINGER,
                    replaces: replaces.take(),
                    keep_value: *keep_value,
                };
                let key = item.name.clone();
                Some((place, Step { key, action }))
            });
        open.unzip()
    }

    fn lead(&mut self, place: usize, lease: Lease) {
        let flight = self.flight_id(place, lease.token);
        let pilot = flight.map(|id| self.cache.lead_leased(id));
        let item = &mut self.items[place];
        item.status = Status::Leased(lease);
        item.extra().pilot = pilot;
    }
}

/// Finishes even if its caller is dropped: only the reply tells which leases to give back.
fn request(cache: Cache, steps: Vec<Step>) -> impl Future<Output = Option<(Vec<Reply>, Leases)>> {
    to_completion(async move {
        let replies = cache.apply(Patience::Full, steps.clone()).await.ok()?;
        let granted = |(step, reply): (Step, &Reply)| match reply {
            Reply::Leased(lease) => Some((step.key, *lease)),
            _ => None,
        };
        let held = steps
            .into_iter()
            .zip(&replies)
            .filter_map(granted)
            .collect();
        Some((replies, Leases { cache, held }))
    })
}
