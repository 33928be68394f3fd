//! Taking leases, and giving back those that are not filled.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;

use super::Reader;
use super::slot::{Slot, State};
use crate::backend::{Action, Lease, Reply, Step};
use crate::client::{Caller, Replies, Steps};
use crate::few::{Few, few};
use crate::protocol::nonce;
use crate::task::{spawn, to_completion};

/// A token outlives its deadline by this much, so that a slow load can still fill.
const TOKEN_LINGERS: Duration = Duration::from_secs(600);

/// Leases that are given back when dropped, so that no waiter sits out their deadline.
pub(super) struct Leases {
    pub reader: Arc<Reader>,
    held: Few<(Bytes, Lease)>,
}

/// For each key template, how many reads in a row have needed nothing but a lease on an empty key.
/// Templates share a count by chance, which costs only time.
#[derive(Default)]
pub(crate) struct MissStreaks([AtomicU8; 32]);

impl MissStreaks {
    const LONG: u8 = 8;

    #[inline]
    fn of(&self, template: &'static str) -> &AtomicU8 {
        &self.0[template.as_ptr().addr() % 31]
    }

    /// Whether the next read is so likely to miss that it had better ask for its lease at once.
    #[inline]
    pub(super) fn is_long(&self, template: &'static str) -> bool {
        self.of(template).load(Relaxed) >= Self::LONG
    }

    #[inline]
    pub(super) fn count(&self, template: &'static str, goes_on: bool) {
        let before = self.of(template).load(Relaxed);
        let after = if goes_on {
            Self::LONG.min(before + 1)
        } else {
            0
        };
        if after != before {
            self.of(template).store(after, Relaxed);
        }
    }
}

/// One step for each missing key.
pub(super) fn requests(slots: &[Slot<'_>], term: Duration) -> impl Iterator<Item = Step> {
    let nonce = nonce();
    slots.iter().filter_map(move |slot| {
        let State::Missing {
            replaces,
            keep_value,
        } = &slot.state
        else {
            return None;
        };
        let key = slot.location().clone();
        let action = request(nonce, term, replaces.clone(), *keep_value);
        Some(Step { key, action })
    })
}

pub(super) fn request(
    nonce: u64,
    term: Duration,
    replaces: Option<Bytes>,
    keep_value: bool,
) -> Action {
    Action::Lease {
        nonce,
        term,
        life: term + TOKEN_LINGERS,
        replaces,
        keep_value,
    }
}

pub(super) fn abandon((key, lease): (Bytes, Lease)) -> Step {
    let action = Action::Abandon(lease);
    Step { key, action }
}

impl Leases {
    /// Finishes even if its caller is dropped: only the replies tell which leases to give back.
    pub fn take(
        reader: &Arc<Reader>,
        steps: Steps,
    ) -> impl Future<Output = Option<(Replies, Self)>> + use<> {
        let reader = reader.clone();
        to_completion(async move {
            let replies = reader.client.apply(Caller::Reader, &steps).await;
            let replies = reader.unless_failed(replies)?;
            let granted = |(step, reply): (Step, &Reply)| match reply {
                Reply::Leased(lease) => Some((step.key, *lease)),
                _ => None,
            };
            let held = few(steps.into_iter().zip(&replies).filter_map(granted));
            Some((replies, Self { reader, held }))
        })
    }

    /// Takes the replies to the steps that fill or abandon them.
    pub fn settle(&mut self, replies: &[Reply]) {
        // A full server leaves a lease in place.
        if !replies.contains(&Reply::NoRoom) {
            self.held.clear();
        }
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        if !self.held.is_empty() && self.reader.client.is_trusted() {
            let client = self.reader.client.clone();
            let steps = Vec::from_iter(mem::take(&mut self.held).into_iter().map(abandon));
            spawn(async move { client.apply(Caller::Reader, &steps).await });
        }
    }
}
