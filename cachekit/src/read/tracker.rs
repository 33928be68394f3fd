//! Follows one load's dependencies, and finds the generations of those that it only named.
//!
//! A key that is named after its rows were read may have been written in between. So its generation
//! counts only if it was seen before the load began, or if its server says that it is older.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Call, Row};
use crate::backend::{Action, Reply, Step};
use crate::context::{CacheId, Load};
use crate::few::Few;
use crate::namespace::tag_name;
use crate::protocol::found::generation_id;
use crate::protocol::nonce;
use crate::sources::{Dependency, Name, Sources, Unfit};

/// Every row of a batch depends on all that its load used. This bounds the product.
const MOST_IN_A_BATCH: usize = 500_000;

/// Generations that are known to be older than a load, and whether each key holds a value.
#[derive(Default)]
pub(super) struct Marks(HashMap<Name, (u64, bool)>);

impl Marks {
    /// The steps that read each key's generation, and leave a mark at the empty ones.
    pub fn steps<'n>(
        call: &Call<'_>,
        names: impl Iterator<Item = &'n Name>,
        life: Duration,
    ) -> Vec<Step> {
        let mut arena = BytesMut::new();
        let step = |name: &Name| Step {
            key: call.reader.namespace.name_in(name, &mut arena),
            action: Action::Mark {
                nonce: nonce(),
                life,
            },
        };
        names.map(step).collect()
    }

    /// Takes one reply for each of `names`. A generation counts if `is_older`, given its age and era.
    pub fn take_in(
        &mut self,
        names: Vec<Name>,
        replies: &mut impl Iterator<Item = Reply>,
        is_older: impl Fn(Duration, u64) -> bool,
    ) {
        for (name, reply) in names.into_iter().zip(replies) {
            if let Reply::Marked {
                generation,
                age,
                era,
            } = reply
                && is_older(age, era)
            {
                let is_value = generation.serial / 1000 != generation.began;
                self.0
                    .insert(name, (generation_id(generation, era), is_value));
            }
        }
    }

    pub fn forget(&mut self, name: &[u8]) {
        self.0.remove(name);
    }

    fn resolve(&self, sources: &mut Sources) {
        for named in sources
            .dependencies
            .iter_mut()
            .filter(|d| d.generation.is_none())
        {
            if let Some(&(generation, is_value)) = self.0.get(&named.name) {
                (named.generation, named.is_large) = (Some(generation), is_value);
            }
        }
        sources.compact();
    }
}

/// When this instance first met each era of the servers that hold its dependencies.
#[derive(Default)]
pub(crate) struct Eras(Mutex<HashMap<u64, Instant>>);

impl Eras {
    /// Forgetting them costs one load that is not stored.
    const MOST: usize = 4096;

    fn first_seen(&self, era: u64) -> Instant {
        let mut eras = self.0.lock();
        if eras.len() > Self::MOST {
            eras.clear();
        }
        *eras.entry(era).or_insert_with(Instant::now)
    }
}

/// A load that is under way. However it ends, what it used is passed on to the enclosing load.
pub(crate) struct Tracker {
    pub load: Arc<Load>,
    outer: Option<Arc<Load>>,
    cache: CacheId,
    /// Its rows are no older than this.
    began: Instant,
    /// An era that was seen before the load.
    era: Option<u64>,
    /// Set only while a test checks its hits.
    evictions_ended: Option<usize>,
    marks: Marks,
}

/// What a load that has ended used.
#[derive(Default)]
pub(crate) struct Used {
    pub by_all_rows: Sources,
    /// The tags from each row's value. Empty if the reader has none.
    by_row: Vec<Sources>,
}

impl Tracker {
    pub fn new(call: &Call<'_>, names: Few<Bytes>, (now, era): (Instant, u64)) -> Self {
        let (cache, outer) = (call.reader.id(), call.outer.clone());
        let snapshot = call.options.snapshot.as_ref().map(|it| it.began);
        Self {
            load: Load::new(Some(cache), names, outer.clone(), snapshot.is_some()),
            outer,
            cache,
            began: snapshot.unwrap_or(now),
            era: snapshot.is_none().then_some(era),
            evictions_ended: (call.reader.observer.checks_hits() && snapshot.is_none())
                .then(|| call.reader.evictor.evictions_ended())
                .flatten(),
            marks: Marks::default(),
        }
    }

