//! What a record means to a reader. Nothing here has a side effect.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Buf;

use super::related::{Known, Related};
use super::slot::State;
use super::{Call, Options};
use crate::backend::Millis;
use crate::erased::{Cached, ValueType};
use crate::observe::Got;
use crate::protocol::body::{Body, Digest, Head};
use crate::protocol::found::Found;
use crate::protocol::record::{self, StoredValue};
use crate::sources::Dependency;
use crate::version::Version;

/// What a reader would accept at a key.
pub(super) struct Wanted<'a> {
    pub value_type: &'a dyn ValueType,
    pub options: &'a Options,
    pub shape: u64,
    pub max_value_size: usize,
    /// The digest that the entry must carry. `None` if one of its tags has no stamp.
    pub stamps: Option<Digest>,
    pub has_fenced_tag: bool,
    /// The key is this reader's sibling, so whatever it cannot use there it replaces.
    pub is_sibling: bool,
    /// Whether the caller can take "no such row" for an answer.
    pub optional: bool,
    pub call: &'a Call<'a>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The caller has no function to run, so nothing is refreshed or audited.
    Get,
    Load,
    Audit,
    /// The function reads in an older transaction. The key's generation must stay, to show its age.
    Snapshot,
    /// The load has failed, so an expired value will do.
    FallBack,
}

pub(super) enum Class<'r> {
    Hit(Served<'r>),
    /// The key's next state. If it holds a hit that is to be reloaded, also that hit and the reason.
    Miss(State, Option<(Served<'r>, Got)>),
    /// It holds a mark or another variant's value, which must stay. The entry is at the sibling.
    Taken,
    /// It depends on these keys, and some have not been read.
    Unread(Vec<Dependency>),
}

/// A value that may be served.
pub(super) struct Served<'r> {
    pub value: Cached,
    pub version: Option<Version>,
    pub body: Body<'r>,
    pub payload: Cow<'r, [u8]>,
    pub is_unlisted: bool,
    pub written: Millis,
    pub age: Duration,
    /// The time until it expires.
    pub fresh_for: Duration,
    /// The time until it expires or is due for a refresh.
    pub reload_in: Duration,
}

/// What a stored value is to a reader.
enum Use<'r> {
    Serve(Served<'r>),
    /// It has expired, and may stand in for a load that fails.
    Keep,
    Replace,
    OtherVariant,
    Unread(Vec<Dependency>),
}

pub(super) fn classify<'r>(
    found: &'r Found<impl Buf + AsRef<[u8]>>,
    wanted: &Wanted<'_>,
    related: &Related,
) -> Class<'r> {
    let (value, lease) = match &found.record.state {
        _ if wanted.has_fenced_tag => return Class::Miss(State::Unleased(Got::Fenced), None),
        record::State::Fence { .. } => return Class::Miss(State::Unleased(Got::Fenced), None),
        record::State::Stamp(_) if wanted.is_sibling => (None, None),
        record::State::Stamp(_) => return Class::Taken,
        record::State::Entry { value, lease } => (value.as_ref(), *lease),
    };
    let lease = lease.filter(|lease| lease.deadline > found.now);
    let (keep_value, reload) = match value.map(|value| wanted.use_of(value, found, related)) {
        Some(Use::Serve(served)) => match wanted.reason_to_reload(served.age) {
            Some(reason) if lease.is_none() => (true, Some((served, reason))),
            _ => return Class::Hit(served),
        },
        Some(Use::Unread(dependencies)) => return Class::Unread(dependencies),
        Some(Use::OtherVariant) if !wanted.is_sibling => return Class::Taken,
        Some(_) if wanted.purpose == Purpose::Snapshot && !wanted.is_sibling => {
            return Class::Taken;
        }
        Some(Use::Keep) => (true, None),
        _ => (false, None),
    };
    let state = match lease {
        Some(lease) => State::Held {
            token: lease.token,
            remaining: Duration::from_millis(lease.deadline - found.now),
        },
        None => State::Missing {
            replaces: value.map(StoredValue::head),
            keep_value,
        },
    };
    Class::Miss(state, reload)
}

/// Whether a writer or 0.1.0 stored the value, and did not say what it was built from.
fn is_unlisted(head: Head, found: &Found<impl Buf + AsRef<[u8]>>) -> bool {
    head.is_unloaded || found.record.is_from_first_release()
}

impl Wanted<'_> {
    fn use_of<'r, B: Buf + AsRef<[u8]>>(
        &self,
        stored: &'r StoredValue<B>,
        found: &Found<B>,
        related: &Related,
    ) -> Use<'r> {
        let Some(body) = Body::parse(stored.body()).filter(|body| body.head.fresh_for > 0) else {
            return Use::Replace;
        };
        let head = body.head;
        if head.shape != self.shape || !self.options.variant.accepts(head.variant) {
            return Use::OtherVariant;
        }
        if Some(head.stamps) != self.stamps {
            return Use::Replace;
        }
        let age = Duration::from_millis(found.now.saturating_sub(stored.written()));
        let ttl = Duration::from_millis(head.fresh_for);
        if age >= ttl + self.options.stale_if_error || (head.absent && !self.optional) {
            return Use::Replace;
        }
        if is_unlisted(head, found) && !self.trusts_unlisted(head) {
            return Use::OtherVariant;
        }
        for dependency in body.dependencies() {
            match related.is_current(&dependency) {
                Some(true) => {}
                // Two entries that name each other's keys would end each other at every load.
                // At a sibling, this one is loaded again without changing its key's generation.
                Some(false) if dependency.is_named && related.holds_value(&dependency.name) => {
                    return Use::OtherVariant;
                }
                Some(false) => return Use::Replace,
                None => return Use::Unread(body.dependencies().collect()),
            }
        }
        if age >= ttl && self.purpose != Purpose::FallBack {
            return Use::Keep;
        }
        let decode = |payload: Cow<'r, [u8]>| match head.absent {
            true => Some((None, payload)),
            false => Some((Some(self.value_type.decode(&payload)?), payload)),
        };
        // Some types show a change of shape only when they are decoded.
        let Some((value, payload)) = body.payload(self.max_value_size).and_then(decode) else {
            return Use::OtherVariant;
        };
        let reload_at = ttl.min(self.options.refresh_after.unwrap_or(ttl));
        let served = Served {
            value,
            version: head.versioned.then_some(found.record.version),
            body,
            payload,
            is_unlisted: is_unlisted(head, found),
            written: stored.written(),
            age,
            fresh_for: ttl.saturating_sub(age),
            reload_in: reload_at.saturating_sub(age),
        };
        Use::Serve(served)
    }

    /// Such a value may hold rows that the function would have named. A writer's is trusted only
    /// once the function has run here, since nothing else shows what it calls.
    fn trusts_unlisted(&self, head: Head) -> bool {
        match self.call.known_dependencies() {
            Known::Nothing => !head.is_unloaded || self.purpose == Purpose::Get,
            Known::HasNone => true,
            Known::HasSome => false,
        }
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
