//! The queue of what must happen when a transaction ends, for any database driver.

mod error;
mod queue;

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::events::Outcome;
use crate::task::to_completion;
use crate::write::Fences;
use crate::{Cache, Eviction};
pub use error::CommitError;
#[cfg(feature = "__sqlx")]
pub(crate) use queue::Mark;
pub(crate) use queue::Queue;

/// The evictions and events that wait for a transaction to commit.
///
/// It knows no database driver, so it serves any ORM. With sqlx, use a `Tx`, which holds one.
/// Dropping it is a [rollback](Self::rollback).
///
/// ```
/// # struct OrmTransaction;
/// # impl OrmTransaction { async fn commit(self) -> std::io::Result<()> { Ok(()) } }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (cache, orm_tx, id) = (cachekit::Cache::memory(), OrmTransaction, 42);
/// use cachekit::{UnitOfWork, key};
///
/// let work = UnitOfWork::new();
/// work.evict(&cache, key!("product:{id}"));
/// work.commit(orm_tx.commit()).await?;
/// # Ok(()) }
/// ```
pub struct UnitOfWork {
    handle: WorkHandle,
}

/// A type that holds a transaction's [`UnitOfWork`], so that writers can queue on it.
///
/// ```
/// use cachekit::{Transactional, UnitOfWork};
///
/// struct Request {
///     user: u64,
///     work: UnitOfWork,
/// }
///
/// impl Transactional for Request {
///     fn unit_of_work(&self) -> &UnitOfWork {
///         &self.work
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot queue work until a commit",
    note = "use a `cachekit::Tx` or a `cachekit::UnitOfWork`, or implement `Transactional` for \
            a type that holds one"
)]
pub trait Transactional {
    /// The transaction's queue.
    fn unit_of_work(&self) -> &UnitOfWork;
}

impl Transactional for UnitOfWork {
    fn unit_of_work(&self) -> &UnitOfWork {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<T: Transactional + ?Sized> Transactional for &mut T {
    fn unit_of_work(&self) -> &UnitOfWork {
        T::unit_of_work(self)
    }
}

/// Lets a writer add to the queue after its body, which may have taken the transaction.
#[derive(Clone)]
pub(crate) struct WorkHandle(Arc<Mutex<Option<Queue>>>);

impl WorkHandle {
    /// Gives the eviction back if the transaction has ended or begun to commit.
    pub fn evict(&self, cache: &Cache, eviction: Eviction) -> Result<(), Eviction> {
        match &mut *self.0.lock() {
            Some(queue) => queue.evictions.push((cache.clone(), eviction)),
            None => return Err(eviction),
        }
        Ok(())
    }
}

impl UnitOfWork {
    /// An empty queue.
    pub fn new() -> Self {
        Self {
            handle: WorkHandle(Arc::new(Mutex::new(Some(Queue::default())))),
        }
    }

    /// Queues an eviction from `cache` until the commit.
    pub fn evict(&self, cache: &Cache, eviction: impl Into<Eviction>) {
        let queued = (cache.clone(), eviction.into());
        self.with_queue(|queue| queue.evictions.push(queued));
    }

    /// Runs `commit` between fencing the queued keys and releasing them, then awaits the listeners.
    ///
    /// `commit` must do nothing until it is polled, and return `Ok` only if the database committed.
    /// If this future is dropped while `commit` runs, the fences stay until their deadline.
    ///
    /// # Errors
    ///
    /// [`CommitError::Unknown`] holds the error of `commit`. After any other error `commit` was
    /// dropped without being polled, which rolls an ORM's transaction back.
    pub async fn commit<T, E>(
        self,
        commit: impl Future<Output = Result<T, E>>,
    ) -> Result<T, CommitError<E>> {
        let Queue {
            evictions,
            mut events,
            ..
        } = self.close();
        let allowed = if evictions.iter().any(|(_, eviction)| eviction.durable) {
            Err(CommitError::DurableNeedsTx)
        } else {
            events.before_commit().await.map_err(CommitError::Vetoed)
        };
        if let Err(refusal) = allowed {
            // First, so that no listener waits for the transaction's locks.
            drop(commit);
            events.announce().await;
            return Err(refusal);
        }

        let mut fences = Fences::raise(evictions).await;
        events.outcome = Outcome::Unknown;
        let result = fences.hold(commit).await;
        if result.is_ok() {
            events.outcome = Outcome::Committed;
            to_completion(async move {
                fences.release().await;
                events.announce().await;
            })
            .await;
        } else {
            drop(fences);
            events.announce().await;
        }
        result.map_err(CommitError::Unknown)
    }

    /// Discards the evictions and awaits the listeners. Roll the database's transaction back first.
    pub async fn rollback(self) {
        self.close().events.announce().await;
    }

    pub(crate) fn handle(&self) -> WorkHandle {
        self.handle.clone()
    }

    /// Only the owner closes the queue, on its way out, so nothing else finds it closed.
    pub(crate) fn with_queue<T: Default>(&self, with: impl FnOnce(&mut Queue) -> T) -> T {
        self.handle.0.lock().as_mut().map(with).unwrap_or_default()
    }

    pub(crate) fn close(&self) -> Queue {
        self.handle.0.lock().take().unwrap_or_default()
    }
}

impl Default for UnitOfWork {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for UnitOfWork {
    fn drop(&mut self) {
        // A writer's handle may outlive us, and must not queue what nobody will commit.
        drop(self.close());
    }
}

impl fmt::Debug for UnitOfWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (evictions, events) = self.with_queue(|q| (q.evictions.len(), q.events.len()));
        f.debug_struct("UnitOfWork")
            .field("evictions", &evictions)
            .field("events", &events)
            .finish()
    }
}
