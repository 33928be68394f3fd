//! Several callers' steps as one call of the script.

use std::sync::atomic::Ordering::Relaxed;

use cachekit::backend::Step;
use tokio::sync::OwnedSemaphorePermit;

use super::Transport;
use super::answers::Outcome;
use crate::resp::{Value, put_command};
use crate::script::{Command, Proof};

pub(super) struct Steps {
    command: Box<Command>,
    asking: bool,
    with_source: bool,
    /// Kept for as long as the values are.
    room: Vec<OwnedSemaphorePermit>,
}

impl Steps {
    pub fn new(asking: bool) -> Self {
        Self {
            command: Box::default(),
            asking,
            with_source: false,
            room: Vec::new(),
        }
    }

    pub fn add(
        &mut self,
        steps: &[Step],
        with_source: bool,
        room: Option<OwnedSemaphorePermit>,
        transport: &Transport,
    ) -> usize {
        self.command.add(steps, transport.era());
        self.with_source |= with_source;
        self.room.extend(room);
        steps.len()
    }

    pub fn write(&mut self, out: &mut Vec<u8>, transport: &Transport) -> usize {
        if self.asking {
            put_command(out, &["ASKING"]);
        }
        let lacks_script = &transport.lacks_script;
        self.with_source |= lacks_script.load(Relaxed) && lacks_script.swap(false, Relaxed);
        self.command.write(out, transport.proof(), self.with_source);
        1 + usize::from(self.asking)
    }

    /// `None` if `replies` have the wrong shape.
    pub fn finish(&mut self, replies: &[Value], transport: &Transport) -> Option<Outcome> {
        let reply = match replies {
            [reply] | [reply @ Value::Error(_), _] => reply,
            [asked, reply] if asked.is_status("OK") => reply,
            _ => return None,
        };
        let (era, reply) = match transport.proof() {
            Some(_) => Proof::split(reply)?,
            None => (transport.era(), reply.clone()),
        };
        self.room.clear();
        match reply {
            Value::String(packed) => self.command.decode(&packed, era).map(Outcome::Replies),
            Value::Error(refusal) => {
                if refusal.is_for_lack_of_script() {
                    transport.lacks_script.store(true, Relaxed);
                }
                Some(Outcome::Refused(refusal))
            }
            _ => None,
        }
    }
}
