//! What a call inherits from its caller: how to use the cache, and the loads that it runs inside.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::task::futures::TaskLocalFuture;

tokio::task_local! {
    static MODE: Mode;
    static LOAD: Arc<Load>;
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

/// One run of a cached function's body.
pub(crate) struct Load {
    /// The backend keys that it loads, sorted.
    names: SmallVec<[Bytes; 1]>,
    outer: Option<Arc<Load>>,
}

pub(crate) type InLoad<F> = TaskLocalFuture<Arc<Load>, F>;

impl Load {
    pub fn inside_current(mut names: SmallVec<[Bytes; 1]>) -> Arc<Self> {
        names.sort_unstable();
        let outer = LOAD.try_with(Arc::clone).ok();
        Arc::new(Self { names, outer })
    }

    pub fn run<F: Future>(self: Arc<Self>, body: F) -> InLoad<F> {
        LOAD.scope(self, body)
    }

    #[inline]
    pub fn is_running() -> bool {
        LOAD.try_with(|_| ()).is_ok()
    }

    /// Whether the caller runs inside a load of `name`, and so must not wait for one.
    pub fn is_running_for(name: &Bytes) -> bool {
        let search = |innermost: &Arc<Self>| {
            std::iter::successors(Some(innermost), |load| load.outer.as_ref())
                .any(|load| load.names.binary_search(name).is_ok())
        };
        LOAD.try_with(search).unwrap_or(false)
    }
}
