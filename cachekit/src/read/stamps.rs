//! The tags that a call's entries depend on, the namespace first, and their stamps as last seen.

use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::backend::{Action, Millis, Reading, Reply, Stamp, Step};
use crate::key::Key;
use crate::namespace::Namespace;
use crate::protocol::body::Digest;
use crate::protocol::found::generation_id;
use crate::protocol::nonce;
use crate::protocol::record::{Record, State};
use crate::sources::Dependency;

/// Extending the namespace's stamp empties every near cache, so it is made to last.
const NAMESPACE_LIFE: Duration = Duration::from_secs(24 * 3600);

/// The places in [`Stamps`] of the tags that only one entry of a batch carries.
pub(crate) type TagList = SmallVec<[u32; 2]>;

#[derive(Clone)]
pub(crate) struct Stamps {
    tags: SmallVec<[Tag; 1]>,
    /// How many of the first tags every entry carries.
    common: usize,
}

#[derive(Clone)]
struct Tag {
    name: Bytes,
    seen: Seen,
    era: u64,
    now: Millis,
}

#[derive(Clone, Copy)]
enum Seen {
    Missing,
    Fenced,
    Stamp(Stamp, Digest),
}

impl Tag {
    fn new(name: Bytes) -> Self {
        Self {
            name,
            seen: Seen::Missing,
            era: 0,
            now: 0,
        }
    }

    fn generation(&self) -> Option<u64> {
        match self.seen {
            Seen::Stamp(stamp, _) => Some(generation_id(stamp.generation(), self.era)),
            Seen::Missing | Seen::Fenced => None,
        }
    }

    fn saw(&mut self, stamp: Stamp) {
        self.seen = Seen::Stamp(stamp, Digest::of_stamp(stamp.token, self.era));
    }
}

impl Stamps {
    pub fn new<'t>(namespace: &Namespace, common: impl Iterator<Item = &'t str>) -> Self {
        let mut tags = SmallVec::from_buf([Tag::new(namespace.stamp.clone())]);
        common.for_each(|tag| tags.push(Tag::new(namespace.tag(tag))));
        Self {
            common: tags.len(),
            tags,
        }
    }

    /// Adds each distinct tag once, and tells `assign` the entry's place and the tag's.
    pub fn add_own(
        &mut self,
        namespace: &Namespace,
        own: &[(usize, Key)],
        mut assign: impl FnMut(usize, u32),
    ) {
        if own.is_empty() {
            return;
        }
        let mut places = HashMap::default();
        for (entry, tag) in own {
            let place = *places.entry(tag).or_insert_with(|| {
                self.tags.push(Tag::new(namespace.tag(tag.as_str())));
                self.tags.len() as u32 - 1
            });
            assign(*entry, place);
        }
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = Bytes> {
        self.tags.iter().map(|tag| tag.name.clone())
    }

    /// Takes one reading for each of [`Self::names`].
    pub fn take_in<'r>(&mut self, readings: &mut impl Iterator<Item = &'r Reading>) {
        for (tag, reading) in self.tags.iter_mut().zip(readings) {
            (tag.era, tag.now) = (reading.era, reading.now);
            match Record::at(reading.bytes.as_deref(), reading.now).state {
                State::Stamp(stamp) => tag.saw(stamp),
                State::Fence { .. } => tag.seen = Seen::Fenced,
                State::Entry { .. } => tag.seen = Seen::Missing,
            }
        }
    }

    /// The steps that give every tag a stamp which outlasts an entry kept for `life`.
    pub fn renewals(&self, life: Duration) -> (Vec<usize>, Vec<Step>) {
        let renewal = |(place, tag): (usize, &Tag)| {
            let life = if place == 0 {
                life.max(NAMESPACE_LIFE)
            } else {
                life
            };
            let is_due = match tag.seen {
                Seen::Missing => true,
                Seen::Fenced => false,
                Seen::Stamp(stamp, _) => stamp.until < tag.now + life.as_millis() as Millis,
            };
            is_due.then(|| {
                let (key, nonce) = (tag.name.clone(), nonce());
                let action = Action::Stamp { nonce, life };
                (place, Step { key, action })
            })
        };
        self.tags.iter().enumerate().filter_map(renewal).unzip()
    }

    /// Takes one reply for each of [`Self::renewals`]. Returns whether a tag has been evicted
    /// since it was read.
    pub fn renewed(
        &mut self,
        places: Vec<usize>,
        replies: &mut impl Iterator<Item = Reply>,
    ) -> bool {
        let mut evicted = false;
        for (place, reply) in places.into_iter().zip(replies) {
            let tag = &mut self.tags[place];
            match reply {
                Reply::Stamp(stamp) => {
                    evicted |= matches!(tag.seen, Seen::Stamp(old, _) if old.token != stamp.token);
                    tag.saw(stamp);
                }
                Reply::Fenced => tag.seen = Seen::Fenced,
                _ => {}
            }
        }
        evicted
    }

    /// What an entry on a server in `era` must carry. `None` unless all its tags have stamps.
    pub fn digest(&self, era: u64, own: &TagList) -> Option<Digest> {
        self.of(own)
            .try_fold(Digest::of_era(era), |sum, tag| match tag.seen {
                Seen::Stamp(_, digest) => Some(sum.and(digest)),
                Seen::Missing | Seen::Fenced => None,
            })
    }

    /// An entry's tags as dependencies, each at the generation that was last seen.
    pub fn dependencies<'s>(
        &'s self,
        namespace: &'s Namespace,
        own: &'s TagList,
    ) -> impl Iterator<Item = Dependency> {
        self.of(own).skip(1).map(|tag| {
            let named = Dependency::named(namespace.text(&tag.name).as_bytes().into());
            let generation = tag.generation();
            Dependency {
                generation,
                is_named: generation.is_none(),
                ..named
            }
        })
    }

    pub fn namespace_generation(&self) -> Option<u64> {
        self.tags[0].generation()
    }

    pub fn is_fenced(&self, own: &TagList) -> bool {
        self.of(own).any(|tag| matches!(tag.seen, Seen::Fenced))
    }

    /// An entry's tags, without the namespace.
    pub fn tag_names<'s>(&'s self, own: &'s TagList) -> impl Iterator<Item = &'s [u8]> {
        self.of(own).skip(1).map(|tag| &tag.name[..])
    }

    fn of<'s>(&'s self, own: &'s TagList) -> impl Iterator<Item = &'s Tag> {
        let own = own.iter().map(|&place| &self.tags[place as usize]);
        self.tags[..self.common].iter().chain(own)
    }
}
