//! What a commit needs from a database layer.

use super::CommitError;
use crate::evict::Addressed;

/// A database layer's open transaction, which [`UnitOfWork::commit_with`] can end.
///
/// Implement it to tell a refused commit from one whose outcome is unknown, which
/// [`UnitOfWork::commit`] cannot.
///
/// ```
/// # struct OrmTransaction;
/// # impl OrmTransaction {
/// #     async fn commit(self) -> std::io::Result<()> { Ok(()) }
/// #     async fn rollback(self) -> std::io::Result<()> { Ok(()) }
/// # }
/// # fn was_refused(_: &std::io::Error) -> bool { true }
/// use cachekit::{CommitError, DatabaseTransaction, QueuedEvictions, UnitOfWork};
///
/// struct Open(OrmTransaction);
///
/// impl DatabaseTransaction for Open {
///     type Output = ();
///     type Error = std::io::Error;
///
///     async fn commit(self) -> Result<(), CommitError<Self::Error>> {
///         self.0.commit().await.map_err(|error| match was_refused(&error) {
///             true => CommitError::RolledBack(error),
///             false => CommitError::Unknown(error),
///         })
///     }
///
///     async fn roll_back(self, _: QueuedEvictions<'_>) -> Result<(), Self::Error> {
///         self.0.rollback().await
///     }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// UnitOfWork::new().commit_with(Open(OrmTransaction)).await?;
/// # Ok(()) }
/// ```
///
/// [`UnitOfWork::commit`]: crate::UnitOfWork::commit
/// [`UnitOfWork::commit_with`]: crate::UnitOfWork::commit_with
pub trait DatabaseTransaction {
    /// What a commit returns.
    type Output;
    /// The database layer's error.
    type Error;

    /// Runs just before the commit, while the keys are being fenced. An error rolls back.
    ///
    /// By default it refuses durable evictions, since it has no outbox to write them to.
    fn prepare(
        &mut self,
        evictions: QueuedEvictions<'_>,
    ) -> impl Future<Output = Result<(), CommitError<Self::Error>>> {
        let is_durable = evictions.0.iter().any(|(_, eviction)| eviction.durable);
        async move {
            match is_durable {
                true => Err(CommitError::DurableNeedsTx),
                false => Ok(()),
            }
        }
    }

    /// Commits. Any error but [`CommitError::RolledBack`] means that it may have.
    fn commit(self) -> impl Future<Output = Result<Self::Output, CommitError<Self::Error>>>;

    /// Whether some writes may survive a rollback, as after an implicit commit. Default: false.
    fn may_have_committed(&mut self) -> impl Future<Output = bool> {
        async { false }
    }

    /// Rolls back. `owed` is what will be evicted all the same, because of
    /// [`may_have_committed`](Self::may_have_committed).
    fn roll_back(self, owed: QueuedEvictions<'_>) -> impl Future<Output = Result<(), Self::Error>>;
}

/// The evictions that wait for a [`DatabaseTransaction`].
#[derive(Clone, Copy)]
pub struct QueuedEvictions<'a>(pub(crate) &'a [Addressed]);

/// A transaction of which only the future that commits it is known. Dropping that rolls it back.
pub(super) struct CommitFuture<F>(pub F);

impl<T, E, F: Future<Output = Result<T, E>>> DatabaseTransaction for CommitFuture<F> {
    type Output = T;
    type Error = E;

    async fn commit(self) -> Result<T, CommitError<E>> {
        self.0.await.map_err(CommitError::Unknown)
    }

    async fn roll_back(self, _: QueuedEvictions<'_>) -> Result<(), E> {
        Ok(())
    }
}
