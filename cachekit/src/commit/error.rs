//! Why a commit failed.

use super::ListenerError;

/// Why a commit failed. `E` is the database driver's error.
///
/// For sqlx it converts into `sqlx::Error`, and the database's own error comes out unchanged, so
/// code that retries a serialization failure keeps working.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CommitError<E> {
    /// A `before_commit` listener failed or panicked. Nothing was committed.
    #[error("a `before_commit` listener vetoed the commit")]
    Vetoed(#[source] ListenerError),
    /// The database refused the commit, or had aborted the transaction. Nothing was committed.
    #[error("the transaction was rolled back")]
    RolledBack(#[source] E),
    /// The commit may or may not have happened. Its keys are not cached until that is safe.
    #[error("the commit failed, and may or may not have taken effect")]
    Unknown(#[source] E),
    /// The transaction was already over: the database had rolled it back, or a statement had
    /// committed it. Each statement since then committed by itself, and its keys were evicted.
    #[error(
        "the transaction ended before its commit, as after a deadlock or an implicit commit; \
         each statement since then committed by itself"
    )]
    EndedEarly,
    /// A savepoint's `commit` or `rollback` was dropped halfway. The transaction was rolled back.
    #[error("the transaction was rolled back, because the end of a savepoint was cancelled")]
    SavepointCancelled,
    /// A durable eviction found no outbox. The transaction was rolled back.
    #[error(
        "the transaction was rolled back, because its durable evictions need the table \
         `cache_invalidation`: run `cachekit outbox migrate`"
    )]
    NoOutbox,
    /// A durable eviction was queued on a bare [`UnitOfWork`](crate::UnitOfWork), which has no
    /// connection to write it with. Nothing was committed.
    #[error("a durable eviction needs a `cachekit::Tx`, and was queued on a bare `UnitOfWork`")]
    DurableNeedsTx,
}
