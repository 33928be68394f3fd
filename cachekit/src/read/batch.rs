//! Reading many entries with one load: what `#[cached(for id in ids, …)]` expands to.

use std::time::Duration;

use foldhash::{HashSet, HashSetExt};

use super::Entry;
use super::kind::{erase, unerase};
use super::lookup::Lookup;
use crate::builder::LONGEST;
use crate::returned::Rows;
use crate::{Cache, Key, ReturnedRows, Value};

/// Many entries of type `V`, one for each id. From [`Cache::entries`].
pub type Entries<Id, V> = Entry<V, Many<Id>>;

/// The distinct ids of a batch, and their keys.
#[derive(Debug)]
pub struct Many<Id> {
    ids: Vec<Id>,
    keys: Vec<Key>,
    /// The tags that belong to one id each, by its place.
    tags: Vec<(usize, Key)>,
}

impl Cache {
    /// The entries of `ids`, shared with readers of one key: the plain form of a batch.
    ///
    /// ```
    /// # #[tokio::main] async fn main() {
    /// # use std::collections::HashMap;
    /// # use cachekit::{Cache, key};
    /// # let cache = Cache::memory();
    /// cache.entry::<u32>(key!("square:2")).or_load(async { 4 }).await;
    ///
    /// let squares: HashMap<u32, u32> = cache
    ///     .entries([1, 2, 3], |id| key!("square:{id}"))
    ///     .or_load(|missing| async move {
    ///         assert_eq!(missing, [1, 3]);
    ///         missing.into_iter().map(|id| (id, id * id)).collect()
    ///     })
    ///     .await;
    /// assert_eq!(squares, HashMap::from([(1, 1), (2, 4), (3, 9)]));
    /// # }
    /// ```
    pub fn entries<Id, V: Value>(
        &self,
        ids: impl IntoIterator<Item = Id>,
        key: impl FnMut(&Id) -> Key,
    ) -> Entries<Id, V> {
        let mut ids: Vec<Id> = ids.into_iter().collect();
        let mut keys: Vec<Key> = ids.iter().map(key).collect();
        let firsts = first_mentions(&keys);
        retain_by(&mut ids, &firsts);
        retain_by(&mut keys, &firsts);
        let tags = Vec::new();
        Entry::new(self, Many { ids, keys, tags })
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
            let Many {
                mut ids,
                keys,
                tags,
            } = self.keys;
            let mut lookup =
                Lookup::new(&self.cache, &mut self.settings, &self.hooks, &keys, &tags);
            attempt(&mut lookup, &mut ids, load)
                .await
                .unwrap_or_else(|failure| {
                    lookup.fall_back_to_current();
                    all_found(&mut lookup, &mut ids).unwrap_or(failure)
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
        self.settings.stale_if_error = stale_if_error.min(LONGEST);
        Box::pin(async move {
            let Many {
                mut ids,
                keys,
                tags,
            } = self.keys;
            let mut lookup =
                Lookup::new(&self.cache, &mut self.settings, &self.hooks, &keys, &tags);
            let failure = match attempt(&mut lookup, &mut ids, load).await {
                Ok(rows) => return rows,
                Err(failure) => failure,
            };
            lookup.fall_back_to_expired().await;
            all_found(&mut lookup, &mut ids).unwrap_or(failure)
        })
    }
}

async fn attempt<Id: Clone, V: Value, R: ReturnedRows<Id, V>, F: Future<Output = R>>(
    lookup: &mut Lookup<'_>,
    ids: &mut Vec<Id>,
    load: impl FnOnce(Vec<Id>) -> F,
) -> Result<R, R> {
    lookup.find(true).await;
    if let Some(rows) = all_found(lookup, ids) {
        return Ok(rows);
    }
    let missing = lookup.missing().map(|place| ids[place].clone()).collect();
    let mut rows = R::split(lookup.load(load(missing)).await)?;
    let loaded: Vec<_> = lookup
        .missing()
        .map(|place| erase(rows.row(&ids[place])))
        .collect();
    lookup.fill(&loaded).await;
    add_found(&mut rows, lookup, ids);
    Ok(R::join(rows))
}

fn all_found<Id, V: Value, R: ReturnedRows<Id, V>>(
    lookup: &mut Lookup<'_>,
    ids: &mut Vec<Id>,
) -> Option<R> {
    lookup.is_complete().then(|| {
        let mut rows = R::Map::default();
        add_found(&mut rows, lookup, ids);
        R::join(rows)
    })
}

fn add_found<Id, V: Value>(
    rows: &mut impl Rows<Id, V>,
    lookup: &mut Lookup<'_>,
    ids: &mut Vec<Id>,
) {
    rows.make_room(ids.len());
    let row = |(place, id)| Some((id, unerase(lookup.take_found(place)?)?));
    rows.extend(ids.drain(..).enumerate().filter_map(row));
}
