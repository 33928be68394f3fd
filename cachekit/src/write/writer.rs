//! A write and its eviction: what `#[evicts]` expands to.

use std::fmt;
use std::pin::pin;

use super::{Eviction, Fences};
use crate::returned::rejoin;
use crate::work::WorkHandle;
use crate::{Cache, Key, Returned, UnitOfWork, Version};

type Amendment<'a, V> = Box<dyn Fn(Eviction, &V) -> Eviction + Send + 'a>;

/// A write to the database that makes entries stale. From [`Cache::write`].
///
/// `V` is the type inside the write's `Ok` or `Some`.
#[must_use = "call `run`"]
pub struct Write<'a, V> {
    cache: Cache,
    eviction: Eviction,
    work: Option<WorkHandle>,
    amendments: Vec<Amendment<'a, V>>,
}

impl Cache {
    /// Prepares a write that evicts: the plain form of `#[evicts]`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # use cachekit::{Cache, key};
    /// # async fn update_price(id: u32) -> std::io::Result<u64> { Ok(8) }
    /// # let (cache, id) = (Cache::memory(), 42);
    /// let write = cache.write::<u64>(key!("product:{id}")).version(|version| *version);
    /// write.run(update_price(id)).await?;
    /// # Ok(()) }
    /// ```
    pub fn write<'a, V>(&self, eviction: impl Into<Eviction>) -> Write<'a, V> {
        Write {
            cache: self.clone(),
            eviction: eviction.into(),
            work: None,
            amendments: Vec::new(),
        }
    }
}

impl<'a, V> Write<'a, V> {
    /// Queues the eviction until `work` commits. With `None`, the write commits by itself.
    pub fn within(mut self, work: Option<&UnitOfWork>) -> Self {
        self.work = work.map(UnitOfWork::handle);
        self
    }

    /// Takes the row's new [`Version`] from the write's result.
    pub fn version<N: Into<Version>>(self, version: impl Fn(&V) -> N + Send + 'a) -> Self {
        self.amend(move |eviction, value| eviction.version(version(value)))
    }

    /// Also evicts a key that only the result can tell, such as a new row's.
    ///
    /// Only [`within`](Self::within) a transaction can it be fenced before the commit.
    pub fn key_from(self, key: impl Fn(&V) -> Key + Send + 'a) -> Self {
        self.amend(move |eviction, value| eviction.key(key(value)))
    }

    /// Like [`key_from`](Self::key_from), for a tag.
    pub fn tag_from(self, tag: impl Fn(&V) -> Key + Send + 'a) -> Self {
        self.amend(move |eviction, value| eviction.tag(tag(value)))
    }

    fn amend(mut self, amendment: impl Fn(Eviction, &V) -> Eviction + Send + 'a) -> Self {
        self.amendments.push(Box::new(amendment));
        self
    }

    /// Runs the write and returns its result.
    ///
    /// A write that commits by itself is fenced before `body` and released on success. After an
    /// error, a panic or a drop its outcome is unknown, and the fence stays until its deadline.
    pub async fn run<R: Returned<V>>(self, body: impl Future<Output = R>) -> R {
        let Self {
            cache,
            eviction,
            work,
            amendments,
        } = self;
        let mut fences = begin(&cache, work.as_ref(), eviction.clone()).await;
        let value = match R::split(fences.hold(pin!(body)).await) {
            Ok(value) => value,
            Err(failure) => return failure,
        };
        let amended = value
            .as_ref()
            .filter(|_| !amendments.is_empty())
            .map(|value| {
                amendments
                    .iter()
                    .fold(eviction, |eviction, amend| amend(eviction, value))
            });
        finish(&cache, work.as_ref(), fences, amended).await;
        rejoin(value)
    }
}

/// Hands the eviction to the transaction, if one is open to take it.
fn queue(cache: &Cache, work: Option<&WorkHandle>, eviction: Eviction) -> Option<Eviction> {
    match work {
        Some(work) => work.evict(cache, eviction).err(),
        None => Some(eviction),
    }
}

async fn begin(cache: &Cache, work: Option<&WorkHandle>, eviction: Eviction) -> Fences {
    let unqueued = queue(cache, work, eviction).map(|eviction| (cache.clone(), eviction));
    Box::pin(Fences::raise(unqueued.into_iter().collect())).await
}

async fn finish(
    cache: &Cache,
    work: Option<&WorkHandle>,
    mut fences: Fences,
    amended: Option<Eviction>,
) {
    // The body may have taken the transaction and committed it.
    if let Some(eviction) = amended.and_then(|eviction| queue(cache, work, eviction)) {
        fences.amend(cache, eviction);
    }
    fences.release().await;
}

impl<V> fmt::Debug for Write<'_, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Write")
            .field("eviction", &self.eviction)
            .finish_non_exhaustive()
    }
}
