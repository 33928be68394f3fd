//! The load that a call runs inside, and what that load has read so far.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::futures::TaskLocalFuture;

use crate::few::Few;
use crate::key::Key;
use crate::namespace::tag_name;
use crate::sources::{Dependency, Name, Sources, Unfit};

tokio::task_local! {
    static LOAD: Option<Arc<Load>>;
}

/// Ends the entry that is being loaded when `key` is evicted. The key needs no reader of its own.
///
/// Call it anywhere in a cached function, before or after the query. Outside a load it does
/// nothing. A call to another cached function needs none: that is a dependency already.
///
/// A key that is new, or was written just now, costs one load that is not stored. In a batch, every
/// row of the load depends on the key: to give each row its own, take tags from the result.
///
/// ```
/// # #[tokio::main] async fn main() {
/// use cachekit::{Cache, key};
///
/// let cache = Cache::memory();
/// let byline = |name: &'static str| {
///     cache.entry::<String>(key!("byline:1")).or_load(async move {
///         let author = 7; // SELECT … JOIN users
///         cachekit::depends_on(key!("user:{author}"));
///         format!("by {name}")
///     })
/// };
/// byline("Ada").await; // The first use of a dependency costs one load that is not stored.
/// byline("Ada").await;
/// assert_eq!(byline("Grace").await, "by Ada");
/// cache.evict(key!("user:7")).await;
/// assert_eq!(byline("Grace").await, "by Grace");
/// # }
/// ```
pub fn depends_on(key: Key) {
    depend(&key, || key.as_str().as_bytes().into());
}

/// Like [`depends_on`], for a tag.
pub fn depends_on_tag(tag: Key) {
    depend(&tag, || tag_name(&tag));
}

fn depend(key: &Key, name: impl FnOnce() -> Name) {
    Load::with_current(|load| {
        let mut sources = load.sources.lock();
        match key.is_usable() {
            true => sources.extend([Dependency::named(name())]),
            false => sources.unfit = Some(Unfit::UnusableKey),
        }
    });
}

/// Runs `call` so that nothing in it becomes a dependency of the entry that is being loaded.
///
/// ```
/// # use cachekit::cached;
/// # #[cached] async fn visitors() -> u64 { 0 }
/// #[cached(ttl = "1m")]
/// async fn footer() -> String {
///     // A count that is a minute old will do.
///     format!("{} visitors", cachekit::untracked(visitors()).await)
/// }
/// ```
pub async fn untracked<F: Future>(call: F) -> F::Output {
    let load = Load::current().map(|outer| Load::new(None, Few::new(), Some(outer), false));
    Load::run(load, call).await
}

/// Tells the caches of one process apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CacheId(pub usize);

/// One run of a cached function's body.
pub(crate) struct Load {
    /// `None` inside [`untracked`].
    cache: Option<CacheId>,
    /// The backend keys that it loads, sorted.
    names: Few<Bytes>,
    outer: Option<Arc<Load>>,
    sources: Mutex<Sources>,
    /// It knows that it reads in a transaction, and how old that is.
    #[cfg_attr(
        not(feature = "__sqlx"),
        expect(dead_code, reason = "only a `Tx` asks")
    )]
    reads_snapshot: bool,
    used_older_transaction: AtomicBool,
}

pub(crate) type InLoad<F> = TaskLocalFuture<Option<Arc<Load>>, F>;

impl Load {
    pub fn new(
        cache: Option<CacheId>,
        mut names: Few<Bytes>,
        outer: Option<Arc<Self>>,
        reads_snapshot: bool,
    ) -> Arc<Self> {
        names.sort_unstable();
        Arc::new(Self {
            cache,
            names,
            outer,
            sources: Mutex::default(),
            reads_snapshot,
            used_older_transaction: AtomicBool::new(false),
        })
    }

    pub fn run<F: Future>(load: Option<Arc<Self>>, body: F) -> InLoad<F> {
        LOAD.scope(load, body)
    }

    #[inline]
    pub fn with_current<T>(with: impl FnOnce(&Arc<Self>) -> T) -> Option<T> {
        LOAD.try_with(|load| load.as_ref().map(with)).ok()?
    }

    #[inline]
    pub fn current() -> Option<Arc<Self>> {
        Self::with_current(Arc::clone)
    }

    /// Whether this load, or one that it runs inside, is of `name`.
    pub fn is_for(&self, name: &Bytes) -> bool {
        self.and_outer()
            .any(|load| load.names.binary_search(name).is_ok())
    }

    fn and_outer(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |load| load.outer.as_deref())
    }

    /// Notes a query in a transaction that began inside the load `began_in`. To any other load, its
    /// rows may be uncommitted or old.
    #[cfg(feature = "__sqlx")]
    pub fn used_transaction(&self, began_in: Option<&Self>) {
        for load in self.and_outer().filter(|load| !load.reads_snapshot) {
            let mut around_it = began_in.into_iter().flat_map(Self::and_outer);
            if !around_it.any(|other| std::ptr::eq(other, load)) {
                load.used_older_transaction.store(true, SeqCst);
            }
        }
    }

    pub fn has_used_older_transaction(&self) -> bool {
        self.used_older_transaction.load(SeqCst)
    }

    /// Notes that this load has used a value of `cache` that was built from `sources`.
    pub fn add(&self, cache: CacheId, sources: &Sources) {
        match self.cache {
            _ if sources.is_empty() => {}
            Some(own) if own == cache => self.sources.lock().add(sources),
            Some(_) => self.sources.lock().unfit = Some(Unfit::OtherCache),
            None => {}
        }
    }

    pub fn take_sources(&self) -> Sources {
        mem::take(&mut self.sources.lock())
    }
}
