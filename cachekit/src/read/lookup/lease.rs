//! After a miss: taking leases, or waiting for whoever has them.

use std::time::Duration;

use futures_util::future::join;
use smallvec::smallvec;
use tokio::time::sleep;

use super::{Lookup, serve};
use crate::backend::{Lease, Reply, Step};
use crate::client::Steps;
use crate::few::few;
use crate::observe::{Event, Got, Refusal};
use crate::protocol::nonce;
use crate::read::classify::Purpose;
use crate::read::leases::{self, Leases};
use crate::read::sharing::LoadId;
use crate::read::slot::State;
use crate::read::tracker::Marks;
use crate::read::wait::Waiter;
use crate::sources::Name;

impl Lookup<'_> {
    pub(super) async fn lease_or_wait(&mut self, purpose: Purpose) {
        if let Some(wait) = self.wait_for_writers() {
            sleep(wait).await;
            for slot in self.slots.iter_mut().filter(|slot| slot.is_fenced()) {
                slot.state = State::Unread;
            }
            self.read_backend(purpose).await;
        }
        let mut waiter = Waiter::new(self.call.arrived, self.optional);
        loop {
            self.lease_missing().await;
            if self.is_complete() {
                return;
            }
            let Some(shared) = waiter.wait(&self.call, &mut self.slots, &self.stamps).await else {
                return self.stop_searching(Got::Miss, State::Alone);
            };
            for (place, hit) in shared {
                serve(&self.call, &mut self.slots[place], hit, Got::Joined);
            }
            for slot in &mut self.slots {
                if matches!(slot.state, State::Held { .. }) {
                    slot.state = State::Unread;
                }
            }
            self.read_backend(purpose).await;
        }
    }

    /// How long the fences that were met may stand only because their writers wait for this instance.
    fn wait_for_writers(&self) -> Option<Duration> {
        let near = self.call.reader.near.as_ref()?;
        let fenced = self.slots.iter().filter(|slot| slot.is_fenced());
        let names =
            fenced.flat_map(|slot| self.stamps.tag_names(&slot.tags).chain([&slot.name[..]]));
        let longest = names.map(|name| near.is_awaited_for(name)).max();
        longest.filter(|wait| !wait.is_zero())
    }

    /// Saves a miss of the only key a round trip. A lease that turns out to be of no use goes back.
    pub(super) async fn read_and_lease(&mut self, purpose: Purpose) {
        let (reader, key) = (self.call.reader, self.slots[0].name.clone());
        if !reader.evictor.trusts_backend() {
            return self.read_backend(purpose).await;
        }
        // It keeps whatever is there, since a mark may be what other entries rest on.
        let action = leases::request(nonce(), self.call.options.lease, None, true);
        let lease = Leases::take(reader, smallvec![Step { key, action }]);
        let (Some((replies, leases)), ()) = join(lease, self.read_backend(purpose)).await else {
            return;
        };
        let [Reply::Leased(lease)] = replies[..] else {
            return;
        };
        let slot = &mut self.slots[0];
        if matches!(slot.state, State::Held { token, .. } if token == lease.token) {
            slot.state = State::Missing {
                replaces: None,
                keep_value: false,
            };
        }
        if self.needs_only_a_lease() {
            (self.slots[0].state, self.leases) = (State::Leased(lease), Some(leases));
            self.lead_load(0, lease);
        }
    }

    /// Whether the first key is empty, and its load needs no stamp or mark to be made first.
    #[inline]
    pub(super) fn needs_only_a_lease(&self) -> bool {
        let (slot, life) = (&self.slots[0], || self.call.stamp_life());
        matches!(slot.state, State::Missing { replaces: None, .. })
            && self.stamps.renewals(life()).0.is_empty()
            && self.keys_to_mark(&[0]).is_empty()
    }

    /// A load in a transaction shares nothing with other callers, and waits for none.
    pub(super) async fn lease_in_transaction(&mut self) {
        if self.call.may_read_uncommitted() {
            return self.stop_searching(Got::Bypass, State::Alone);
        }
        // A lease on the key itself would end the generation whose age the fill must show.
        for slot in self.slots.iter_mut().filter(|slot| slot.sibling.is_none()) {
            if matches!(slot.state, State::Missing { .. }) {
                slot.state = State::Alone(Got::Miss);
            }
        }
        self.lease_missing().await;
        self.stop_searching(Got::Miss, State::Alone);
        // They were read after the transaction began.
        self.marks = Marks::default();
        self.stop_sharing();
    }

    /// Asks for a lease on every missing key, and for the stamps and marks that its fill will need.
    async fn lease_missing(&mut self) {
        let (reader, options) = (self.call.reader, self.call.options);
        let is_missing = |place: &usize| matches!(self.slots[*place].state, State::Missing { .. });
        let places = few((0..self.slots.len()).filter(is_missing));
        if places.is_empty() {
            return;
        }
        let life = self.call.stamp_life();
        let (tags, steps) = self.stamps.renewals(life);
        let mut steps = Steps::from_vec(steps);
        let marked = self.keys_to_mark(&places);
        steps.extend(Marks::steps(&self.call, marked.iter(), life));
        steps.extend(leases::requests(&self.slots, options.lease));
        let Some((replies, leases)) = Leases::take(reader, steps).await else {
            return self.stop_searching(Got::Unavailable, State::Unleased);
        };
        self.leases = Some(leases);
        let mut replies = replies.into_iter();
        let tag_was_evicted = self.stamps.renewed(tags, &mut replies);
        self.marks.take_in(marked, &mut replies, |_, _| true);
        for (place, reply) in places.into_iter().zip(replies) {
            let slot = &mut self.slots[place];
            slot.state = match reply {
                Reply::Leased(lease) => State::Leased(lease),
                Reply::Held { token, remaining } => State::Held { token, remaining },
                Reply::Changed => State::Unread,
                Reply::Fenced => State::Unleased(Got::Fenced),
                _ => State::Unleased(Got::Unavailable),
            };
            let Some(lease) = slot.lease() else {
                if reply == Reply::NoRoom {
                    (self.call).report(Event::Refused(Refusal::NoRoom), slot.key, None, None);
                }
                self.serve_reloading(place, Got::Hit);
                continue;
            };
            if slot.sibling.is_none() {
                // The lease or its fill ends the generation that was just read.
                self.marks.forget(slot.key.as_str().as_bytes());
            }
            // An audit must not compare its load with a hit that a write has since ended.
            slot.reloading.take_if(|_| tag_was_evicted);
            self.lead_load(place, lease);
        }
    }

    /// Lets other callers that see `lease` share this call's load.
    fn lead_load(&mut self, place: usize, lease: Lease) {
        let (call, slot) = (&self.call, &mut self.slots[place]);
        if let Some(digest) = slot.digest(&self.stamps) {
            let id = LoadId::new(call, &slot.name, Some((lease.token, digest)));
            slot.leader = call.reader.loads.lead(id, call.began).ok();
        }
    }

    /// What the entries at `places` named the last time, and the keys that their siblings rest on.
    fn keys_to_mark(&self, places: &[usize]) -> Vec<Name> {
        let mut names = Vec::new();
        for slot in places.iter().map(|&place| &self.slots[place]) {
            let hint = self.call.reader.hints.get(|| self.call.entry_id(slot.key));
            if let Some(keys) = hint {
                let named = keys.iter().filter(|key| key.is_named);
                names.extend(named.map(|key| key.name.clone()));
            }
            if slot.sibling.is_some() {
                names.push(slot.key.as_str().as_bytes().into());
            }
        }
        names.sort_unstable();
        names.dedup();
        names
    }
}
