//! What a call inherits from its caller: how to use the cache, and the loads that it runs inside.

mod load;

pub(crate) use load::{CacheId, InLoad, Load};
pub use load::{depends_on, depends_on_tag, untracked};

tokio::task_local! {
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

/// Runs `task` in the caller's mode and load, wherever it is polled.
pub(crate) fn carry<F: Future>(task: F) -> impl Future<Output = F::Output> {
    MODE.scope(Mode::current(), Load::run(Load::current(), task))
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
