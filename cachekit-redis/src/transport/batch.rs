//! The groups that a driver has taken from its queue, and the replies that belong to each.

use std::collections::VecDeque;

use cachekit::backend::BackendError;

use super::Transport;
use super::group::{BATCH_BYTES, BATCH_KEYS, Group, Load};
use super::route::{Route, WHO_ANSWERED, check_unchanged};
use crate::error::unexpected_reply;
use crate::resp::{Value, put_command};

/// This many full groups keep a connection to a distant server busy.
const BATCHES_IN_FLIGHT: usize = 32;
pub(crate) const KEYS_IN_FLIGHT: usize = BATCHES_IN_FLIGHT * BATCH_KEYS;
pub(super) const BYTES_IN_FLIGHT: usize = BATCHES_IN_FLIGHT * BATCH_BYTES;

#[derive(Default)]
pub(super) struct Batches {
    pub unsent: VecDeque<Group>,
    /// Each with the number of its commands.
    sent: VecDeque<(Group, usize)>,
    in_flight: Load,
    pub calls_in_flight: usize,
    /// Those that have arrived for the first of `sent`.
    replies: Vec<Value>,
}

impl Batches {
    pub fn keys_in_flight(&self) -> usize {
        self.in_flight.keys
    }

    pub fn has_room(&self) -> bool {
        let Load { keys, bytes } = self.in_flight;
        keys + BATCH_KEYS <= KEYS_IN_FLIGHT && (bytes < BYTES_IN_FLIGHT || self.sent.len() < 2)
    }

    /// Writes the commands of the next group, unless all its callers have given up.
    pub fn write_next(&mut self, out: &mut Vec<u8>, transport: &Transport) {
        let next = self.unsent.pop_front();
        let Some(mut group) = next.filter(|group| !group.answerer.is_abandoned()) else {
            return;
        };
        let commands = group.write(out, transport);
        if let Route::Relayed(_) = transport.route() {
            put_command(out, &WHO_ANSWERED);
        }
        self.in_flight.keys += group.load.keys;
        self.in_flight.bytes += group.load.bytes;
        self.calls_in_flight += group.calls;
        self.sent.push_back((group, commands));
    }

    /// Takes the server's next reply. An error ends the connection: a reply of the wrong shape may
    /// shift the later ones, so that a caller would get another's well-formed reply.
    pub fn receive(&mut self, reply: Value, transport: &Transport) -> Result<(), BackendError> {
        let address = &transport.address;
        if let Value::Error(refusal) = &reply
            && (refusal.ends_the_connection() || self.sent.is_empty())
        {
            return Err(refusal.explain(address));
        }
        let unexpected = || unexpected_reply(address);
        let (group, commands) = self.sent.front_mut().ok_or_else(unexpected)?;
        self.replies.push(reply);
        if self.replies.len() < *commands {
            return Ok(());
        }
        if let Route::Relayed(replication_id) = transport.route() {
            if self.replies.len() == *commands {
                return Ok(());
            }
            check_unchanged(replication_id, self.replies.pop(), address)?;
        }
        (group.finish(&mut self.replies, transport)).ok_or_else(unexpected)?;
        self.in_flight.keys -= group.load.keys;
        self.in_flight.bytes -= group.load.bytes;
        self.calls_in_flight -= group.calls;
        self.replies.clear();
        self.sent.pop_front();
        Ok(())
    }
}
