//! A fill of a lease that is alone in its key, as a compare-and-set of the whole record.
//!
//! That is a plain `SET` where the server has `IFEQ`, and elsewhere a script of four lines. Whatever
//! it leaves open, the full script decides.

use bytes::Bytes;
use cachekit::backend::{Action, Generation, Lease, Millis, NewValue, Rank, Reply, Step};
use tokio::sync::OwnedSemaphorePermit;

use super::Transport;
use super::answers::Outcome;
use super::key_list::KeyList;
use super::plain::{LEASE_LEN, TIMES, TOKEN, lease_record, value_header};
use crate::resp::{Value, begin_command, put_joined, put_number, put_word};

/// Like `SET` with `IFEQ` and `GET` for each key.
const COMPARE_AND_SET: &str = "local held = redis.call('MGET', unpack(KEYS)) \
    for i = 1, #KEYS do if held[i] == ARGV[3 * i - 2] then \
    redis.call('SET', KEYS[i], ARGV[3 * i - 1], 'PX', ARGV[3 * i]) end end \
    return held";

pub(super) struct PlainFill<'a> {
    key: &'a [u8],
    lease: Lease,
    pub value: &'a NewValue,
}

impl<'a> PlainFill<'a> {
    /// `None` if `steps` are for the full script.
    pub fn of(steps: &'a [Step], transport: &Transport) -> Option<Self> {
        let [Step { key, action }] = steps else {
            return None;
        };
        let Action::Fill { token, ref value } = *action else {
            return None;
        };
        let lease = (transport.plain.take_lease(token)).filter(|_| TIMES.contains(&value.life))?;
        Some(Self { key, lease, value })
    }
}

#[derive(Default)]
pub(super) struct Fills {
    keys: KeyList,
    each: Vec<Fill>,
    room: Vec<OwnedSemaphorePermit>,
    /// Set by `write`.
    commands: Commands,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Commands {
    #[default]
    Sets,
    Script,
}

struct Fill {
    lease: [u8; LEASE_LEN],
    version: u64,
    /// Set when it is written.
    generation: Option<Generation>,
    body: Bytes,
    life: Millis,
}

impl Fills {
    pub fn add(&mut self, fill: &PlainFill<'_>, room: Option<OwnedSemaphorePermit>) -> usize {
        let PlainFill { lease, value, .. } = *fill;
        let version = match value.rank {
            Rank::At(version) => version.get(),
            Rank::Absent | Rank::Unversioned => 0,
        };
        self.keys.push(fill.key);
        self.room.extend(room);
        self.each.push(Fill {
            lease: lease_record(lease),
            version,
            generation: None,
            body: value.body.clone(),
            life: value.life.as_millis() as Millis,
        });
        1
    }

    pub fn write(&mut self, out: &mut Vec<u8>, transport: &Transport) -> usize {
        let (count, now) = (self.each.len(), transport.clock.now_micros());
        if transport.plain.has_ifeq() {
            for (key, fill) in self.keys.iter().zip(&mut self.each) {
                begin_command(out, 8);
                put_word(out, b"SET");
                put_word(out, key);
                fill.put_record(out, now);
                put_word(out, b"IFEQ");
                put_word(out, &fill.lease);
                put_word(out, b"GET");
                put_word(out, b"PX");
                put_number(out, fill.life);
            }
            return count;
        }
        self.commands = Commands::Script;
        begin_command(out, 3 + 4 * count);
        put_word(out, b"EVAL");
        put_word(out, COMPARE_AND_SET.as_bytes());
        put_number(out, count);
        self.keys.iter().for_each(|key| put_word(out, key));
        for fill in &mut self.each {
            put_word(out, &fill.lease);
            fill.put_record(out, now);
            put_number(out, fill.life);
        }
        1
    }

    /// `None` if `replies` have the wrong shape.
    pub fn finish(&mut self, replies: &[Value]) -> Option<Outcome> {
        self.room.clear();
        let held = match (self.commands, replies) {
            (Commands::Sets, _) => replies,
            (Commands::Script, [Value::List(held)]) if held.len() == self.each.len() => held,
            (Commands::Script, refused @ [Value::Error(_)]) => refused,
            _ => return None,
        };
        let reply = |(held, fill): (&Value, &Fill)| match held {
            Value::String(held) if **held == fill.lease => Some(fill.generation.map(Reply::Filled)),
            Value::String(held) if !fill.may_be_leased(held) => Some(Some(Reply::Lost)),
            Value::Nil => Some(Some(Reply::Lost)),
            Value::String(_) | Value::Error(_) => Some(None),
            _ => None,
        };
        let replies = held.iter().zip(&self.each).map(reply);
        replies.collect::<Option<_>>().map(Outcome::Replies)
    }
}

impl Fill {
    fn put_record(&mut self, out: &mut Vec<u8>, now_micros: u64) {
        // Loads that depend on the key take it that nobody has written it since this time. That
        // holds from the lease on, and the reply to the lease has corrected the clock.
        let (header, generation) = value_header(self.version, now_micros);
        self.generation = Some(generation);
        put_joined(out, &[&header, &self.body]);
    }

    /// Whether `record` has the token, though with a floor, a value or another deadline.
    fn may_be_leased(&self, record: &[u8]) -> bool {
        record.get(TOKEN) == self.lease.get(TOKEN)
    }
}
