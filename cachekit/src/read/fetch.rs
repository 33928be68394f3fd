//! One look at the backend for a call's unread keys, with all that their entries lead to.

use std::sync::Arc;

use tokio::time::Instant;

use super::classify::{Class, Purpose, Served, Wanted, classify};
use super::related::{Found, Related};
use super::slot::{Hit, Reloading, Sibling, Slot, State};
use super::{Call, Stamps};
use crate::backend::{Action, Step};
use crate::near::{NearValue, Ticket};
use crate::observe::Instance;
use crate::sources::{Dependency, Sources};

/// What a key turned out to hold.
pub(super) enum Fetched {
    Hit(Hit),
    /// The key's next state, and the hit to fall back on if it is only to be reloaded.
    Miss(State, Option<Box<Reloading>>),
}

pub(super) struct Fetch<'f, 'a> {
    pub call: &'f Call<'a>,
    pub purpose: Purpose,
    /// Whether the caller can take "no such row" for an answer.
    pub optional: bool,
}

impl Fetch<'_, '_> {
    /// Gives `take` the outcome for each unread key. `None` if the backend failed before the last.
    pub async fn run(
        &self,
        stamps: &mut Stamps,
        slots: &mut [Slot<'_>],
        take: impl Fn(&mut Slot<'_>, Fetched),
    ) -> Option<()> {
        let (call, reader) = (self.call, self.call.reader);
        let uses_near = call.options.near && self.purpose != Purpose::FallBack;
        let near = (reader.near.as_deref().filter(|_| uses_near)).map(|n| (n, Instant::now()));
        let window = near.and_then(|(near, now)| Some((near, near.window.record_ticket(now)?)));
        let mut names = Vec::with_capacity(slots.len() + stamps.names().len() + 1);
        names.extend(window.as_ref().map(|_| reader.namespace.window.clone()));
        names.extend(stamps.names());
        let (mut tickets, mut related) = (Vec::new(), Related::default());
        for slot in slots.iter().filter(|slot| slot.is_unread()) {
            let tags = || stamps.tag_names(&slot.tags);
            tickets.extend(near.map(|(near, now)| near.ticket(now, &slot.name, tags())));
            names.push(slot.name.clone());
            if let Some(hint) = reader.hints.get(|| call.entry_id(slot.key)) {
                related.want(&*hint);
            }
        }
        let readings = match related.has_unread() {
            true => Box::pin(related.read(reader, names)).await?,
            false => reader.read(names).await?,
        };

        let (mut readings, mut tickets) = (readings.into_iter(), tickets.into_iter());
        let renewal =
            window.and_then(|(near, ticket)| near.window.saw_record(ticket, readings.next()?));
        stamps.take_in(&mut readings);
        let mut undecided = Vec::new();
        for (slot, reading) in slots.iter_mut().filter(|s| s.is_unread()).zip(readings) {
            let (found, mut ticket) = (Found::new(reading), tickets.next());
            match self.decide(slot, &found, stamps, &mut related, &mut ticket) {
                Some(fetched) => take(slot, fetched),
                None => undecided.push((slot, found, ticket)),
            }
        }
        // At most twice: for siblings, and then for their dependencies.
        while !undecided.is_empty() {
            Box::pin(related.read(reader, Vec::new())).await?;
            undecided.retain_mut(|(slot, found, ticket)| {
                let fetched = self.decide(slot, found, stamps, &mut related, ticket);
                fetched.map(|fetched| take(slot, fetched)).is_none()
            });
        }
        if renewal.is_some() {
            let (key, action) = (reader.namespace.window.clone(), Action::Floor(renewal));
            // If this fails, the near cache stays closed and the next read tries again.
            Box::pin(reader.apply(vec![Step { key, action }])).await;
        }
        Some(())
    }

    /// `None` if it needs related keys that have yet to be read.
    fn decide(
        &self,
        slot: &mut Slot<'_>,
        at_key: &Found,
        stamps: &Stamps,
        related: &mut Related,
        ticket: &mut Option<Ticket>,
    ) -> Option<Fetched> {
        let call = self.call;
        (slot.era, slot.sibling) = (at_key.era, None);
        slot.floor = at_key.record.floor(at_key.now);
        let mut class = classify(at_key, &self.wanted(slot, stamps), related);
        if matches!(class, Class::Taken) {
            let sibling = slot.sibling.insert(Sibling::new(call, slot.key, at_key)?);
            class = match related.get(&sibling.related.name) {
                Some(found) => {
                    slot.era = found.era;
                    classify(found, &self.wanted(slot, stamps), related)
                }
                None => Class::Unread(Vec::new()),
            };
        }
        match class {
            Class::Hit(served) => {
                let ticket = ticket.take();
                let hit = self.hit(slot, at_key, stamps, &served, ticket.is_some());
                if let Some(ticket) = ticket {
                    self.admit(slot, stamps, related, ticket, (&hit, &served));
                }
                Some(Fetched::Hit(hit))
            }
            Class::Miss(state, reload) => {
                let reloading = reload.map(|(served, reason)| Reloading {
                    hit: self.hit(slot, at_key, stamps, &served, true),
                    writer: Instance(served.body.head.instance),
                    reason,
                });
                Some(Fetched::Miss(state, reloading.map(Box::new)))
            }
            Class::Unread(mut keys) => {
                keys.extend(slot.sibling.iter().map(|sibling| sibling.related.clone()));
                related.want(&keys);
                call.reader.hints.set(|| call.entry_id(slot.key), keys);
                None
            }
            // Only a key's own record can be taken.
            Class::Taken => None,
        }
    }

    fn wanted(&self, slot: &Slot<'_>, stamps: &Stamps) -> Wanted<'_> {
        Wanted {
            value_type: self.call.value_type,
            options: self.call.options,
            shape: self.call.shape,
            max_value_size: self.call.reader.settings.max_value_size,
            stamps: slot.digest(stamps),
            has_fenced_tag: stamps.is_fenced(&slot.tags),
            is_sibling: slot.sibling.is_some(),
            optional: self.optional,
            purpose: self.purpose,
        }
    }

    /// Lists the hit's sources only if it is `kept`, or an enclosing load needs them.
    fn hit(
        &self,
        slot: &Slot<'_>,
        at_key: &Found,
        stamps: &Stamps,
        served: &Served<'_>,
        kept: bool,
    ) -> Hit {
        let sources = || {
            let own = at_key.generation().map(|id| (id, at_key.is_large));
            let mut dependencies = slot.dependencies(self.call, stamps, own);
            dependencies.extend(served.body.dependencies());
            Arc::new(Sources {
                dependencies,
                expires: Some(self.call.began + served.fresh_for),
                unfit: None,
            })
        };
        Hit {
            value: served.value.clone(),
            version: served.version,
            sources: (kept || self.call.outer.is_some()).then(sources),
        }
    }

    fn admit(
        &self,
        slot: &Slot<'_>,
        stamps: &Stamps,
        related: &Related,
        mut ticket: Ticket,
        (hit, served): (&Hit, &Served<'_>),
    ) -> Option<()> {
        let (call, sources) = (self.call, hit.sources.clone()?);
        let sibling = slot.sibling.as_ref().map(|sibling| sibling.related.clone());
        for Dependency { name, .. } in served.body.dependencies().chain(sibling) {
            ticket.add(related.change(&name)?);
        }
        if slot.sibling.is_some() {
            ticket.for_sibling();
        }
        let (value, size) = call.value_type.keep(&hit.value, &served.payload);
        let size = size + sources.size();
        let held = NearValue {
            expected: slot.expected(call, stamps),
            value,
            version: hit.version,
            sources,
            counters: call.counters(Arc::clone),
        };
        let near = call.reader.near.as_ref()?;
        near.admit(ticket, slot.key.as_str(), held, size, served.reload_in);
        Some(())
    }
}
