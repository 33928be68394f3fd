//! The flow of one read, for one key or many.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::enclosure::{Enclosed, enclose};
use super::entry::Settings;
use super::flights::Pilot;
use super::kind::{Cached, Kind};
use super::lease::Leases;
use super::look::Purpose;
use super::stamps::{Stamps, TagList};
use super::wait::Waiting;
use crate::backend::{Lease, Token};
use crate::context::Mode;
use crate::observe::{Event, Got, Instance, Loaded, Subject, TemplateCounters};
use crate::write::{Debt, Target};
use crate::{Cache, Key, Version};

pub(super) struct Lookup<'k> {
    pub cache: &'k Cache,
    pub settings: &'k mut Settings,
    pub kind: &'k dyn Kind,
    /// The type's fingerprint and the schema.
    pub shape: u64,
    pub items: SmallVec<[Item; 1]>,
    pub stamps: Stamps,
    pub template: &'static str,
    pub began: Instant,
    /// Loads that this instance had begun without a lease when this call arrived.
    pub arrived: u64,
    pub leases: Option<Leases>,
    loading_since: Option<Instant>,
}

/// One key of the call.
pub(super) struct Item {
    pub name: Bytes,
    pub tags: TagList,
    /// That of the server which last answered for it.
    pub era: u64,
    pub status: Status,
    pub extra: Option<Box<Extra>>,
}

/// What only a key that was no plain hit needs.
#[derive(Default)]
pub(super) struct Extra {
    /// A hit that is loaded all the same, to refresh or audit it.
    pub current: Option<Current>,
    /// Lets other callers share this call's load.
    pub pilot: Option<Pilot>,
    /// The lease that this call last waited for.
    pub awaited: Option<Token>,
}

pub(super) struct Current {
    pub value: Cached,
    pub version: Option<Version>,
    pub writer: Instance,
    pub reason: Got,
}

pub(super) enum Status {
    Unread,
    Found(Cached),
    /// Nothing usable is there, and nobody is loading it.
    Open {
        replaces: Option<Bytes>,
        keep_value: bool,
    },
    /// Another call is loading it.
    Held {
        token: Token,
        remaining: Duration,
    },
    /// This call is to load and store it.
    Leased(Lease),
    /// It must be loaded, and cannot be stored.
    Unvouched(Got),
    /// This call loads it for itself alone.
    Apart(Got),
}

impl<'k> Lookup<'k> {
    pub fn one(
        cache: &'k Cache,
        settings: &'k mut Settings,
        kind: &'k dyn Kind,
        key: &Key,
    ) -> Self {
        Self::new(cache, settings, kind, std::slice::from_ref(key), &[])
    }

    pub fn new(
        cache: &'k Cache,
        settings: &'k mut Settings,
        kind: &'k dyn Kind,
        keys: &[Key],
        own_tags: &[(usize, Key)],
    ) -> Self {
        let inner = &cache.inner;
        // An entry whose tag could not be built would miss that tag's evictions.
        let around = settings.bypass
            || !inner.config.enabled
            || !settings.tags.iter().all(Key::is_usable)
            || !own_tags.iter().all(|(_, tag)| tag.is_usable());
        let mut arena = BytesMut::new();
        let item = |key: &Key| Item {
            name: match keys.len() {
                1 => inner.namespace.entry(key),
                _ => inner.namespace.entry_in(key, &mut arena),
            },
            tags: TagList::new(),
            era: 0,
            status: match key.is_usable() && !around {
                true => Status::Unread,
                false => Status::Apart(Got::Bypass),
            },
            extra: None,
        };
        let mut items: SmallVec<[Item; 1]> = keys.iter().map(item).collect();
        let mut stamps = Stamps::new(&inner.namespace, settings.tags.iter().map(Key::as_str));
        stamps.add_own(&inner.namespace, own_tags, |place, tag| {
            items[place].tags.push(tag)
        });
        Self {
            shape: kind.fingerprint().wrapping_add(settings.schema.into()),
            template: keys.first().map_or("(none)", Key::template),
            began: Instant::now(),
            arrived: inner.flights.arrive(),
            leases: None,
            loading_since: None,
            cache,
            settings,
            kind,
            items,
            stamps,
        }
    }

    /// Finds what is cached or is being loaded by others, and leases what it can of the rest.
    pub async fn find(&mut self, optional: bool) {
        self.settings.optional = optional;
        match Mode::current() {
            Mode::Normal => self.look_near(),
            Mode::Bypass => self.give_up(|| Status::Apart(Got::Bypass)),
            Mode::Reload => Box::pin(self.evict_first()).await,
        }
        let mut waiting = Waiting::default();
        while self.any(|status| matches!(status, Status::Unread)) {
            self.look(Purpose::Serve).await;
            if self.is_complete() {
                return;
            }
            // Boxed, to keep all that a hit does not need out of its future.
            Box::pin(async {
                self.lease().await;
                self.wait(&mut waiting).await;
            })
            .await;
        }
        self.report_misses();
    }

