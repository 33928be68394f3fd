//! A lease on an empty key as a plain `SET`, which costs a server much less than a script does.
//!
//! The token is minted here, each time that a command is written, and is used only if that very
//! command succeeds. So a call that is sent again cannot bring a token back. Whatever else the server
//! answers, the script decides.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use cachekit::backend::{Action, Lease, Millis, Reply, Step, Token};

use super::Transport;
use super::answers::Outcome;
use super::key_list::KeyList;
use crate::resp::{Value, begin_command, put_joined, put_number, put_word};

/// A lease's deadline comes from the estimate of the server's clock, so it may be this much early.
const CLOCK_ERROR: Duration = Duration::from_millis(10);
/// Beside these, that error is small and the times fit their fields.
const TIMES: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(1 << 30);
/// A key that was not empty cost a second round trip, so this many leases then go to the script.
const SKIPPED_AFTER_FAILURE: usize = 16;
/// A record that holds a lease and no floor starts with this. See docs/formats.md.
const HEADER: [u8; 16] = [0xC1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// How many of the next leases go to the script.
pub(super) struct LeasesToSkip(AtomicUsize);

impl Default for LeasesToSkip {
    /// The first lease loads the script, so that no large fill is sent twice for want of it.
    fn default() -> Self {
        Self(AtomicUsize::new(1))
    }
}

pub(super) struct PlainLease<'a> {
    key: &'a [u8],
    terms: Terms,
}

#[derive(Clone, Copy)]
struct Terms {
    nonce: u64,
    term: Millis,
    life: Millis,
}

impl<'a> PlainLease<'a> {
    /// `None` if `steps` are for the script.
    pub fn of(steps: &'a [Step], transport: &Transport) -> Option<Self> {
        let [Step { key, action }] = steps else {
            return None;
        };
        let Action::Lease {
            nonce,
            term,
            life,
            replaces: None,
            ..
        } = *action
        else {
            return None;
        };
        let to_skip = &transport.leases_to_skip.0;
        let is_skipped = to_skip.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        // With hidden shards, the clock that is known may be another shard's.
        let knows_the_time = !transport.is_sharded() && transport.clock.is_within(CLOCK_ERROR);
        let are_usual = TIMES.contains(&term) && TIMES.contains(&life);
        let [term, life] = [term, life].map(|time| time.as_millis() as Millis);
        let terms = Terms { nonce, term, life };
        (is_skipped.is_err() && knows_the_time && are_usual).then_some(Self { key, terms })
    }
}

#[derive(Default)]
pub(super) struct Leases {
    keys: KeyList,
    terms: Vec<Terms>,
    minted: u64,
}

impl Leases {
    pub fn add(&mut self, lease: &PlainLease<'_>) -> usize {
        self.keys.push(lease.key);
        self.terms.push(lease.terms);
        1
    }

    pub fn write(&mut self, out: &mut Vec<u8>, transport: &Transport) -> usize {
        self.minted = transport.clock.now_micros();
        for (key, terms) in self.keys.iter().zip(&self.terms) {
            let Lease { token, deadline } = self.lease(terms);
            let words = [token.nonce, token.minted, deadline].map(u64::to_be_bytes);
            begin_command(out, 6);
            put_word(out, b"SET");
            put_word(out, key);
            put_joined(out, &[&HEADER, &words[0], &words[1], &words[2][2..]]);
            put_word(out, b"NX");
            put_word(out, b"PX");
            put_number(out, terms.life);
        }
        self.terms.len()
    }

    /// `None` if `replies` have the wrong shape.
    pub fn finish(&self, replies: &[Value], transport: &Transport) -> Option<Outcome> {
        let reply = |(reply, terms): (&Value, _)| match reply {
            _ if reply.is_status("OK") => Some(Some(Reply::Leased(self.lease(terms)))),
            Value::Nil | Value::Error(_) => {
                (transport.leases_to_skip.0).store(SKIPPED_AFTER_FAILURE, Relaxed);
                Some(None)
            }
            _ => None,
        };
        let replies = replies.iter().zip(&self.terms).map(reply);
        replies.collect::<Option<_>>().map(Outcome::Replies)
    }

    fn lease(&self, &Terms { nonce, term, .. }: &Terms) -> Lease {
        let minted = self.minted;
        Lease {
            token: Token { nonce, minted },
            deadline: minted / 1000 + term,
        }
    }
}
