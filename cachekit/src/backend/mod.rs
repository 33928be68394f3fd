//! Where entries are kept. Read this to write a backend; to use one, see [`Cache::builder`].
//!
//! A backend supplies plain reads and the atomic [`Step`]s of the entry protocol. All policy
//! (timeouts, retries, who waits for whom) lives in the [`Cache`].
//!
//! [`Cache`]: crate::Cache
//! [`Cache::builder`]: crate::Cache::builder

#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
mod monitor;
mod queue;
mod repair;

use std::future::ready;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

pub use crate::protocol::step::{
    Action, Contents, Floor, Generation, HolderUpdate, Lease, Millis, NewValue, Rank, Reading,
    Reply, Stamp, Step, Token, WriteThrough,
};
use crate::settings::NearCache;
pub use error::{BackendError, BackendErrorKind};
pub use monitor::{EraChange, Monitor};
pub use queue::{Batch, Progress, Request, Ticket, Waiter};
pub use repair::Repair;

/// How much of a record [`Backend::read_heads`] must return: enough to hold its [`Generation`].
pub const HEAD_LEN: usize = 70;

/// The future that a [`Backend`]'s methods return.
pub type BackendFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, BackendError>> + Send + 'a>>;

/// A store of entries.
///
/// The cache sends at most a few hundred keys or steps in one call, puts its own timeout on each
/// call, and may drop a call's future at any point. A step may take effect late or twice.
pub trait Backend: Send + Sync + 'static {
    /// Reads `keys`, in their order. Each is read at some moment after this call began.
    fn read(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>>;

    /// Like [`read`](Self::read), but may return only the first [`HEAD_LEN`] bytes at each key.
    ///
    /// The cache uses it to check an entry's dependencies, often at the same time as a `read`.
    fn read_heads(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        self.read(keys)
    }

    /// Like [`read_heads`](Self::read_heads), and reports each key's next change to the
    /// [`Watcher`]s. Changes to other keys need no report. While it fails, near caches are off.
    fn track(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        let _ = keys;
        let cause = "the backend does not implement `Backend::track`";
        Box::pin(ready(Err(BackendError::new(
            BackendErrorKind::Other,
            cause,
        ))))
    }

    /// Applies `steps`, each atomically, and replies in their order.
    ///
    /// Steps on one key take effect in that order. After an error, any of them may have.
    fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>>;

    /// Adds `request` to a batch at once, if it can, and gives `take` its tickets in the order of
    /// its keys or steps. This is optional, and only saves time.
    ///
    /// If it returns false, or any answer is missing, the cache makes the whole call again through
    /// [`read`](Self::read) or [`apply`](Self::apply).
    fn queue(
        &self,
        request: Request<'_>,
        waiter: Waiter<'_>,
        take: &mut dyn FnMut(Ticket),
    ) -> bool {
        let _ = (request, waiter, take);
        false
    }

    /// Whether all the steps of one [`apply`](Self::apply) take effect in their order, whatever
    /// their keys. It saves a writer one round trip. The cache asks before and after the call.
    fn applies_in_order(&self) -> bool {
        false
    }

    /// Checks that reads and steps would both work now, and names the cause if not.
    ///
    /// `key` is in the cache's namespace. It and every key that starts with it are free for trials.
    fn ping(&self, key: Bytes) -> BackendFuture<'_, ()>;

    /// Why a call from the current task is still unanswered. The cache asks each time the call has
    /// waited for another `period`.
    fn reason_for_delay(&self, period: Duration) -> Delay {
        let _ = period;
        Delay::Silent
    }

    /// Starts to report changes to `watcher`, which makes a near cache possible.
    ///
    /// It is called before any read, and not always inside a runtime. A backend that cannot
    /// report changes ignores it: a watcher that is never confirmed serves nothing.
    fn watch(&self, watcher: Arc<dyn Watcher>) {
        let _ = watcher;
    }

    /// Tells `monitor`, for as long as it lives, of each new era and each repair.
    fn report_to(&self, monitor: Weak<dyn Monitor>) {
        let _ = monitor;
    }

    /// The near cache that a cache over this backend has unless its builder gives another.
    fn default_near_cache(&self) -> Option<NearCache> {
        None
    }
}

/// Why a call is late. From [`Backend::reason_for_delay`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    /// Nothing shows that the server is alive. The cache takes this for an outage.
    Silent,
    /// A connection is being made, and no earlier one has failed. Writers wait for it, so the
    /// backend must limit how long it says this.
    Connecting,
    /// The server made progress with this or other calls during the last period. The cache waits
    /// for up to ten periods.
    Busy,
}

/// The near cache, as its backend sees it. No method blocks for long.
pub trait Watcher: Send + Sync + 'static {
    /// `key` has changed since it was last [tracked](Backend::track).
    fn changed(&self, key: &[u8]);

    /// Any key may have changed unreported: a connection was lost, or the server was flushed.
    fn reset(&self);

    /// Every change that the server had acknowledged to anyone before `asked` has been reported.
    fn confirm(&self, asked: Instant);

    /// Completes when the near cache is in use and would like a newer [`confirm`](Self::confirm).
    fn wants_confirmation(&self) -> Pin<Box<dyn Future<Output = ()> + Send + '_>>;

    /// Whether its cache has been dropped, so that the backend can forget it.
    fn is_closed(&self) -> bool {
        false
    }
}

/// Lets several caches share one backend.
impl<B: Backend + ?Sized> Backend for Arc<B> {
    fn read(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        (**self).read(keys)
    }

    fn read_heads(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        (**self).read_heads(keys)
    }

    fn track(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        (**self).track(keys)
    }

    fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>> {
        (**self).apply(steps)
    }

    fn queue(
        &self,
        request: Request<'_>,
        waiter: Waiter<'_>,
        take: &mut dyn FnMut(Ticket),
    ) -> bool {
        (**self).queue(request, waiter, take)
    }

    fn applies_in_order(&self) -> bool {
        (**self).applies_in_order()
    }

    fn ping(&self, key: Bytes) -> BackendFuture<'_, ()> {
        (**self).ping(key)
    }

    fn reason_for_delay(&self, period: Duration) -> Delay {
        (**self).reason_for_delay(period)
    }

    fn watch(&self, watcher: Arc<dyn Watcher>) {
        (**self).watch(watcher);
    }

    fn report_to(&self, monitor: Weak<dyn Monitor>) {
        (**self).report_to(monitor);
    }

    fn default_near_cache(&self) -> Option<NearCache> {
        (**self).default_near_cache()
    }
}
