//! The flow of one read, for one key or many: search, run the function, fill.

use std::mem;
use std::sync::Arc;

use bytes::BytesMut;
use futures_util::future::BoxFuture;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::classify::{Class, Purpose, Wanted, classify};
use super::leases::{self, Leases};
use super::sharing::{Ended, LoadId};
use super::slot::{Hit, Reloading, Slot, State};
use super::stamps::TagList;
use super::wait::Waiter;
use super::{Call, Row, Stamps, audit};
use crate::backend::{Action, Reading, Reply, Step};
use crate::context::{InLoad, Load, Mode};
use crate::erased::{Cached, Erased};
use crate::evict::Eviction;
use crate::key::Key;
use crate::near::{Expected, NearValue, Ticket};
use crate::observe::{Event, Got, Loaded, Subject};
use crate::protocol::record::Record;

pub(crate) struct Lookup<'a> {
    call: Call<'a>,
    slots: SmallVec<[Slot<'a>; 1]>,
    stamps: Stamps,
    /// Whether the caller can take "no such row" for an answer.
    optional: bool,
    leases: Option<Leases>,
    loading_since: Option<Instant>,
}

impl<'a> Lookup<'a> {
    /// `own_tags` are those that only one key carries, with that key's place.
    pub fn new(call: Call<'a>, keys: &'a [Key], own_tags: &[(usize, Key)], optional: bool) -> Self {
        let namespace = &call.reader.namespace;
        let uses_cache = call.uses_cache() && own_tags.iter().all(|(_, tag)| tag.is_usable());
        let mut arena = BytesMut::new();
        let slot = |key: &'a Key| Slot {
            key,
            name: match keys.len() {
                1 => namespace.entry(key),
                _ => namespace.entry_in(key, &mut arena),
            },
            tags: TagList::new(),
            era: 0,
            state: match uses_cache && key.is_usable() {
                true => State::Unread,
                false => State::Alone(Got::Bypass),
            },
            reloading: None,
            leader: None,
        };
        let mut slots: SmallVec<[Slot<'a>; 1]> = keys.iter().map(slot).collect();
        let mut stamps = call.stamps();
        stamps.add_own(namespace, own_tags, |place, tag| {
            slots[place].tags.push(tag)
        });
        Self {
            call,
            slots,
            stamps,
            optional,
            leases: None,
            loading_since: None,
        }
    }

