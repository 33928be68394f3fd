//! A lease on an empty key as a plain `SET`, which costs a server much less than a script does.
//!
//! The token is minted here, each time that a command is written, and is used only if that very
//! command succeeds. So a call that is sent again cannot bring a token back. Whatever else the server
//! answers, the script decides.

use cachekit::backend::{Action, Lease, Millis, Reply, Step, Token};

use super::Transport;
use super::answers::Outcome;
use super::clock::server_time;
use super::key_list::KeyList;
use super::plain::{TIMES, lease_for, lease_record};
use crate::resp::{Value, begin_command, put_command, put_number, put_word};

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
        let are_usual = TIMES.contains(&term) && TIMES.contains(&life);
        let [term, life] = [term, life].map(|time| time.as_millis() as Millis);
        let terms = Terms { nonce, term, life };
        (are_usual && transport.plain.may_lease(transport)).then_some(Self { key, terms })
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
            begin_command(out, 6);
            put_word(out, b"SET");
            put_word(out, key);
            put_word(out, &lease_record(self.lease(terms)));
            put_word(out, b"NX");
            put_word(out, b"PX");
            put_number(out, terms.life);
        }
        // A plain fill must not date its value before its lease.
        put_command(out, &["TIME"]);
        self.terms.len() + 1
    }

    /// `None` if `replies` have the wrong shape.
    pub fn finish(&self, replies: &[Value], transport: &Transport) -> Option<Outcome> {
        let (time, replies) = replies.split_last()?;
        if let Value::Error(_) = time {
            transport.plain.lease_failed();
            return Some(Outcome::Replies(Vec::new()));
        }
        transport.clock.has_passed(server_time(time)?);
        let reply = |(reply, terms): (&Value, &Terms)| match reply {
            _ if reply.is_status("OK") => {
                let lease = self.lease(terms);
                transport.plain.remember(lease.token, terms.term);
                Some(Some(Reply::Leased(lease)))
            }
            Value::Nil | Value::Error(_) => {
                transport.plain.lease_failed();
                Some(None)
            }
            _ => None,
        };
        let replies = replies.iter().zip(&self.terms).map(reply);
        replies.collect::<Option<_>>().map(Outcome::Replies)
    }

    fn lease(&self, &Terms { nonce, term, .. }: &Terms) -> Lease {
        let minted = self.minted;
        lease_for(Token { nonce, minted }, term)
    }
}
