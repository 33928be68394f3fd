//! The keys that an entry leads to: its dependencies, and its sibling.
//!
//! They are known only once the entry has been read. So an instance keeps [`Hints`], and reads them
//! together with the entry from then on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use futures_util::future::join;
use quick_cache::{OptionsBuilder, Weighter, sync};

use super::Reader;
use crate::backend::{Reading, Watcher};
use crate::protocol::found::Found;
use crate::protocol::record::State;
use crate::sources::{Dependency, Name};

const HINTS_CAPACITY: u64 = 32 << 20;

/// The related keys of one call.
#[derive(Default)]
pub(super) struct Related {
    /// Each key's place in `found`, which it gets when it has been read.
    places: HashMap<Name, usize>,
    found: Vec<Found>,
    /// The keys to read next, and whether each is large.
    unread: Vec<(Name, bool)>,
}

impl Related {
    pub fn get(&self, name: &[u8]) -> Option<&Found> {
        self.found.get(*self.places.get(name)?)
    }

    /// Whether the key is still at the dependency's generation. `None` if it has not been read.
    pub fn is_current(&self, dependency: &Dependency) -> Option<bool> {
        let generation = self.get(&dependency.name)?.generation();
        Some(generation.is_some() && generation == dependency.generation)
    }

    pub fn holds_value(&self, name: &[u8]) -> bool {
        let state = self.get(name).map(|found| &found.record.state);
        matches!(state, Some(State::Entry { value: Some(_), .. }))
    }

    /// Asks the next `read` for these keys, unless they have been read.
    pub fn want<'d>(&mut self, keys: impl IntoIterator<Item = &'d Dependency>) {
        let keys = keys.into_iter();
        self.places.reserve(keys.size_hint().0);
        for key in keys {
            if !self.places.contains_key(&key.name) {
                self.places.insert(key.name.clone(), self.places.len());
                self.unread.push((key.name.clone(), key.is_large));
            }
        }
    }

    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Reads `names` and the wanted keys in one round trip. Returns the readings of `names`.
    pub async fn read(&mut self, reader: &Reader, mut names: Vec<Bytes>) -> Option<Vec<Reading>> {
        let (own, mut large, mut arena) = (names.len(), Vec::new(), BytesMut::new());
        let mut wanted = Vec::with_capacity(self.unread.len());
        for (name, is_large) in self.unread.drain(..) {
            let name = reader.namespace.name_in(&name, &mut arena);
            wanted.push((name.clone(), is_large));
            if is_large { &mut large } else { &mut names }.push(name);
        }
        let (whole, heads) = join(reader.read(&names), reader.read_heads(&large)).await;
        let (mut readings, mut heads) = (whole?, heads?.into_iter());
        let mut whole = readings.drain(own..);
        self.found.reserve(wanted.len());
        for (name, is_large) in wanted {
            let reading = if is_large { heads.next() } else { whole.next() }?;
            // A near value can outlast a record that was dropped for room. An entry that was built
            // from it would never be a hit.
            if let Some(near) = reader.near.as_ref().filter(|_| reading.bytes.is_none()) {
                near.changed(&name);
            }
            self.found.push(Found::new(reading));
        }
        drop(whole);
        Some(readings)
    }
}

/// What this instance knows of one function's dependencies.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Known {
    #[default]
    Nothing,
    /// It has run, and has never had any.
    HasNone,
    HasSome,
}

/// The related keys that each entry had when this instance last saw it. A wrong hint costs only
/// a round trip.
pub(crate) struct Hints {
    by_entry: sync::Cache<u64, Arc<[Dependency]>, BySize, foldhash::fast::RandomState>,
    /// Spares a program whose entries have none the look-up.
    any: AtomicBool,
    readers: papaya::HashMap<u64, Known, foldhash::fast::RandomState>,
}

#[derive(Clone)]
struct BySize;

impl Weighter<u64, Arc<[Dependency]>> for BySize {
    fn weight(&self, _: &u64, keys: &Arc<[Dependency]>) -> u64 {
        let size = |key: &Dependency| size_of::<Dependency>() + key.name.len();
        (64 + keys.iter().map(size).sum::<usize>()) as u64
    }
}

impl Default for Hints {
    fn default() -> Self {
        // Few shards, so that the longest list fits in one.
        let mut options = OptionsBuilder::new();
        let options = options
            .shards(8)
            .weight_capacity(HINTS_CAPACITY)
            .estimated_items_capacity(4096);
        let options = options.build().expect("the options are constants");
        Self {
            by_entry: sync::Cache::with_options(
                options,
                BySize,
                Default::default(),
                Default::default(),
            ),
            any: AtomicBool::new(false),
            readers: Default::default(),
        }
    }
}

impl Hints {
    #[inline]
    pub fn get(&self, entry: impl FnOnce() -> u64) -> Option<Arc<[Dependency]>> {
        self.any
            .load(Relaxed)
            .then(|| self.by_entry.get(&entry()))?
    }

    pub fn of_reader(&self, reader: u64) -> Known {
        self.readers.pin().get(&reader).copied().unwrap_or_default()
    }

    /// Returns whether it is news.
    pub fn learn_of_reader(&self, reader: u64, known: Known) -> bool {
        let is_news = self.of_reader(reader) < known;
        if is_news {
            (self.readers.pin()).update_or_insert(reader, |old| known.max(*old), known);
        }
        is_news
    }

    pub fn set(&self, entry: impl FnOnce() -> u64, keys: Vec<Dependency>) {
        if !keys.is_empty() {
            self.any.store(true, Relaxed);
            self.by_entry.insert(entry(), keys.into());
        } else if self.any.load(Relaxed) {
            self.by_entry.remove(&entry());
        }
    }
}
