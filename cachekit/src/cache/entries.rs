//! Reading many entries with one load: what `#[cached(for id in ids, …)]` expands to.

use std::time::Duration;

use foldhash::{HashSet, HashSetExt};

use super::Entry;
use crate::key::Key;
use crate::read::typed::{load_many, served_many};
use crate::read::{Call, Lookup};
use crate::returned::ReturnedRows;
use crate::settings::LONGEST;
use crate::value::Value;

/// Many entries of type `V`, one for each id. From [`Cache::entries`](crate::Cache::entries).
pub type Entries<Id, V> = Entry<V, Many<Id>>;

/// The distinct ids of a batch, and their keys.
#[doc(hidden)]
#[derive(Debug)]
pub struct Many<Id> {
    ids: Vec<Id>,
    keys: Vec<Key>,
    /// The tags that belong to one id each, by its place.
    tags: Vec<(usize, Key)>,
}

impl<Id> Many<Id> {
    pub(super) fn new(ids: impl Iterator<Item = Id>, key: impl FnMut(&Id) -> Key) -> Self {
        let mut ids: Vec<Id> = ids.collect();
        let mut keys: Vec<Key> = ids.iter().map(key).collect();
        let firsts = first_mentions(&keys);
        retain_by(&mut ids, &firsts);
        retain_by(&mut keys, &firsts);
        let tags = Vec::new();
        Self { ids, keys, tags }
    }

    fn lookup<'a>(&'a self, call: Call<'a>) -> Lookup<'a> {
        Lookup::new(call, &self.keys, &self.tags, true)
    }
}

fn first_mentions(keys: &[Key]) -> Vec<bool> {
    let mut seen = HashSet::with_capacity(keys.len());
    let is_first = |key| !Key::is_usable(key) || seen.insert(key);
    keys.iter().map(is_first).collect()
}

fn retain_by<T>(items: &mut Vec<T>, kept: &[bool]) {
    let mut kept = kept.iter();
    items.retain(|_| kept.next() == Some(&true));
}

impl<Id: Clone, V: Value> Entries<Id, V> {
    /// Gives each entry a tag of its own, beside those that [`tag`](Entry::tag) gives to all.
    pub fn tag_each(mut self, tag: impl FnMut(&Id) -> Key) -> Self {
        let Many { ids, tags, .. } = &mut self.keys;
        tags.extend(ids.iter().map(tag).enumerate());
        self
    }

    /// The cached rows together with those that `load` returns for the rest.
    ///
    /// `load` runs once, with the distinct ids that are missing, or not at all. An id that it
    /// leaves out is cached as a row that does not exist.
    pub fn or_load<R, F>(mut self, load: impl FnOnce(Vec<Id>) -> F) -> impl Future<Output = R>
    where
        R: ReturnedRows<Id, V>,
        F: Future<Output = R>,
    {
        Box::pin(async move {
            let mut ids = std::mem::take(&mut self.keys.ids);
            let mut lookup = self.keys.lookup(self.call(&self.keys.keys));
            load_many(&mut lookup, &mut ids, load)
                .await
                .unwrap_or_else(|failure| {
                    lookup.fall_back_to_hits();
                    served_many(&mut lookup, &mut ids).unwrap_or(failure)
                })
        })
    }

    /// Like [`or_load`](Self::or_load), but if `load` fails and every missing id has an entry that
    /// expired less than `stale_if_error` ago, those are served.
    pub fn or_load_fail_safe<R, F>(
        mut self,
        stale_if_error: Duration,
        load: impl FnOnce(Vec<Id>) -> F,
    ) -> impl Future<Output = R>
    where
        R: ReturnedRows<Id, V>,
        F: Future<Output = R>,
    {
        self.options.stale_if_error = stale_if_error.min(LONGEST);
        Box::pin(async move {
            let mut ids = std::mem::take(&mut self.keys.ids);
            let mut lookup = self.keys.lookup(self.call(&self.keys.keys));
            let failure = match load_many(&mut lookup, &mut ids, load).await {
                Ok(rows) => return rows,
                Err(failure) => failure,
            };
            lookup.fall_back_to_expired().await;
            served_many(&mut lookup, &mut ids).unwrap_or(failure)
        })
    }
}
