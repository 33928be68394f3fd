//! One look at the backend for a call's unread keys, with all that their entries lead to.

use std::sync::Arc;

use bytes::BytesMut;
use smallvec::SmallVec;

use super::classify::{Class, Purpose, Served, Wanted, classify};
use super::related::{Known, Related};
use super::slot::{Hit, Reloading, Sibling, Slot, State};
use super::{Call, Stamps};
use crate::backend::Reading;
use crate::near::{Near, NearValue};
use crate::observe::Instance;
use crate::protocol::found::Found;
use crate::sources::Sources;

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
        let unread = slots.iter().filter(|slot| slot.is_unread());
        let own_fills = reader.fills.of(unread.map(|slot| &slot.name[..]));
        if !own_fills.is_empty() {
            Box::pin(reader.fills.wait(own_fills, reader.settings.timeout)).await;
        }
        let mut names = SmallVec::<[_; 2]>::with_capacity(slots.len() + stamps.names().len());
        names.extend(stamps.names());
        let mut related = Related::default();
        for slot in slots.iter().filter(|slot| slot.is_unread()) {
            names.push(slot.name.clone());
            if let Some(hint) = reader.hints.get(|| call.entry_id(slot.key)) {
                related.want(&*hint);
            }
        }
        let readings = match related.has_unread() {
            true => Box::pin(related.read(reader, names.into_vec())).await?,
            false => reader.read(&names).await?,
        };

        let mut undecided = self.take_in(readings.iter(), stamps, slots, &mut related, &take);
        // At most twice: for siblings, and then for their dependencies.
        while !undecided.is_empty() {
            Box::pin(related.read(reader, Vec::new())).await?;
            undecided.retain_mut(|(slot, found)| {
                let fetched = self.decide(slot, found, stamps, &mut related);
                fetched.map(|fetched| take(slot, fetched)).is_none()
            });
        }
        if let Some(near) = reader.near.as_ref().filter(|near| near.must_track_now()) {
            Box::pin(near.track_now(&reader.client)).await;
        }
        Some(())
    }

    /// Takes the readings of `stamps` and then of the unread keys. Returns the keys that need related
    /// keys which have yet to be read.
    pub fn take_in<'r, 's, 'k>(
        &self,
        mut readings: impl Iterator<Item = &'r Reading>,
        stamps: &mut Stamps,
        slots: &'s mut [Slot<'k>],
        related: &mut Related,
        take: impl Fn(&mut Slot<'_>, Fetched),
    ) -> Vec<(&'s mut Slot<'k>, Found<&'r [u8]>)> {
        stamps.take_in(&mut readings);
        let mut undecided = Vec::new();
        for (slot, reading) in slots.iter_mut().filter(|s| s.is_unread()).zip(readings) {
            let found = Found::borrowing(reading);
            match self.decide(slot, &found, stamps, related) {
                Some(fetched) => take(slot, fetched),
                None => undecided.push((slot, found)),
            }
        }
        undecided
    }

    /// `None` if it needs related keys that have yet to be read.
    fn decide(
        &self,
        slot: &mut Slot<'_>,
        at_key: &Found<&[u8]>,
        stamps: &Stamps,
        related: &mut Related,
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
                let near = self.near_that_wants(slot, stamps, &served);
                let hit = self.hit(slot, at_key, stamps, &served, near.is_some());
                if let Some(near) = near {
                    self.admit(near, slot, stamps, related, (&hit, &served));
                    // Afterwards, since another call may have learnt of dependencies meanwhile.
                    if served.is_unlisted && call.known_dependencies() == Known::HasSome {
                        call.drop_near_values();
                    }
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
                if !keys.is_empty() {
                    call.learn_of_dependencies(Known::HasSome);
                }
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
            call: self.call,
            purpose: self.purpose,
        }
    }

    /// Lists the hit's sources only if it is `kept`, or an enclosing load needs them.
    fn hit(
        &self,
        slot: &Slot<'_>,
        at_key: &Found<&[u8]>,
        stamps: &Stamps,
        served: &Served<'_>,
        kept: bool,
    ) -> Hit {
        let sources = || {
            let own = at_key.lasting_generation().map(|id| (id, at_key.is_large));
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

    /// The near cache, if this hit makes its entry worth keeping there.
    fn near_that_wants(
        &self,
        slot: &Slot<'_>,
        stamps: &Stamps,
        served: &Served<'_>,
    ) -> Option<&Near> {
        let call = self.call;
        let uses_near = call.options.near && self.purpose != Purpose::FallBack;
        let near = call.reader.near.as_deref().filter(|_| uses_near)?;
        let (entry, size) = (|| call.entry_id(slot.key), served.payload.len());
        // `get` takes a writer's value before the function has run, and the function must not.
        let is_for_all =
            !served.body.head.is_unloaded || call.known_dependencies() == Known::HasNone;
        let is_wanted = is_for_all
            && near.is_hot(entry, (served.written, served.age), size)
            && near.lacks(slot.key.as_str(), slot.expected(call, stamps));
        is_wanted.then_some(near)
    }

    fn admit(
        &self,
        near: &Near,
        slot: &Slot<'_>,
        stamps: &Stamps,
        related: &Related,
        (hit, served): (&Hit, &Served<'_>),
    ) -> Option<()> {
        let (call, sources) = (self.call, hit.sources.clone()?);
        let (namespace, mut arena) = (&call.reader.namespace, BytesMut::new());
        let mut basis = vec![(namespace.stamp.clone(), stamps.namespace_generation()?)];
        for used in &sources.dependencies {
            basis.push((namespace.name_in(&used.name, &mut arena), used.generation?));
        }
        if let Some(sibling) = &slot.sibling {
            let generation = related.get(&sibling.related.name)?.generation()?;
            basis.push((slot.location().clone(), generation));
        }
        let (value, size) = call.value_type.keep(&hit.value, &served.payload);
        let size = size + sources.size();
        let value = NearValue {
            expected: slot.expected(call, stamps),
            value,
            version: hit.version,
            sources,
            counters: call.counters().clone(),
        };
        let place = (slot.key.as_str(), slot.sibling.is_some());
        let life = served.reload_in.saturating_sub(call.began.elapsed());
        near.admit(place, (value, size), &basis, life)
    }
}
