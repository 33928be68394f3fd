//! Calls of one kind that are sent and answered together. Callers add to a group until the driver
//! takes it.

use cachekit::backend::Step;
use tokio::sync::OwnedSemaphorePermit;

use super::answers::{Answerer, Outcome};
use super::ask::Ask;
use super::fills::{Fills, PlainFill};
use super::leases::{Leases, PlainLease};
use super::reads::Reads;
use super::steps::Steps;
use super::{Part, Transport};
use crate::resp::Value;
use crate::script::payload_len;

/// A group takes no more callers once it has this many keys. A step counts as two.
pub(crate) const BATCH_KEYS: usize = if cfg!(test) { 4 } else { 256 };
/// Nor once it is expected to move this many bytes of values.
pub(crate) const BATCH_BYTES: usize = 256 * 1024;

/// What a call holds for its values, if they are large.
pub(super) type Room = Option<OwnedSemaphorePermit>;

/// With `asking`, a cluster node has redirected the call here.
pub(super) enum Call<'a> {
    Read {
        keys: &'a [&'a [u8]],
        part: Part,
        asking: bool,
    },
    Lease(PlainLease<'a>),
    Fill(PlainFill<'a>, Room),
    Apply {
        steps: &'a [Step],
        asking: bool,
        /// The server has said that it lacks the script.
        with_source: bool,
        room: Room,
    },
    Ask(Box<Ask>),
}

/// How much of a connection some calls take up.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub keys: usize,
    pub bytes: usize,
}

pub(super) struct Group {
    pub answerer: Answerer,
    pub load: Load,
    /// How many keys or steps its calls have.
    pub places: usize,
    pub calls: usize,
    commands: Commands,
}

enum Commands {
    Reads(Reads),
    Leases(Leases),
    Fills(Fills),
    Steps(Steps),
    Ask(Box<Ask>),
}

impl Call<'_> {
    pub const KINDS: usize = 5;

    /// Calls of the same kind may share a group. `None` if it needs one of its own.
    pub fn kind(&self, transport: &Transport) -> Option<usize> {
        match self {
            Self::Read { asking: true, .. } | Self::Ask(_) => None,
            Self::Read { part, .. } => Some(usize::from(*part == Part::Head)),
            Self::Lease(_) => Some(2),
            Self::Fill(..) => transport.mixes_keys().then_some(4),
            Self::Apply { asking, .. } => (transport.mixes_keys() && !asking).then_some(3),
        }
    }

    pub fn load(&self, transport: &Transport) -> Load {
        let (keys, bytes) = match self {
            Self::Read { keys, part, .. } => (keys.len(), keys.len() * transport.size_of(*part)),
            Self::Apply { steps, .. } => (2 * steps.len(), payload_len(steps)),
            Self::Lease(_) => (2, 0),
            Self::Fill(fill, _) => (2, fill.value.body.len()),
            Self::Ask(_) => (1, 0),
        };
        Load { keys, bytes }
    }
}

impl Group {
    pub fn new(mut call: Call<'_>, load: Load, transport: &Transport) -> Self {
        let with = |commands, load| Self {
            answerer: Answerer::default(),
            load,
            places: 0,
            calls: 0,
            commands,
        };
        let empty = match call {
            Call::Read { part, asking, .. } => Commands::Reads(Reads::new(part, asking)),
            Call::Lease(_) => Commands::Leases(Leases::default()),
            Call::Fill(..) => Commands::Fills(Fills::default()),
            Call::Apply { asking, .. } => Commands::Steps(Steps::new(asking)),
            Call::Ask(ask) => return with(Commands::Ask(ask), load),
        };
        let mut group = with(empty, Load::default());
        group.add(&mut call, load, transport);
        group
    }

    pub fn has_room_for(&self, more: Load) -> bool {
        self.load.keys + more.keys <= BATCH_KEYS && self.load.bytes + more.bytes <= BATCH_BYTES
    }

    /// `call` is of the group's [kind](Call::kind).
    pub fn add(&mut self, call: &mut Call<'_>, load: Load, transport: &Transport) {
        self.load.keys += load.keys;
        self.load.bytes += load.bytes;
        self.places += match (&mut self.commands, call) {
            (Commands::Reads(reads), Call::Read { keys, .. }) => reads.add(keys),
            (Commands::Leases(leases), Call::Lease(lease)) => leases.add(lease),
            (Commands::Fills(fills), Call::Fill(fill, room)) => fills.add(fill, room.take()),
            (
                Commands::Steps(all),
                Call::Apply {
                    steps,
                    with_source,
                    room,
                    ..
                },
            ) => all.add(steps, *with_source, room.take(), transport),
            _ => 0,
        };
    }

    /// Returns how many commands it wrote.
    pub fn write(&mut self, out: &mut Vec<u8>, transport: &Transport) -> usize {
        match &mut self.commands {
            Commands::Reads(reads) => {
                // Values may have turned out larger since it was queued.
                self.load.bytes = self.load.keys * transport.size_of(reads.part);
                reads.write(out, transport)
            }
            Commands::Leases(leases) => leases.write(out, transport),
            Commands::Fills(fills) => fills.write(out, transport),
            Commands::Steps(steps) => steps.write(out, transport),
            Commands::Ask(ask) => ask.write(out),
        }
    }

    /// Answers the callers, unless `replies` have the wrong shape.
    pub fn finish(&mut self, replies: &mut Vec<Value>, transport: &Transport) -> Option<()> {
        let outcome = match &mut self.commands {
            Commands::Reads(reads) => reads.finish(replies, transport)?,
            Commands::Leases(leases) => leases.finish(replies, transport)?,
            Commands::Fills(fills) => fills.finish(replies)?,
            Commands::Steps(steps) => steps.finish(replies, transport)?,
            Commands::Ask(ask) => ask
                .finish(replies)
                .then_some(Outcome::Replies(Vec::new()))?,
        };
        self.answerer.answer(outcome);
        Some(())
    }
}