    /// Finds what is cached, and no more.
    pub async fn peek(&mut self) {
        self.settings.refresh_after = None;
        self.settings.audited = Some(false);
        if Mode::current() == Mode::Normal {
            self.look_near();
            self.look(Purpose::Serve).await;
        }
        self.report_misses();
    }

    /// Wraps the function's body. Its result goes to `fill`, or is followed by a `fall_back`.
    pub fn load<F: Future>(&mut self, body: F) -> Enclosed<F> {
        self.counters(|counters| counters.load_began());
        self.loading_since = Some(Instant::now());
        let names = self.missing().map(|place| self.items[place].name.clone());
        enclose(names.collect(), body)
    }

    /// The load failed. A hit that it was only to refresh or audit still holds.
    pub fn fall_back_to_current(&mut self) {
        self.end_load(Loaded::Error, &[]);
        for place in 0..self.items.len() {
            self.serve_current(place, Got::Fallback);
        }
    }

    /// The load failed. Reads again, since a write may have evicted an entry meanwhile.
    pub async fn fall_back_to_expired(&mut self) {
        self.end_load(Loaded::Error, &[]);
        for item in &mut self.items {
            if !matches!(item.status, Status::Found(_) | Status::Apart(Got::Bypass)) {
                item.status = Status::Unread;
            }
        }
        self.look(Purpose::FallBack).await;
    }

    async fn evict_first(&mut self) {
        self.settings.audited = Some(false);
        if self.cache.trusts_backend() {
            let unread = self
                .items
                .iter()
                .filter(|item| matches!(item.status, Status::Unread));
            let mut debt = Debt::new(self.cache.clone());
            debt.targets
                .extend(unread.map(|item| Target::new(item.name.clone(), "(reload)")));
            debt.pay().await;
        }
    }

    /// The places of the keys that have no value yet.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.items.len()).filter(|&place| !matches!(self.items[place].status, Status::Found(_)))
    }

    pub fn is_complete(&self) -> bool {
        self.missing().next().is_none()
    }

    pub fn any(&self, matches: impl Fn(&Status) -> bool) -> bool {
        self.items.iter().any(|item| matches(&item.status))
    }

    pub fn take_found(&mut self, place: usize) -> Option<Cached> {
        match &mut self.items[place].status {
            Status::Found(value) => Some(mem::take(value)),
            _ => None,
        }
    }

    /// Ends the search for every key whose fate is still open.
    pub fn give_up(&mut self, status: impl Fn() -> Status) {
        for place in 0..self.items.len() {
            if let Status::Unread | Status::Open { .. } | Status::Held { .. } =
                self.items[place].status
            {
                self.set_unleased(place, status());
            }
        }
    }

    /// Without a lease there is nothing to refresh or audit, so such a hit is served as it is.
    pub fn set_unleased(&mut self, place: usize, status: Status) {
        self.items[place].status = status;
        self.serve_current(place, Got::Hit);
    }

    fn serve_current(&mut self, place: usize, how: Got) {
        let extra = self.items[place].extra.as_mut();
        if let Some(current) = extra.and_then(|extra| extra.current.take()) {
            self.serve(place, current.value, current.version, how);
        }
    }

    pub fn serve(&mut self, place: usize, value: Cached, version: Option<Version>, how: Got) {
        self.items[place].status = Status::Found(value);
        self.report(place, Event::Get(how), version, self.began);
    }

    fn report_misses(&self) {
        for place in self.missing() {
            let item = &self.items[place];
            let got = match (&item.status, item.current()) {
                (_, Some(current)) => current.reason,
                (Status::Unvouched(got) | Status::Apart(got), _) => *got,
                _ => Got::Miss,
            };
            self.report(place, Event::Get(got), None, self.began);
        }
    }

    /// `versions` are those of the missing keys' values, as far as they are known.
    pub fn end_load(&mut self, how: Loaded, versions: &[Option<Version>]) {
        let Some(began) = self.loading_since.take() else {
            return;
        };
        self.counters(|counters| counters.load_ended(began.elapsed()));
        for (nth, place) in self.missing().enumerate() {
            let version = versions.get(nth).copied().flatten();
            self.report(place, Event::Load(how), version, began);
        }
    }

    pub fn counters<T>(&self, with: impl FnOnce(&Arc<TemplateCounters>) -> T) -> T {
        self.cache.inner.observer.counters(self.template, with)
    }

    pub fn report(&self, place: usize, event: Event, version: Option<Version>, began: Instant) {
        let subject = Subject {
            name: &self.items[place].name,
            version,
            began,
        };
        self.cache
            .inner
            .observer
            .read(self.template, event, subject);
    }
}

impl Drop for Lookup<'_> {
    fn drop(&mut self) {
        self.end_load(Loaded::Cancelled, &[]);
    }
}

impl Item {
    pub fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    pub fn current(&self) -> Option<&Current> {
        self.extra.as_ref()?.current.as_ref()
    }
}