    /// `marks` were read before the load began.
    pub(super) fn with_marks(mut self, marks: Marks) -> Self {
        self.marks = marks;
        self
    }

    /// Ends the load. It asks the backend for generations only if something `will_be_stored`.
    pub async fn finish(mut self, call: &Call<'_>, rows: &[Row<'_>], will_be_stored: bool) -> Used {
        let mut used = Used::new(call, self.load.take_sources(), rows);
        if self.load.has_used_older_transaction() {
            used.by_all_rows = Sources::unfit(Unfit::HiddenTransaction);
        }
        if used.by_row.is_empty() && used.by_all_rows.is_empty() {
            return used;
        }
        let named = used.each().flat_map(|sources| &sources.dependencies);
        let unknown =
            named.filter(|d| d.generation.is_none() && !self.marks.0.contains_key(&d.name));
        let mut names = Vec::from_iter(unknown.map(|dependency| dependency.name.clone()));
        names.sort_unstable();
        names.dedup();
        if will_be_stored && used.by_all_rows.unfit.is_none() && !names.is_empty() {
            Box::pin(self.mark(call, names)).await;
        }
        self.marks.resolve(&mut used.by_all_rows);
        used.by_row
            .iter_mut()
            .for_each(|row| self.marks.resolve(row));
        used
    }

    /// Notes the generations of those of `names` that are older than the load.
    pub(super) async fn mark(&mut self, call: &Call<'_>, names: Vec<Name>) {
        let steps = Marks::steps(call, names.iter(), call.stamp_life());
        let replies = call.reader.apply(&steps).await.unwrap_or_default();
        // An age is in whole milliseconds, and may be up to one too high.
        let least_age = self.began.elapsed() + Duration::from_millis(1);
        // A failover during the load may have lost a write, and brought an old generation back.
        let is_known = |era| Some(era) == self.era || call.reader.eras.first_seen(era) < self.began;
        // A test must have a hit to check after one read, and its writers are its own.
        let is_quiet = self.evictions_ended.is_some()
            && self.evictions_ended == call.reader.evictor.evictions_ended();
        let is_older = |age, era| is_quiet || (is_known(era) && age > least_age);
        self.marks
            .take_in(names, &mut replies.into_iter(), is_older);
    }

    pub(super) fn is_older(&self, name: &[u8]) -> bool {
        self.marks.0.contains_key(name)
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        if let Some(outer) = &self.outer {
            outer.add(self.cache, &self.load.take_sources());
        }
    }
}

impl Used {
    pub fn new(call: &Call<'_>, mut by_all_rows: Sources, rows: &[Row<'_>]) -> Self {
        by_all_rows.compact();
        if let [row] = rows {
            // An entry ends with its own key in any case.
            let own = row.key.as_str().as_bytes();
            by_all_rows.dependencies.retain(|d| *d.name != *own);
        }
        if by_all_rows.dependencies.len().saturating_mul(rows.len()) > MOST_IN_A_BATCH {
            by_all_rows = Sources::unfit(Unfit::TooMany);
        }
        let tags_of = |row: &Row<'_>| {
            let tags = row.value.map_or_else(Vec::new, |v| call.value_type.tags(v));
            let mut sources = Sources::default();
            sources.extend(tags.iter().map(|tag| Dependency::named(tag_name(tag))));
            if !tags.iter().all(|tag| tag.is_usable()) {
                sources.unfit = Some(Unfit::UnusableKey);
            }
            sources.compact();
            sources
        };
        let tagged = rows.iter().filter(|_| call.value_type.has_tags());
        Self {
            by_row: tagged.map(tags_of).collect(),
            by_all_rows,
        }
    }

    pub fn each(&self) -> impl Iterator<Item = &Sources> {
        std::iter::once(&self.by_all_rows).chain(&self.by_row)
    }

    /// All that the `nth` row was built from.
    pub fn of_row(&self, nth: usize) -> Sources {
        let mut sources = self.by_all_rows.clone();
        if let Some(own) = self.by_row.get(nth) {
            sources.add(own);
            sources.compact();
        }
        sources
    }
}
