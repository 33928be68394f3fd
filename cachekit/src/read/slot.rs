//! What a call knows of one of its keys.

use std::time::Duration;

use bytes::Bytes;

use super::sharing::Leader;
use super::stamps::TagList;
use crate::backend::{Lease, Token};
use crate::erased::Cached;
use crate::key::Key;
use crate::observe::{Got, Instance};
use crate::version::Version;

pub(super) struct Slot<'a> {
    pub key: &'a Key,
    /// The key in the backend.
    pub name: Bytes,
    pub tags: TagList,
    /// The era of the server that last returned this key.
    pub era: u64,
    /// Only `Lookup` assigns it.
    pub state: State,
    /// A hit that is loaded all the same, to refresh or audit it.
    pub reloading: Option<Box<Reloading>>,
    /// Lets other callers share this call's load.
    pub leader: Option<Box<Leader<'a>>>,
}

pub(super) enum State {
    Unread,
    Served(Cached),
    /// Nothing usable is there, and nobody is loading it.
    Missing {
        /// The start of the value that a lease would replace.
        replaces: Option<Bytes>,
        keep_value: bool,
    },
    /// Another call is loading it.
    Held {
        token: Token,
        remaining: Duration,
    },
    /// This call is to load and store it.
    Leased(Lease),
    /// It must be loaded and cannot be stored. Callers in this process may share the load.
    Unleased(Got),
    /// This call loads it for itself alone.
    Alone(Got),
}

/// A value that the cache holds.
pub(super) struct Hit {
    pub value: Cached,
    pub version: Option<Version>,
}

pub(super) struct Reloading {
    pub hit: Hit,
    pub writer: Instance,
    pub reason: Got,
}

impl Slot<'_> {
    pub fn is_unread(&self) -> bool {
        matches!(self.state, State::Unread)
    }

    pub fn is_served(&self) -> bool {
        matches!(self.state, State::Served(_))
    }

    pub fn lease(&self) -> Option<Lease> {
        match self.state {
            State::Leased(lease) => Some(lease),
            _ => None,
        }
    }
}
