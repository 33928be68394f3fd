//! What a call inherits from its surroundings: its default cache, and how to use it.

use arc_swap::ArcSwapOption;

use crate::Cache;

static INSTALLED: ArcSwapOption<Cache> = ArcSwapOption::const_empty();

tokio::task_local! {
    static SCOPED: Cache;
    static MODE: Mode;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Normal,
    Bypass,
    Reload,
}

impl Mode {
    #[inline]
    pub fn current() -> Self {
        MODE.try_with(|mode| *mode).unwrap_or(Self::Normal)
    }
}

/// Runs `call` around the cache: its cached functions run their bodies and store nothing.
///
/// Writers inside it still evict. Tasks that it spawns are not affected.
///
/// ```
/// # #[tokio::main] async fn main() {
/// use cachekit::{Cache, key};
///
/// let cache = Cache::memory();
/// let price = |now: u32| cache.entry::<u32>(key!("price")).or_load(async move { now });
/// assert_eq!(price(5).await, 5);
/// assert_eq!(cachekit::bypass(price(6)).await, 6);
/// assert_eq!(price(7).await, 5);
/// # }
/// ```
pub async fn bypass<F: Future>(call: F) -> F::Output {
    MODE.scope(Mode::Bypass, call).await
}

/// Runs `call`, evicting each entry that it reads first, so that all of them are loaded anew.
///
/// Tasks that it spawns are not affected.
///
/// ```
/// # #[tokio::main] async fn main() {
/// use cachekit::{Cache, key};
///
/// let cache = Cache::memory();
/// let price = |now: u32| cache.entry::<u32>(key!("price")).or_load(async move { now });
/// assert_eq!(price(5).await, 5);
/// assert_eq!(cachekit::reload(price(6)).await, 6);
/// assert_eq!(price(7).await, 6);
/// # }
/// ```
pub async fn reload<F: Future>(call: F) -> F::Output {
    MODE.scope(Mode::Reload, call).await
}

impl Cache {
    /// Makes this the process's default cache, which attributes without `cache = …` use.
    ///
    /// It replaces any cache that was installed before.
    pub fn install(&self) {
        INSTALLED.store(Some(self.clone().into()));
    }

    /// Runs `call` with this cache as its default, in place of the installed one.
    ///
    /// This keeps parallel tests apart. A task that `call` spawns needs a scope of its own.
    pub fn scope<F: Future>(&self, call: F) -> impl Future<Output = F::Output> + use<F> {
        SCOPED.scope(self.clone(), call)
    }

    /// The default cache: the one in [scope](Self::scope), or else the [installed](Self::install).
    ///
    /// # Panics
    ///
    /// If there is none, since a lost eviction would be worse.
    #[track_caller]
    pub fn installed() -> Self {
        Self::with_installed(Self::clone)
    }

    #[doc(hidden)]
    #[track_caller]
    #[inline]
    pub fn with_installed<T>(with: impl FnOnce(&Self) -> T) -> T {
        if SCOPED.try_with(|_| ()).is_ok() {
            return SCOPED.with(with);
        }
        match &*INSTALLED.load() {
            Some(cache) => with(cache),
            None => none_installed(),
        }
    }
}

#[cold]
#[track_caller]
fn none_installed() -> ! {
    panic!(
        "no cache is installed: call `cache.install()` at start-up, give the attribute \
         `cache = …`, or install `Cache::disabled()` to run without caching"
    )
}