    /// Serves what is cached or is being loaded by others, and leases what it can of the rest.
    pub async fn search(&mut self) {
        let (reader, options) = (self.call.reader, self.call.options);
        let arrived = reader.loads.next_number();
        let mut purpose = Purpose::Load;
        match Mode::current() {
            Mode::Bypass => self.stop_searching(Got::Bypass, State::Alone),
            Mode::Reload => Box::pin(self.evict_unread()).await,
            Mode::Normal => {
                let is_picked = options.audited.unwrap_or_else(|| reader.picks_for_audit());
                match is_picked && options.auditable {
                    true => purpose = Purpose::Audit,
                    false => self.read_near(),
                }
            }
        }
        self.read_backend(purpose).await;
        if !self.is_complete() {
            // Boxed, to keep all that a hit does not need out of its future.
            Box::pin(self.lease_or_wait(arrived, purpose)).await;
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

    /// Wraps the function's body. After it comes `fill` or one of the `fall_back`s.
    pub fn load<F: Future>(&mut self, body: F) -> InLoad<F> {
        self.begin_load().run(body)
    }

    /// Stores one value for each [missing](Self::missing) key, and shares it with waiting callers.
    pub fn fill<'f>(&'f mut self, values: &'f [Option<&Erased>]) -> BoxFuture<'f, ()> {
        // Boxed, to keep it out of a hit's future and out of the code made for each function.
        Box::pin(self.store_and_share(values))
    }

    /// The load failed. A hit that it was only to refresh or audit still holds.
    pub fn fall_back_to_hits(&mut self) {
        self.end_load(Loaded::Error, &[]);
        for place in 0..self.slots.len() {
            self.serve_reloading(place, Got::Fallback);
        }
    }

    /// The load failed. Reads again, since a write may have evicted an entry meanwhile.
    pub async fn fall_back_to_expired(&mut self) {
        self.end_load(Loaded::Error, &[]);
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
        let (reader, options) = (self.call.reader, self.call.options);
        if reader.near.is_none() || !options.near || options.missed_near {
            return;
        }
        for place in 0..self.slots.len() {
            let slot = &self.slots[place];
            let take = |row: &Cached| (self.optional || row.is_some()).then(|| row.clone());
            if slot.is_unread()
                && let Some(row) = reader.near_hit(slot.key.as_str(), || self.expected(slot), take)
            {
                self.slots[place].state = State::Served(row);
            }
        }
    }

    fn expected(&self, slot: &Slot<'_>) -> Expected {
        let namespace = &self.call.reader.namespace;
        let tags = (self.stamps.tag_names(&slot.tags)).map(|name| namespace.tag_text(name));
        Expected::new(self.call.value_type.id(), self.call.options.schema, tags)
    }

    /// Reads every unread key, together with the stamps, in one call.
    async fn read_backend(&mut self, purpose: Purpose) {
        let reader = self.call.reader;
        let unread = || self.slots.iter().filter(|slot| slot.is_unread());
        if unread().next().is_none() {
            return;
        }
        let (mut tickets, mut window) = (Vec::new(), None);
        if let Some(near) = &reader.near
            && self.call.options.near
            && purpose != Purpose::FallBack
        {
            let now = Instant::now();
            let tags = |slot: &'_ Slot<'_>| {
                near.ticket(now, &slot.name, self.stamps.tag_names(&slot.tags))
            };
            tickets.extend(unread().map(tags));
            window = (near.window.record_ticket(now)).map(|ticket| (&near.window, ticket));
        }
        let mut names = Vec::with_capacity(self.slots.len() + self.stamps.names().len() + 1);
        names.extend(window.as_ref().map(|_| reader.namespace.window.clone()));
        names.extend(self.stamps.names());
        names.extend(unread().map(|slot| slot.name.clone()));
        let Some(readings) = reader.read(names).await else {
            return self.stop_searching(Got::Unavailable, State::Unleased);
        };

        let (mut readings, mut tickets) = (readings.into_iter(), tickets.into_iter());
        let renewal =
            window.and_then(|(window, ticket)| window.saw_record(ticket, readings.next()?));
        self.stamps.take_in(&mut readings);
        for place in 0..self.slots.len() {
            if self.slots[place].is_unread()
                && let Some(reading) = readings.next()
            {
                self.take_in(place, reading, purpose, tickets.next());
            }
        }
        if renewal.is_some() {
            let (key, action) = (reader.namespace.window.clone(), Action::Floor(renewal));
            // If this fails, the near cache stays closed and the next read tries again.
            Box::pin(reader.apply(vec![Step { key, action }])).await;
        }
    }

    fn take_in(&mut self, place: usize, reading: Reading, purpose: Purpose, near: Option<Ticket>) {
        self.slots[place].era = reading.era;
        let (call, slot) = (&self.call, &self.slots[place]);
        let wanted = Wanted {
            value_type: call.value_type,
            options: call.options,
            shape: call.shape,
            max_value_size: call.reader.settings.max_value_size,
            stamps: self.stamps.digest(slot.era, &slot.tags),
            has_fenced_tag: self.stamps.is_fenced(&slot.tags),
            optional: self.optional,
            purpose,
        };
        let record = Record::at(reading.bytes, reading.now);
        match classify(&record, reading.now, &wanted) {
            Class::Hit { hit, .. } if purpose == Purpose::FallBack => {
                self.serve(place, hit, Got::Fallback);
            }
            Class::Hit {
                hit,
                payload,
                lasts,
            } => {
                if let Some((near, ticket)) = call.reader.near.as_ref().zip(near) {
                    let (value, size) = call.value_type.keep(&hit.value, &payload);
                    let held = NearValue {
                        expected: self.expected(slot),
                        value,
                        version: hit.version,
                        counters: call.counters(Arc::clone),
                    };
                    near.admit(ticket, slot.key.as_str(), held, size, lasts);
                }
                self.serve(place, hit, Got::Hit);
            }
            Class::Miss(state, reloading) => {
                let slot = &mut self.slots[place];
                (slot.state, slot.reloading) = (state, reloading);
            }
        }
    }

    async fn lease_or_wait(&mut self, arrived: u64, purpose: Purpose) {
        let mut waiter = Waiter::new(arrived, self.optional);
        loop {
            self.lease_missing().await;
            if self.is_complete() {
                return;
            }
            let Some(shared) = waiter.wait(&self.call, &mut self.slots, &self.stamps).await else {
                return self.stop_searching(Got::Miss, State::Alone);
            };
            for (place, value) in shared {
                let version = self
                    .call
                    .row(self.slots[place].key, value.as_deref())
                    .version;
                self.serve(place, Hit { value, version }, Got::Joined);
            }
            for slot in &mut self.slots {
                if matches!(slot.state, State::Held { .. }) {
                    slot.state = State::Unread;
                }
            }
            self.read_backend(purpose).await;
        }
    }

    /// Asks for a lease on every missing key, and for the stamps that its fill will need.
    async fn lease_missing(&mut self) {
        let (reader, options) = (self.call.reader, self.call.options);
        let (places, requests) = leases::requests(&self.slots, options.lease);
        if places.is_empty() {
            return;
        }
        let (tags, mut steps) = self.stamps.renewals(options.stamp_life());
        steps.extend(requests);
        let Some((replies, leases)) = Leases::take(reader.client.clone(), steps).await else {
            reader.evictor.start_worker();
            return self.stop_searching(Got::Unavailable, State::Unleased);
        };
        self.leases = Some(leases);
        let mut replies = replies.into_iter();
        let tag_was_evicted = self.stamps.renewed(tags, &mut replies);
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
                self.serve_reloading(place, Got::Hit);
                continue;
            };
            // An audit must not compare its load with a hit that a write has since ended.
            slot.reloading.take_if(|_| tag_was_evicted);
            if let Some(digest) = self.stamps.digest(slot.era, &slot.tags) {
                let id = LoadId::new(&self.call, &slot.name, Some((lease.token, digest)));
                slot.leader = reader.loads.lead(id, self.call.began).ok();
            }
        }
    }

