//! The flow of one read, for one key or many: search, `lease` what is missing, `load` it.

mod lease;
mod load;

use std::ops::ControlFlow;
use std::{mem, slice};

use bytes::{Bytes, BytesMut};
use tokio::time::Instant;

use super::classify::Purpose;
use super::fetch::{Fetch, Fetched};
use super::leases::Leases;
use super::related::Related;
use super::slot::{Hit, Slot, State};
use super::tracker::Marks;
use super::{Call, EarlyRead, Stamps, Tracker};
use crate::context::Mode;
use crate::erased::Cached;
use crate::evict::Eviction;
use crate::few::{Few, few};
use crate::key::Key;
use crate::observe::{self, Event, Got, Subject};
use crate::sources::{Sources, Unfit};

pub(crate) struct Lookup<'a> {
    call: Call<'a>,
    slots: Few<Slot<'a>>,
    stamps: Stamps,
    /// Whether the caller can take "no such row" for an answer.
    optional: bool,
    leases: Option<Leases>,
    marks: Marks,
    /// Absent if the call goes around the cache. Its body is then a part of the enclosing load.
    tracker: Option<Box<Tracker>>,
    loading_since: Option<Instant>,
    is_filled: bool,
}

impl<'a> Lookup<'a> {
    /// `own_tags` are those that only one key carries, with that key's place.
    pub fn new(call: Call<'a>, keys: &'a [Key], own_tags: &[(usize, Key)], optional: bool) -> Self {
        let namespace = &call.reader.namespace;
        let uses_cache = call.uses_cache() && own_tags.iter().all(|(_, tag)| tag.is_usable());
        let mut arena = BytesMut::new();
        let slot = |key: &'a Key| {
            let name = match keys.len() {
                1 => namespace.entry(key),
                _ => namespace.name_in(key.as_str().as_bytes(), &mut arena),
            };
            let state = match uses_cache && key.is_usable() {
                true => State::Unread,
                false => State::Alone(Got::Bypass),
            };
            Slot::new(key, name, state)
        };
        let mut slots = few(keys.iter().map(slot));
        let mut stamps = call.stamps();
        stamps.add_own(namespace, own_tags, |place, tag| {
            slots[place].tags.push(tag)
        });
        Self::of(call, slots, stamps, optional)
    }

    #[inline]
    fn of(call: Call<'a>, slots: Few<Slot<'a>>, stamps: Stamps, optional: bool) -> Self {
        Self {
            call,
            slots,
            stamps,
            optional,
            leases: None,
            marks: Marks::default(),
            tracker: None,
            loading_since: None,
            is_filled: false,
        }
    }

    /// The hit that the first read of `key` found, or else the lookup that goes on from that read.
    /// An entry that leads to other keys stays unread.
    pub fn after(
        read: EarlyRead,
        (call, key): (Call<'a>, &'a Key),
        optional: bool,
    ) -> ControlFlow<Cached, Self> {
        if let EarlyRead::Skipped = read {
            return ControlFlow::Continue(Self::new(call, slice::from_ref(key), &[], optional));
        }
        // A hit needs no name.
        let (mut slots, mut stamps) =
            ([Slot::new(key, Bytes::new(), State::Unread)], call.stamps());
        let (purpose, related) = (Purpose::Load, &mut Related::default());
        let fetch = Fetch {
            call: &call,
            purpose,
            optional,
        };
        let take = || taking(&call, purpose);
        match &read {
            EarlyRead::Skipped => {}
            EarlyRead::InBatch(queued) => {
                fetch.take_in(queued.readings(), &mut stamps, &mut slots, related, take());
            }
            EarlyRead::Own(readings) => {
                fetch.take_in(readings.iter(), &mut stamps, &mut slots, related, take());
            }
            EarlyRead::Failed => slots[0].state = State::Unleased(Got::Unavailable),
        }
        let (streaks, template) = (&call.reader.streaks, call.template);
        if let State::Served(hit) = &mut slots[0].state {
            streaks.count(template, false);
            return ControlFlow::Break(mem::take(hit));
        }
        slots[0].name = call.reader.namespace.entry(key);
        let lookup = Self::of(call, Few::from_buf(slots), stamps, optional);
        streaks.count(template, lookup.needs_only_a_lease());
        ControlFlow::Continue(lookup)
    }

    /// Serves what is cached or is being loaded by others, and leases what it can of the rest.
    pub async fn search(&mut self) {
        let (reader, options) = (self.call.reader, self.call.options);
        let mut purpose = options
            .snapshot
            .as_ref()
            .map_or(Purpose::Load, |_| Purpose::Snapshot);
        match Mode::current() {
            Mode::Bypass => self.stop_searching(Got::Bypass, State::Alone),
            Mode::Reload => Box::pin(self.evict_unread()).await,
            Mode::Normal if self.call.is_picked_for_audit && purpose == Purpose::Load => {
                purpose = Purpose::Audit;
            }
            Mode::Normal => self.read_near(),
        }
        let is_one_key = matches!(&self.slots[..], [slot] if slot.is_unread());
        // Boxed, to keep all that a hit does not need out of its future.
        let is_plain = |call: &Call<'_>| options.snapshot.is_none() && !call.may_read_uncommitted();
        if is_one_key && reader.streaks.is_long(self.call.template) && is_plain(&self.call) {
            Box::pin(self.read_and_lease(purpose)).await;
        } else {
            self.read_backend(purpose).await;
        }
        if is_one_key && self.leases.is_none() {
            (reader.streaks).count(self.call.template, self.needs_only_a_lease());
        }
        if self.leases.is_none() && !self.is_complete() {
            match is_plain(&self.call) {
                true => Box::pin(self.lease_or_wait(purpose)).await,
                false => Box::pin(self.lease_in_transaction()).await,
            }
        }
        self.report_misses();
    }

    /// Serves what is cached, and no more.
    pub async fn search_cached(&mut self) {
        if Mode::current() == Mode::Normal {
            self.read_near();
            self.read_backend(Purpose::Get).await;
        }
        self.report_misses();
    }

    /// Serves what is cached, even if it has expired.
    pub async fn search_expired(&mut self) {
        if Mode::current() == Mode::Normal {
            self.read_backend(Purpose::FallBack).await;
        }
    }

    /// The hit that the only key is to be refreshed for. The load is then nobody's dependency.
    pub fn hand_out_refreshed_hit(&mut self) -> Option<Cached> {
        let reloading = self.slots[0].reloading.as_ref();
        let hit = &reloading.filter(|it| it.reason == Got::Refresh)?.hit;
        hit.sources.iter().for_each(|it| self.call.pass_on(it));
        self.call.outer = None;
        Some(hit.value.clone())
    }

    /// The load failed. A hit that it was only to refresh or audit still holds.
    pub fn fall_back_to_hits(&mut self) {
        self.end_load(observe::Loaded::Error, &[]);
        for place in 0..self.slots.len() {
            self.serve_reloading(place, Got::Fallback);
        }
    }

    /// The load failed. Reads again, since a write may have evicted an entry meanwhile.
    pub async fn fall_back_to_expired(&mut self) {
        self.end_load(observe::Loaded::Error, &[]);
        for slot in &mut self.slots {
            if !matches!(slot.state, State::Served(_) | State::Alone(Got::Bypass)) {
                slot.state = State::Unread;
            }
        }
        self.read_backend(Purpose::FallBack).await;
    }

    /// The places of the keys that have no value yet.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.slots.len()).filter(|&place| !self.slots[place].is_served())
    }

    pub fn is_complete(&self) -> bool {
        self.slots.iter().all(Slot::is_served)
    }

    pub fn take_served(&mut self, place: usize) -> Option<Cached> {
        match &mut self.slots[place].state {
            State::Served(value) => Some(mem::take(value)),
            _ => None,
        }
    }

    async fn evict_unread(&self) {
        let evictor = &self.call.reader.evictor;
        if evictor.trusts_backend() {
            let unread = self.slots.iter().filter(|slot| slot.is_unread());
            let keys = Eviction::new().keys(unread.map(|slot| slot.key.clone()));
            evictor.evict(keys.origin("(reload)")).await;
        }
    }

    fn read_near(&mut self) {
        let reader = self.call.reader;
        if !self.call.has_near_cache_to_ask() {
            return;
        }
        for place in 0..self.slots.len() {
            let slot = &self.slots[place];
            let (expected, mut hit) = (|| slot.expected(&self.call, &self.stamps), None);
            if slot.is_unread() {
                let take = |row: &Cached| hit = Some(row.clone());
                reader.near_hit(slot.key.as_str(), (expected, self.optional), take);
            }
            if let Some(row) = hit {
                self.slots[place].state = State::Served(row);
            }
        }
    }

    async fn read_backend(&mut self, purpose: Purpose) {
        if !self.slots.iter().any(Slot::is_unread) {
            return;
        }
        let (call, optional) = (&self.call, self.optional);
        let fetch = Fetch {
            call,
            purpose,
            optional,
        };
        if fetch
            .run(&mut self.stamps, &mut self.slots, taking(call, purpose))
            .await
            .is_none()
        {
            self.stop_searching(Got::Unavailable, State::Unleased);
        }
    }

    fn stop_sharing(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.leader = None);
    }

    /// Gives every key that is still undecided the `state` for `why`.
    fn stop_searching(&mut self, why: Got, state: fn(Got) -> State) {
        for place in 0..self.slots.len() {
            let slot = &mut self.slots[place];
            if let State::Unread | State::Missing { .. } | State::Held { .. } = slot.state {
                slot.state = state(why);
                // Without a lease there is nothing to refresh or audit.
                self.serve_reloading(place, Got::Hit);
            }
        }
    }

    fn serve_reloading(&mut self, place: usize, how: Got) {
        if let Some(reloading) = self.slots[place].reloading.take() {
            serve(&self.call, &mut self.slots[place], reloading.hit, how);
        }
    }

    fn report_misses(&self) {
        for slot in self.slots.iter().filter(|slot| !slot.is_served()) {
            let got = match (&slot.state, &slot.reloading) {
                (_, Some(reloading)) => reloading.reason,
                (State::Unleased(got) | State::Alone(got), _) => *got,
                _ => Got::Miss,
            };
            (self.call).report(Event::Get(got), slot.key, None, Some(self.call.began));
        }
    }
}

