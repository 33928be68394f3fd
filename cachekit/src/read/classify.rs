//! What a record means to a reader. Nothing here has a side effect.

use std::borrow::Cow;
use std::time::Duration;

use super::Options;
use super::slot::{Hit, Reloading, State};
use crate::backend::Millis;
use crate::erased::ValueType;
use crate::observe::{Got, Instance};
use crate::protocol::body::{Body, Digest};
use crate::protocol::record::{self, Record, StoredValue};

/// What a reader would accept at a key.
pub(super) struct Wanted<'a> {
    pub value_type: &'a dyn ValueType,
    pub options: &'a Options,
    pub shape: u64,
    pub max_value_size: usize,
    /// The digest that the entry must carry. `None` if one of its tags has no stamp.
    pub stamps: Option<Digest>,
    pub has_fenced_tag: bool,
    /// Whether the caller can take "no such row" for an answer.
    pub optional: bool,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The caller has no function to run, so nothing is refreshed or audited.
    Get,
    Load,
    Audit,
    /// The load has failed, so an expired value will do.
    FallBack,
}

pub(super) enum Class<'r> {
    Hit {
        hit: Hit,
        payload: Cow<'r, [u8]>,
        /// Until it expires or is due for a refresh.
        lasts: Duration,
    },
    /// The key's next state, and the hit to fall back on if it is only to be reloaded.
    Miss(State, Option<Box<Reloading>>),
}

pub(super) fn classify<'r>(record: &'r Record, now: Millis, wanted: &Wanted<'_>) -> Class<'r> {
    let (value, lease) = match &record.state {
        record::State::Entry { value, lease } if !wanted.has_fenced_tag => (value.as_ref(), *lease),
        record::State::Stamp(_) => (None, None),
        _ => return Class::Miss(State::Unleased(Got::Fenced), None),
    };
    let lease = lease.filter(|lease| lease.deadline > now);
    let usable = value.and_then(|value| wanted.usable(value, now));
    let mut reloading = None;
    if let Some((body, age)) = &usable
        && let Some((hit, payload)) = wanted.decode(record, body, *age)
    {
        let Some(reason) = wanted.reason_to_reload(*age).filter(|_| lease.is_none()) else {
            let fresh_for = Duration::from_millis(body.head.fresh_for);
            let reload_at = fresh_for.min(wanted.options.refresh_after.unwrap_or(fresh_for));
            let lasts = reload_at.saturating_sub(*age);
            return Class::Hit {
                hit,
                payload,
                lasts,
            };
        };
        let writer = Instance(body.head.instance);
        reloading = Some(Box::new(Reloading {
            hit,
            writer,
            reason,
        }));
    }
    let state = match lease {
        Some(lease) => State::Held {
            token: lease.token,
            remaining: Duration::from_millis(lease.deadline - now),
        },
        None => State::Missing {
            replaces: value.map(StoredValue::head),
            keep_value: usable.is_some(),
        },
    };
    Class::Miss(state, reloading)
}

impl Wanted<'_> {
    /// The value's body and age, if it is of this type, was not evicted, and may still be served.
    fn usable<'r>(&self, value: &'r StoredValue, now: Millis) -> Option<(Body<'r>, Duration)> {
        let body = Body::parse(value.body())?;
        let age = Duration::from_millis(now.saturating_sub(value.written()));
        let usable = body.head.shape == self.shape
            && Some(body.head.stamps) == self.stamps
            && (self.optional || !body.head.absent)
            && age < Duration::from_millis(body.head.fresh_for) + self.options.stale_if_error;
        usable.then_some((body, age))
    }

    /// Decodes a usable value, if it is fresh enough for the purpose.
    fn decode<'r>(
        &self,
        record: &Record,
        body: &Body<'r>,
        age: Duration,
    ) -> Option<(Hit, Cow<'r, [u8]>)> {
        if self.purpose != Purpose::FallBack && age >= Duration::from_millis(body.head.fresh_for) {
            return None;
        }
        let payload = body.payload(self.max_value_size)?;
        let value = match body.head.absent {
            true => None,
            false => Some(self.value_type.decode(&payload)?),
        };
        let version = body.head.versioned.then_some(record.version);
        Some((Hit { value, version }, payload))
    }

    fn reason_to_reload(&self, age: Duration) -> Option<Got> {
        let is_old = self.options.refresh_after.is_some_and(|after| age >= after);
        match self.purpose {
            Purpose::Load | Purpose::Audit if is_old => Some(Got::Refresh),
            Purpose::Audit => Some(Got::Audit),
            _ => None,
        }
    }
}
