//! The user's own events, delivered when the transaction that published them ends.

mod pending;

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::convert::Infallible;
use std::error::Error;
use std::fmt;
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::RwLock;

use super::{CommitError, Transactional, UnitOfWork};
pub(super) use pending::PendingEvents;
use pending::Published;

/// What a listener failed with.
pub type ListenerError = Box<dyn Error + Send + Sync>;

/// What a listener may return: `()`, or a `Result<(), E>` of any error.
#[diagnostic::on_unimplemented(message = "a listener returns `()` or `Result<(), impl Error>`")]
pub trait ListenerResult {
    /// Whether the listener succeeded.
    ///
    /// # Errors
    ///
    /// The listener's own.
    fn into_result(self) -> Result<(), ListenerError>;
}

impl ListenerResult for () {
    fn into_result(self) -> Result<(), ListenerError> {
        Ok(())
    }
}

impl<E: Into<ListenerError>> ListenerResult for Result<(), E> {
    fn into_result(self) -> Result<(), ListenerError> {
        self.map_err(Into::into)
    }
}

/// How a transaction ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The database confirmed the commit.
    Committed,
    /// It was rolled back, dropped, vetoed or refused.
    RolledBack,
    /// Some or all of it may have been committed, as when the connection broke during `COMMIT`.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    BeforeCommit,
    AfterCommit,
    AfterRollback,
    AfterCompletion,
}

type AnyEvent = Arc<dyn Any + Send + Sync>;
type Call = BoxFuture<'static, Result<(), ListenerError>>;

#[derive(Clone)]
struct Listener {
    phase: Phase,
    call: Arc<dyn Fn(AnyEvent, Outcome) -> Option<Call> + Send + Sync>,
}

/// Delivers your own typed events to async listeners when a transaction ends.
///
/// Phase by phase, events are delivered in the order of publication, each to its listeners in the
/// order of registration, one at a time. `commit` awaits them all. Clones share their listeners.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use std::sync::Arc;
/// use cachekit::{EventBus, UnitOfWork};
///
/// struct PriceChanged {
///     cents: i64,
/// }
///
/// let bus = EventBus::new();
/// bus.before_commit(|change: Arc<PriceChanged>| async move {
///     if change.cents > 0 { Ok(()) } else { Err("nothing is free") }
/// });
/// bus.after_commit(|change: Arc<PriceChanged>| async move {
///     println!("now {} cents", change.cents);
/// });
///
/// let mut work = UnitOfWork::new(); // or a `Tx`
/// bus.publish(&mut work, PriceChanged { cents: 900 });
/// work.commit(async { std::io::Result::Ok(()) }).await?;
///
/// assert!(bus.publish_now(PriceChanged { cents: 0 }).await.is_err());
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct EventBus {
    listeners: Arc<RwLock<HashMap<TypeId, Arc<Vec<Listener>>>>>,
}

impl EventBus {
    /// A bus with no listeners.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs `listener` while the transaction is still open. An error or a panic vetoes the commit.
    pub fn before_commit<E, F>(
        &self,
        listener: impl Fn(Arc<E>) -> F + Send + Sync + 'static,
    ) -> &Self
    where
        E: Send + Sync + 'static,
        F: Future<Output: ListenerResult> + Send + 'static,
    {
        self.listen(Phase::BeforeCommit, move |event, _| listener(event))
    }

    /// Runs `listener` after the commit and its evictions. An error or a panic is logged, and
    /// stops nothing.
    pub fn after_commit<E, F>(
        &self,
        listener: impl Fn(Arc<E>) -> F + Send + Sync + 'static,
    ) -> &Self
    where
        E: Send + Sync + 'static,
        F: Future<Output: ListenerResult> + Send + 'static,
    {
        self.listen(Phase::AfterCommit, move |event, _| listener(event))
    }

    /// Runs `listener` when the transaction ends, if it was rolled back or the event's savepoint
    /// was.
    pub fn after_rollback<E, F>(
        &self,
        listener: impl Fn(Arc<E>) -> F + Send + Sync + 'static,
    ) -> &Self
    where
        E: Send + Sync + 'static,
        F: Future<Output: ListenerResult> + Send + 'static,
    {
        self.listen(Phase::AfterRollback, move |event, _| listener(event))
    }

    /// Runs `listener` last, whatever the outcome. No other phase hears of [`Outcome::Unknown`].
    pub fn after_completion<E, F>(
        &self,
        listener: impl Fn(Arc<E>, Outcome) -> F + Send + Sync + 'static,
    ) -> &Self
    where
        E: Send + Sync + 'static,
        F: Future<Output: ListenerResult> + Send + 'static,
    {
        self.listen(Phase::AfterCompletion, listener)
    }

    /// Queues `event` on a transaction, for the listeners that its type has now.
    pub fn publish<E: Send + Sync + 'static>(
        &self,
        tx: &mut (impl Transactional + ?Sized),
        event: E,
    ) {
        let Some(listeners) = self.listeners.read().get(&TypeId::of::<E>()).cloned() else {
            return;
        };
        let published = Published::new(Arc::new(event), type_name::<E>(), listeners);
        tx.unit_of_work()
            .with_queue(|queue| queue.events.push(published));
    }

    /// Delivers `event` from outside a transaction, as one that held nothing else would.
    ///
    /// Called by a `before_commit` listener, it runs the event's own `before_commit` listeners, and
    /// leaves the other phases to that listener's transaction.
    ///
    /// # Errors
    ///
    /// [`CommitError::Vetoed`], if a `before_commit` listener fails.
    pub async fn publish_now<E: Send + Sync + 'static>(
        &self,
        event: E,
    ) -> Result<(), CommitError<Infallible>> {
        let mut work = UnitOfWork::new();
        self.publish(&mut work, event);
        work.close()
            .events
            .publish()
            .await
            .map_err(CommitError::Vetoed)
    }

    fn listen<E, F>(
        &self,
        phase: Phase,
        listener: impl Fn(Arc<E>, Outcome) -> F + Send + Sync + 'static,
    ) -> &Self
    where
        E: Send + Sync + 'static,
        F: Future<Output: ListenerResult> + Send + 'static,
    {
        let call = Arc::new(move |event: AnyEvent, outcome| {
            let call = listener(event.downcast().ok()?, outcome);
            Some(call.map(ListenerResult::into_result).boxed())
        });
        let mut listeners = self.listeners.write();
        let of_this_type = listeners.entry(TypeId::of::<E>()).or_default();
        Arc::make_mut(of_this_type).push(Listener { phase, call });
        self
    }
}

impl fmt::Debug for EventBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listeners: usize = self.listeners.read().values().map(|of| of.len()).sum();
        f.debug_struct("EventBus")
            .field("listeners", &listeners)
            .finish()
    }
}
