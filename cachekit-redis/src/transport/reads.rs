//! Several callers' reads as few commands, which name each key once.

use std::mem;

use cachekit::backend::{HEAD_LEN, Reading};
use foldhash::{HashMap, HashMapExt};

use super::answers::Outcome;
use super::key_list::KeyList;
use super::{Part, Transport};
use crate::resp::{Value, begin_command, put_command, put_number, put_word};
use crate::script::Proof;

/// Among this many keys, a search finds a repeated one sooner than a hash table does.
const FEW_KEYS: usize = 8;

pub(super) struct Reads {
    keys: KeyList,
    pub part: Part,
    asking: bool,
    /// For each key, its place among the distinct ones. Like the next two, it is set by `write`.
    places: Vec<u32>,
    distinct: usize,
    /// Whether one `MGET` names every key. If not, each key has its own command.
    is_shared: bool,
}

impl Reads {
    pub fn new(part: Part, asking: bool) -> Self {
        Self {
            keys: KeyList::default(),
            part,
            asking,
            places: Vec::new(),
            distinct: 0,
            is_shared: false,
        }
    }

    pub fn add(&mut self, keys: &[&[u8]]) -> usize {
        keys.iter().for_each(|key| self.keys.push(key));
        keys.len()
    }

    pub fn write(&mut self, out: &mut Vec<u8>, transport: &Transport) -> usize {
        let (part, asking) = (self.part, self.asking);
        let (keys, places) = distinct_keys(&self.keys);
        let is_shared = transport.mixes_keys() && part == Part::Whole;
        // Even for one key: unlike `GET`, `MGET` finds nothing at a key of another type.
        for keys in keys.chunks(if is_shared { usize::MAX } else { 1 }) {
            if asking {
                put_command(out, &["ASKING"]);
            }
            if let Some(scripts) = transport.proof().map(Proof::scripts) {
                let script = match part {
                    Part::Whole => &scripts.read,
                    Part::Head => &scripts.read_head,
                };
                put_command(out, &[b"EVAL", script.as_bytes(), b"1", keys[0]]);
            } else if part == Part::Whole {
                begin_command(out, 1 + keys.len());
                put_word(out, b"MGET");
                keys.iter().for_each(|key| put_word(out, key));
            } else {
                begin_command(out, 4);
                put_word(out, b"GETRANGE");
                put_word(out, keys[0]);
                put_number(out, 0);
                put_number(out, HEAD_LEN - 1);
            }
        }
        (self.places, self.distinct, self.is_shared) = (places, keys.len(), is_shared);
        (if is_shared { 1 } else { self.distinct }) * (1 + usize::from(asking))
    }

    /// `None` if `replies` have the wrong shape.
    pub fn finish(&mut self, replies: &mut Vec<Value>, transport: &Transport) -> Option<Outcome> {
        let eras = match transport.proof() {
            Some(_) => self.take_eras(replies)?,
            None => Vec::new(),
        };
        let found = self.one_for_each_key(replies)?;
        let (era, now, mut size) = (transport.era(), transport.clock.now(), 0);
        let reading = |(place, value)| {
            let bytes = match value {
                Value::String(bytes) => Some(bytes),
                Value::Error(refusal) => return Err(refusal),
                _ => None,
            };
            size += bytes.as_ref().map_or(0, |bytes| bytes.len());
            let era = <[u64]>::get(&eras, place).copied().unwrap_or(era);
            Ok(Reading { bytes, era, now })
        };
        let distinct = Vec::from_iter(found.into_iter().enumerate().map(reading));
        let places = mem::take(&mut self.places);
        if self.part == Part::Whole {
            transport.saw_values_of(size / places.len().max(1));
        }
        Some(Outcome::Readings { distinct, places })
    }

    /// The era of each distinct key's shard. It leaves the replies that plain commands would give.
    fn take_eras(&self, replies: &mut [Value]) -> Option<Vec<u64>> {
        let of_scripts = replies.chunks_mut(1 + usize::from(self.asking));
        let take = |reply: &mut Value| {
            let era;
            (era, *reply) = Proof::split(reply)?;
            Some(era)
        };
        of_scripts.map(|both| take(both.last_mut()?)).collect()
    }

    /// A string, nil or an error for each distinct key.
    fn one_for_each_key(&self, replies: &mut Vec<Value>) -> Option<Vec<Value>> {
        let keys_in_each = if self.is_shared { self.distinct } else { 1 };
        let is_value = |value: &Value| matches!(value, Value::String(_) | Value::Nil);
        let mut found = Vec::with_capacity(if self.is_shared { 0 } else { self.distinct });
        let mut replies = replies.drain(..);
        while let Some(mut reply) = replies.next() {
            if self.asking {
                let command = replies.next()?;
                reply = match reply {
                    Value::Error(_) => reply,
                    _ => reply.is_status("OK").then_some(command)?,
                };
            }
            match (reply, self.part) {
                (Value::List(values), Part::Whole)
                    if values.len() == keys_in_each && values.iter().all(is_value) =>
                {
                    match self.is_shared {
                        true => found = values,
                        false => found.extend(values),
                    }
                }
                (Value::String(head), Part::Head) if head.is_empty() => found.push(Value::Nil),
                // As Kvrocks says it.
                (Value::Nil, Part::Head) => found.push(Value::Nil),
                (head @ Value::String(_), Part::Head) => found.push(head),
                (Value::Error(refusal), Part::Head) if refusal.mentions(&["WRONGTYPE"]) => {
                    found.push(Value::Nil);
                }
                (error @ Value::Error(_), _) => found.resize(found.len() + keys_in_each, error),
                _ => return None,
            }
        }
        Some(found)
    }
}

fn distinct_keys(keys: &KeyList) -> (Vec<&[u8]>, Vec<u32>) {
    let count = keys.len();
    let (mut distinct, mut places) = (Vec::with_capacity(count), Vec::with_capacity(count));
    let mut place_of_key = HashMap::with_capacity(if count > FEW_KEYS { count } else { 0 });
    for key in keys.iter() {
        let next = distinct.len();
        let place = match count > FEW_KEYS {
            // Nearly every read begins with the same key, its namespace's stamp.
            true if distinct.first() == Some(&key) => 0,
            true => *place_of_key.entry(key).or_insert(next),
            false => (distinct.iter().position(|seen| *seen == key)).unwrap_or(next),
        };
        if place == next {
            distinct.push(key);
        }
        places.push(place as u32);
    }
    (distinct, places)
}
