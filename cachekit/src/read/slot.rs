//! What a call knows of one of its keys.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};

use super::sharing::Leader;
use super::stamps::TagList;
use super::{Call, Stamps};
use crate::backend::{Lease, Token};
use crate::erased::Cached;
use crate::key::Key;
use crate::namespace::sibling_name;
use crate::near::Expected;
use crate::observe::{Got, Instance};
use crate::protocol::body::Digest;
use crate::protocol::found::Found;
use crate::sources::{Dependency, Sources};
use crate::version::Version;

pub(super) struct Slot<'a> {
    pub key: &'a Key,
    /// The key in the backend.
    pub name: Bytes,
    pub tags: TagList,
    /// Present if the entry is not at the key itself.
    pub sibling: Option<Box<Sibling>>,
    /// The era of the server that last returned the entry.
    pub era: u64,
    /// The key's floor when it was last read.
    pub floor: Option<Version>,
    /// Only `Lookup` assigns it.
    pub state: State,
    /// A hit that is loaded all the same, to refresh or audit it.
    pub reloading: Option<Box<Reloading>>,
    /// Lets other callers share this call's load.
    pub leader: Option<Box<Leader<'a>>>,
}

/// Where an entry is kept while its key holds a mark or another variant's value. It is a hit only
/// while the key stays at the same generation, so the key's eviction ends every variant.
pub(super) struct Sibling {
    /// In the backend.
    name: Bytes,
    /// As a related key to read.
    pub related: Dependency,
    /// The key's generation, and whether its record is large.
    key: (u64, bool),
}

impl Sibling {
    pub fn new(call: &Call<'_>, key: &Key, at_key: &Found<&[u8]>) -> Option<Box<Self>> {
        let related = Dependency {
            is_named: false,
            ..Dependency::named(sibling_name(key, call.variant_id()))
        };
        Some(Box::new(Self {
            name: (call.reader.namespace).name_in(&related.name, &mut BytesMut::new()),
            related,
            key: (at_key.generation()?, at_key.is_large),
        }))
    }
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
#[derive(Clone)]
pub(super) struct Hit {
    pub value: Cached,
    pub version: Option<Version>,
    /// `None` if nothing will ask for them.
    pub sources: Option<Arc<Sources>>,
}

pub(super) struct Reloading {
    pub hit: Hit,
    pub writer: Instance,
    pub reason: Got,
}

impl<'a> Slot<'a> {
    #[inline]
    pub fn new(key: &'a Key, name: Bytes, state: State) -> Self {
        Self {
            key,
            name,
            tags: TagList::new(),
            sibling: None,
            era: 0,
            floor: None,
            state,
            reloading: None,
            leader: None,
        }
    }

    pub fn is_unread(&self) -> bool {
        matches!(self.state, State::Unread)
    }

    pub fn is_served(&self) -> bool {
        matches!(self.state, State::Served(_))
    }

    pub fn is_fenced(&self) -> bool {
        matches!(self.state, State::Unleased(Got::Fenced))
    }

    /// The backend key that holds the entry.
    pub fn location(&self) -> &Bytes {
        self.sibling
            .as_ref()
            .map_or(&self.name, |sibling| &sibling.name)
    }

    /// What the entry must carry. `None` unless all its tags have stamps.
    pub fn digest(&self, stamps: &Stamps) -> Option<Digest> {
        let key = self.sibling.as_ref().map_or(0, |sibling| sibling.key.0);
        Some(
            stamps
                .digest(self.era, &self.tags)?
                .and(Digest::of_generation(key)),
        )
    }

    pub fn expected(&self, call: &Call<'_>, stamps: &Stamps) -> Expected {
        let (namespace, options) = (&call.reader.namespace, call.options);
        let tags = stamps
            .tag_names(&self.tags)
            .map(|name| namespace.tag_text(name));
        Expected::new(
            call.value_type.id(),
            (
                options.schema,
                call.value_type.has_tags() || options.names_dependencies,
            ),
            options.variant,
            tags,
        )
    }

    /// The key and its tags, for a load that uses this entry. `stored` is the generation of the
    /// value at the key and whether it is large, if the entry is there.
    pub fn dependencies(
        &self,
        call: &Call<'_>,
        stamps: &Stamps,
        stored: Option<(u64, bool)>,
    ) -> Vec<Dependency> {
        let known = self.sibling.as_ref().map(|sibling| sibling.key).or(stored);
        let key = Dependency {
            name: self.key.as_str().as_bytes().into(),
            generation: known.map(|(generation, _)| generation),
            is_named: known.is_none(),
            is_large: known.is_some_and(|(_, is_large)| is_large),
        };
        let tags = stamps.dependencies(&call.reader.namespace, &self.tags);
        std::iter::once(key).chain(tags).collect()
    }

    pub fn lease(&self) -> Option<Lease> {
        match self.state {
            State::Leased(lease) => Some(lease),
            _ => None,
        }
    }
}