    fn begin_load(&mut self) -> Arc<Load> {
        self.call.counters(|counters| counters.load_began());
        self.loading_since = Some(Instant::now());
        let names = self.missing().map(|place| self.slots[place].name.clone());
        Load::inside_current(names.collect())
    }

    async fn store_and_share(&mut self, values: &[Option<&Erased>]) {
        let row =
            |(place, value): (usize, &_)| (place, self.call.row(self.slots[place].key, *value));
        let rows: SmallVec<[(usize, Row<'_>); 1]> = self.missing().zip(values).map(row).collect();
        self.end_load(Loaded::Ok, &rows);
        let began = Instant::now();
        let mut replies = self.store(&rows).await.into_iter();
        let mut replaced = Vec::new();
        for (place, row) in rows {
            let slot = &mut self.slots[place];
            let reply = slot.lease().map_or(Some(Reply::Done), |_| replies.next());
            let reply = reply.map(|reply| match reply {
                Reply::Filled(_) => Reply::Stored,
                other => other,
            });
            if reply != Some(Reply::Done) {
                self.call.report_store(row, reply, began);
            }
            let leader = slot.leader.take();
            match slot.reloading.take() {
                Some(old) if is_older(row, &old) => {
                    slot.state = State::Served(old.hit.value);
                    continue;
                }
                Some(old) if old.reason == Got::Audit && reply == Some(Reply::Stored) => {
                    replaced.push((place, row, old));
                }
                _ => {}
            }
            let end = match reply {
                Some(Reply::Older) => Ended::BelowFloor,
                _ => Ended::Loaded,
            };
            if let Some(leader) = leader {
                leader.share(|| {
                    end(row
                        .value
                        .and_then(|value| self.call.value_type.share(value)))
                });
            }
        }
        if !replaced.is_empty() {
            let replaced = replaced.into_iter();
            let replaced = replaced.map(|(place, row, old)| (&self.slots[place], row, old));
            audit::report_mismatches(&self.call, &self.stamps, replaced.collect()).await;
        }
    }

    /// Fills or abandons each lease. Returns their replies, or none if the backend failed.
    async fn store(&mut self, rows: &[(usize, Row<'_>)]) -> Vec<Reply> {
        let (call, mut longest) = (&self.call, None);
        let fill = |&(place, row): &(usize, Row<'_>)| {
            let slot = &self.slots[place];
            let (key, lease) = (slot.name.clone(), slot.lease()?);
            let stays = |old: &Reloading| is_older(row, old) || audit::passes(call, old, row);
            let digest = self.stamps.digest(slot.era, &slot.tags);
            let encode = || call.encode(row, digest, self.stamps.tag_names(&slot.tags));
            let is_new = !slot.reloading.as_deref().is_some_and(stays);
            let Some(value) = is_new.then(encode).flatten() else {
                return Some(leases::abandon((key, lease)));
            };
            longest = longest.max(Some(value.life));
            let token = lease.token;
            let action = Action::Fill { token, value };
            Some(Step { key, action })
        };
        let mut steps: Vec<Step> = rows.iter().filter_map(fill).collect();
        if steps.is_empty() {
            return Vec::new();
        }
        steps.extend(call.extend_stamps(&self.stamps, longest));
        let replies = call.reader.apply(steps).await.unwrap_or_default();
        if let Some(leases) = self.leases.take()
            && !replies.contains(&Reply::NoRoom)
        {
            leases.forget();
        }
        replies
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
            self.serve(place, reloading.hit, how);
        }
    }

    fn serve(&mut self, place: usize, hit: Hit, how: Got) {
        let (call, slot) = (&self.call, &mut self.slots[place]);
        let subject = Subject::new(slot.key.as_str(), hit.version, Some(call.began));
        call.counters(|counters| call.reader.served(counters, how, subject));
        slot.state = State::Served(hit.value);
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

    /// `rows` are the missing keys' values, if the load gave any.
    fn end_load(&mut self, how: Loaded, rows: &[(usize, Row<'_>)]) {
        let Some(began) = self.loading_since.take() else {
            return;
        };
        (self.call).counters(|counters| counters.load_ended(began.elapsed()));
        for leader in self
            .slots
            .iter_mut()
            .filter_map(|slot| slot.leader.as_mut())
        {
            leader.has_failed = how == Loaded::Error;
        }
        for (nth, place) in self.missing().enumerate() {
            let version = rows.get(nth).and_then(|(_, row)| row.version);
            (self.call).report(
                Event::Load(how),
                self.slots[place].key,
                version,
                Some(began),
            );
        }
    }
}

/// Whether a lagging replica gave an older row than the hit that was to be reloaded.
fn is_older(loaded: Row<'_>, reloading: &Reloading) -> bool {
    loaded.version.is_some() && loaded.version < reloading.hit.version
}

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        self.end_load(Loaded::Cancelled, &[]);
    }
}
