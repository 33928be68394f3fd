//! Looking for values: in the near cache, then with one read of the backend.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::kind::Cached;
use super::lookup::{Current, Item, Lookup, Status};
use crate::Version;
use crate::backend::{Millis, Reading};
use crate::near::{NearValue, Ticket};
use crate::observe::{Got, Instance};
use crate::protocol::body::Body;
use crate::protocol::record::{Record, State, StoredValue};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Serve,
    /// The load has failed, so an expired value will do.
    FallBack,
    /// Only the stamps and the eras matter.
    Store,
}

/// Leave to copy a hit into the near cache, for no longer than `limit`.
struct Admission {
    ticket: Ticket,
    limit: Duration,
}

struct Hit<'v> {
    value: Cached,
    payload: Cow<'v, [u8]>,
    /// Until it expires or is due for a refresh.
    lasts: Duration,
}

impl Lookup<'_> {
    pub fn look_near(&mut self) {
        if self.settings.audited.is_some() {
            return;
        }
        let audited = *self.settings.audited.insert(self.cache.picks_for_audit());
        let wanted = self.settings.near && !audited && self.cache.trusts_backend();
        let Some(near) = self.cache.inner.near.clone().filter(|_| wanted) else {
            return;
        };
        for place in 0..self.items.len() {
            let item = &self.items[place];
            let key = self.cache.inner.namespace.text(&item.name);
            let copy = |held: &NearValue| {
                self.accepts(held.value.is_none())
                    .then(|| (held.value.clone(), held.version))
            };
            if matches!(item.status, Status::Unread)
                && let Some((value, version)) =
                    near.get(key, (self.kind.id(), self.settings.schema), copy)
            {
                self.serve(place, value, version, Got::NearHit);
            }
        }
    }

    /// Reads every unread key together with the stamps, and judges what it finds.
    pub async fn look(&mut self, purpose: Purpose) {
        let unread = || {
            self.items
                .iter()
                .filter(|item| matches!(item.status, Status::Unread))
        };
        if unread().next().is_none() {
            return;
        }
        if !self.cache.trusts_backend() {
            return self.give_up(|| Status::Unvouched(Got::Unavailable));
        }
        let near = self.cache.inner.near.as_deref();
        let near = near.filter(|_| self.settings.near && purpose == Purpose::Serve);
        let tickets: Vec<Ticket> = near.map_or_else(Vec::new, |near| {
            let now = Instant::now();
            let ticket =
                |item: &Item| near.ticket(now, &item.name, self.stamps.tag_names(&item.tags));
            unread().map(ticket).collect()
        });
        let window = near.and_then(|near| near.strict_window());

        let mut names = Vec::with_capacity(self.items.len() + self.stamps.names().len() + 1);
        names.extend(window.map(|_| self.cache.inner.namespace.window.clone()));
        names.extend(self.stamps.names());
        names.extend(unread().map(|item| item.name.clone()));
        let Ok(readings) = self.cache.read(names).await else {
            return self.give_up(|| Status::Unvouched(Got::Unavailable));
        };

        let mut readings = readings.into_iter();
        let recorded =
            window.and_then(|window| Some(self.cache.judge_window(window, readings.next()?)));
        let limit = recorded
            .as_ref()
            .map_or(Duration::MAX, |recorded| recorded.honoured_for);
        let mut admissions = tickets
            .into_iter()
            .map(|ticket| Admission { ticket, limit });
        self.stamps.take_in(&mut readings);
        for place in 0..self.items.len() {
            if matches!(self.items[place].status, Status::Unread)
                && let Some(reading) = readings.next()
            {
                self.judge(place, reading, purpose, admissions.next());
            }
        }
        if let Some(renewal) = recorded.and_then(|recorded| recorded.renewal) {
            Box::pin(self.cache.record_window(renewal)).await;
        }
    }

    fn judge(&mut self, place: usize, reading: Reading, purpose: Purpose, near: Option<Admission>) {
        let now = reading.now;
        let record = Record::at(reading.bytes, now);
        let item = &mut self.items[place];
        item.era = reading.era;
        let (value, lease) = match record.state {
            State::Entry { value, lease } if !self.stamps.is_fenced(&item.tags) => (value, lease),
            State::Entry { .. } | State::Fence { .. } => {
                item.status = Status::Unvouched(Got::Fenced);
                return;
            }
            State::Stamp(_) => (None, None),
        };
        let lease = lease.filter(|lease| lease.deadline > now);
        let usable = value
            .as_ref()
            .and_then(|value| self.usable(place, value, now));
        let keep_value = usable.is_some();
        if let Some((body, age)) = usable
            && let Some(hit) = self.open(&body, age, purpose)
        {
            let version = body.head.versioned.then_some(record.version);
            if purpose == Purpose::FallBack {
                return self.serve(place, hit.value, version, Got::Fallback);
            }
            let Some(reason) = self.reason_to_reload(age).filter(|_| lease.is_none()) else {
                if let Some(admission) = near {
                    self.admit(place, admission, &hit, version);
                }
                return self.serve(place, hit.value, version, Got::Hit);
            };
            self.items[place].extra().current = Some(Current {
                value: hit.value,
                version,
                writer: Instance(body.head.instance),
                reason,
            });
        }
        self.items[place].status = match lease {
            Some(lease) => Status::Held {
                token: lease.token,
                remaining: Duration::from_millis(lease.deadline - now),
            },
            None => Status::Open {
                replaces: value.as_ref().map(StoredValue::head),
                keep_value,
            },
        };
    }

    /// The value's body and age, if it is of this type, was not evicted, and may still be served.
    fn usable<'v>(
        &self,
        place: usize,
        value: &'v StoredValue,
        now: Millis,
    ) -> Option<(Body<'v>, Duration)> {
        let item = &self.items[place];
        let body = Body::parse(value.body())?;
        let age = Duration::from_millis(now.saturating_sub(value.written()));
        let head = body.head;
        let usable = head.shape == self.shape
            && Some(head.stamps) == self.stamps.digest(item.era, &item.tags)
            && self.accepts(head.absent)
            && age < Duration::from_millis(head.fresh_for) + self.settings.stale_if_error;
        usable.then_some((body, age))
    }

    /// Decodes a usable value, if it is fresh enough for the purpose.
    fn open<'v>(&self, body: &Body<'v>, age: Duration, purpose: Purpose) -> Option<Hit<'v>> {
        let fresh_for = Duration::from_millis(body.head.fresh_for);
        if purpose == Purpose::Store || (purpose == Purpose::Serve && age >= fresh_for) {
            return None;
        }
        let payload = body.payload(self.cache.inner.config.max_value_size)?;
        let value = match body.head.absent {
            true => None,
            false => Some(self.kind.decode(&payload)?),
        };
        let reload_at = fresh_for.min(self.settings.refresh_after.unwrap_or(fresh_for));
        Some(Hit {
            value,
            payload,
            lasts: reload_at.saturating_sub(age),
        })
    }

    fn reason_to_reload(&self, age: Duration) -> Option<Got> {
        let is_old = self
            .settings
            .refresh_after
            .is_some_and(|after| age >= after);
        let is_audited = self.settings.auditable && self.settings.audited == Some(true);
        is_old
            .then_some(Got::Refresh)
            .or(is_audited.then_some(Got::Audit))
    }

    fn admit(&self, place: usize, admission: Admission, hit: &Hit<'_>, version: Option<Version>) {
        let inner = &self.cache.inner;
        let life = hit.lasts.min(admission.limit);
        if let Some(near) = inner.near.as_ref().filter(|_| !life.is_zero()) {
            let held = NearValue {
                kind: (self.kind.id(), self.settings.schema),
                value: hit.value.clone(),
                version,
                counters: self.counters(Arc::clone),
            };
            let key = inner.namespace.text(&self.items[place].name);
            near.admit(admission.ticket, key, held, &hit.payload, life);
        }
    }

    pub fn accepts(&self, absent: bool) -> bool {
        self.settings.optional || !absent
    }
}
