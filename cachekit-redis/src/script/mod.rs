//! The command that runs the script, whose parts are the Lua files here.

mod packing;
mod proof;

use std::sync::LazyLock;

use bytes::Bytes;
use cachekit::backend::{Reply, Step};

use self::packing::{get_reply, put_action, value_of};
pub(crate) use self::proof::Proof;
use crate::resp::{begin_command, put_number, put_word};

const SOURCE: &str = concat!(
    include_str!("holds.lua"),
    include_str!("keys.lua"),
    "local function any_step()\n",
    include_str!("steps.lua"),
    "end\n",
    include_str!("main.lua"),
);
static PLAIN: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE.into()));

struct Script {
    source: String,
    hash: String,
}

impl Script {
    fn new(source: String) -> Self {
        let hash = sha1_smol::Sha1::from(&source).digest().to_string();
        Self { source, hash }
    }
}

/// Values of this many bytes cost little more than their steps do.
pub(crate) const SMALL: usize = 1024;

/// The arguments of one run of the script, which several callers add to.
#[derive(Default)]
pub(crate) struct Command {
    steps: usize,
    /// As they are sent, like `small_bodies`.
    keys: Vec<u8>,
    packed: Vec<u8>,
    bodies: usize,
    small_bodies: Vec<u8>,
    /// Each with its place in `small_bodies`.
    large_bodies: Vec<(usize, Bytes)>,
}

impl Command {
    /// `era` is that of the server which is to run them.
    pub fn add(&mut self, steps: &[Step], era: u64) {
        if self.steps == 0 {
            self.keys.reserve(SMALL);
            self.packed.reserve(SMALL);
        }
        self.steps += steps.len();
        for step in steps {
            put_word(&mut self.keys, &step.key);
            put_action(&mut self.packed, &step.action, era);
            let Some(value) = value_of(&step.action) else {
                continue;
            };
            self.bodies += 1;
            match value.body.len() {
                ..=SMALL => put_word(&mut self.small_bodies, &value.body),
                _ => (self.large_bodies).push((self.small_bodies.len(), value.body.clone())),
            }
        }
    }

    /// Sending the source also loads it.
    pub fn write(&self, out: &mut Vec<u8>, proof: Option<Proof>, with_source: bool) {
        let script = proof.map_or(&*PLAIN, |proof| &proof.scripts().steps);
        let (name, script) = match with_source {
            true => ("EVAL", &script.source),
            false => ("EVALSHA", &script.hash),
        };
        begin_command(out, 4 + self.steps + self.bodies);
        put_word(out, name.as_bytes());
        put_word(out, script.as_bytes());
        put_number(out, self.steps);
        out.extend_from_slice(&self.keys);
        put_word(out, &self.packed);
        let mut written = 0;
        for (place, body) in &self.large_bodies {
            out.extend_from_slice(&self.small_bodies[written..*place]);
            put_word(out, body);
            written = *place;
        }
        out.extend_from_slice(&self.small_bodies[written..]);
    }

    /// `None` unless `packed` holds exactly one reply for each step. `era` is that of its sender.
    pub fn decode(&self, mut packed: &[u8], era: u64) -> Option<Vec<Option<Reply>>> {
        let mut replies = Vec::with_capacity(self.steps);
        for _ in 0..self.steps {
            replies.push(Some(get_reply(&mut packed, era)?));
        }
        packed.is_empty().then_some(replies)
    }
}

/// The bytes of value that `steps` carry.
pub(crate) fn payload_len(steps: &[Step]) -> usize {
    let values = steps.iter().filter_map(|step| value_of(&step.action));
    values.map(|value| value.body.len()).sum()
}
