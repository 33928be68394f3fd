//! The handle that users hold, and the parts that it owns.

use std::fmt;
use std::sync::Arc;

use crate::backend::Backend;
use crate::builder::Config;
use crate::link::Link;
use crate::namespace::Namespace;
use crate::near::Near;
use crate::observe::Observer;
use crate::read::Flights;
use crate::write::{Backlog, KnownWindow};
use crate::{CacheBuilder, MemoryBackend};

/// A cache: a backend, a namespace in it, and the policy that keeps its entries fresh.
///
/// Clones are cheap and share everything. Its methods need a tokio runtime with timers.
///
/// ```
/// # #[tokio::main] async fn main() {
/// use cachekit::{Cache, key};
///
/// let cache = Cache::memory();
/// let id = 42;
/// let name = cache.entry::<String>(key!("product:{id}")).or_load(async { "kettle".to_owned() });
/// assert_eq!(name.await, "kettle");
///
/// cache.evict(key!("product:{id}")).await;
/// assert_eq!(cache.get::<String>(key!("product:{id}")).await, None);
/// # }
/// ```
#[derive(Clone)]
pub struct Cache {
    pub(crate) inner: Arc<Inner>,
}

/// Aligned, so that threads which clone the cache do not slow those which read these fields.
#[repr(align(128))]
pub(crate) struct Inner {
    pub config: Config,
    pub namespace: Namespace,
    pub link: Link,
    pub near: Option<Arc<Near>>,
    pub flights: Flights,
    pub backlog: Backlog,
    pub window: KnownWindow,
    pub observer: Observer,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(near) = &self.near {
            near.close();
        }
    }
}

impl Cache {
    /// Starts to configure a cache over `backend`.
    pub fn builder(backend: impl Backend) -> CacheBuilder {
        CacheBuilder::new(backend)
    }

    /// A cache in this process's memory, with default settings. See [`MemoryBackend`].
    pub fn memory() -> Self {
        Self::builder(MemoryBackend::new()).build()
    }

    /// A cache that stores nothing: every call runs its function.
    pub fn disabled() -> Self {
        let mut builder = Self::builder(MemoryBackend::with_capacity(0));
        builder.config.enabled = false;
        builder.near = None;
        builder.build()
    }

    pub(crate) fn new(builder: CacheBuilder) -> Self {
        let namespace = Namespace::new(&builder.namespace);
        let near = builder.near.map(|settings| {
            let near = Arc::new(Near::new(settings, namespace.clone()));
            builder.backend.watch(near.clone());
            near
        });
        let inner = Inner {
            config: builder.config,
            link: Link::new(builder.backend),
            flights: Flights::default(),
            backlog: Backlog::default(),
            window: KnownWindow::new(near.as_ref().and_then(|near| near.strict_window())),
            observer: Observer::new(namespace.clone()),
            namespace,
            near,
        };
        Self {
            inner: Arc::new(inner),
        }
    }

    /// The namespace, as it was given to the builder.
    pub fn namespace(&self) -> &str {
        &self.inner.namespace.label
    }

    /// False for [`Cache::disabled`].
    pub fn is_enabled(&self) -> bool {
        self.inner.config.enabled
    }

    /// Whether `other` is a clone of this cache.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("namespace", &self.namespace())
            .field("instance", &self.inner.observer.instance)
            .finish_non_exhaustive()
    }
}