/// Gives a slot the state that follows from what was fetched.
fn taking(call: &Call<'_>, purpose: Purpose) -> impl Fn(&mut Slot<'_>, Fetched) {
    move |slot, fetched| match fetched {
        Fetched::Hit(hit) if purpose == Purpose::FallBack => serve(call, slot, hit, Got::Fallback),
        Fetched::Hit(hit) => serve(call, slot, hit, Got::Hit),
        Fetched::Miss(state, reloading) => (slot.state, slot.reloading) = (state, reloading),
    }
}

fn serve(call: &Call<'_>, slot: &mut Slot<'_>, hit: Hit, how: Got) {
    let subject = Subject::new(slot.key.as_str(), hit.version, Some(call.began));
    (call.reader).served(call.counters(), how, subject, hit.sources.as_deref());
    slot.state = State::Served(hit.value);
}

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        self.end_load(observe::Loaded::Cancelled, &[]);
        if self.call.outer.is_some() && !self.is_filled {
            // The enclosing load may build on an error or on a miss, which a write can change too.
            let mut sources = Sources::default();
            for slot in self.slots.iter().filter(|slot| !slot.is_served()) {
                sources.extend(slot.dependencies(&self.call, &self.stamps, None));
                // The error may be the "no such row" of a lagging replica or an old snapshot.
                let may_lag = slot.floor.is_some() || self.call.options.snapshot.is_some();
                if self.tracker.is_some() && may_lag {
                    sources.unfit = Some(Unfit::MayBeStale);
                }
            }
            self.call.pass_on(&sources);
        }
    }
}
