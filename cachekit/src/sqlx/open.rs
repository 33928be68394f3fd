//! A pooled connection inside a transaction. It never goes back to the pool in that state.

use sqlx::SqlStr;
use sqlx::pool::PoolConnection;
use sqlx_core::transaction::TransactionManager;

use super::driver::has_code;
use super::{Driver, outbox};
use crate::commit::{CommitError, DatabaseTransaction, QueuedEvictions};

pub(super) struct OpenTransaction<DB: Driver> {
    pub connection: PoolConnection<DB>,
    /// How many savepoint guards are alive.
    pub savepoints: usize,
    /// The end of a savepoint was cancelled, so nobody knows which statements still count.
    pub in_doubt: bool,
    extent: Extent,
}

/// How much of what was run is inside the transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Extent {
    Unasked,
    Whole,
    /// Some statements may have committed by themselves.
    Partial,
}

impl<DB: Driver> OpenTransaction<DB> {
    pub async fn begin(
        connection: PoolConnection<DB>,
        statement: Option<SqlStr>,
    ) -> sqlx::Result<Self> {
        let mut open = Self {
            connection,
            savepoints: 0,
            in_doubt: false,
            extent: Extent::Unasked,
        };
        DB::begin(&mut open.connection, statement).await?;
        Ok(open)
    }

    /// One for the transaction and one for each savepoint, as sqlx counts them.
    pub fn depth(&self) -> usize {
        DB::TransactionManager::get_transaction_depth(&self.connection)
    }

    /// Asks the database whether a COMMIT would commit everything since the beginning.
    async fn check(&mut self) -> Result<(), CommitError<sqlx::Error>> {
        let open = self.is_open().await;
        self.extent = match open {
            Ok(false) => Extent::Partial,
            Err(_) if DB::ENDS_EARLY => Extent::Partial,
            _ => Extent::Whole,
        };
        match open {
            _ if self.in_doubt => Err(CommitError::SavepointCancelled),
            Ok(true) => Ok(()),
            Ok(false) => Err(CommitError::EndedEarly),
            Err(error) => Err(CommitError::RolledBack(error)),
        }
    }

    async fn is_open(&mut self) -> sqlx::Result<bool> {
        // Savepoints whose guards were leaked count as released.
        for _ in 0..std::mem::take(&mut self.savepoints) {
            DB::TransactionManager::commit(&mut self.connection).await?;
        }
        DB::is_open(&mut self.connection).await
    }

    /// A failed COMMIT is a rollback only if the server itself refused it, and lives to say so.
    async fn explain(&mut self, error: sqlx::Error) -> CommitError<sqlx::Error> {
        const COMPLETION_UNKNOWN: [&str; 2] = ["40003", "08007"];
        let refused = error.as_database_error().is_some()
            && !COMPLETION_UNKNOWN.iter().any(|code| has_code(&error, code));
        if refused && self.send_rollback().await.is_ok() {
            return CommitError::RolledBack(error);
        }
        self.connection.close_on_drop();
        CommitError::Unknown(error)
    }

    async fn send_rollback(&mut self) -> sqlx::Result<()> {
        while self.depth() > 0 {
            let rolled_back = DB::TransactionManager::rollback(&mut self.connection).await;
            rolled_back.inspect_err(|_| self.connection.close_on_drop())?;
        }
        Ok(())
    }
}

impl<DB: Driver> DatabaseTransaction for OpenTransaction<DB> {
    type Output = ();
    type Error = sqlx::Error;

    async fn prepare(
        &mut self,
        evictions: QueuedEvictions<'_>,
    ) -> Result<(), CommitError<sqlx::Error>> {
        self.check().await?;
        outbox::record::<DB>(&mut self.connection, evictions.0).await
    }

    async fn commit(mut self) -> Result<(), CommitError<sqlx::Error>> {
        // More than once only if a nested sqlx `Transaction` was leaked.
        while self.depth() > 0 {
            if let Err(error) = DB::TransactionManager::commit(&mut self.connection).await {
                return Err(self.explain(error).await);
            }
        }
        Ok(())
    }

    async fn may_have_committed(&mut self) -> bool {
        if self.extent == Extent::Unasked && DB::ENDS_EARLY {
            _ = self.check().await;
        }
        self.extent == Extent::Partial
    }

    async fn roll_back(mut self, owed: QueuedEvictions<'_>) -> sqlx::Result<()> {
        self.send_rollback().await?;
        // Too late to be atomic, but still a second chance if the cache is out of reach.
        _ = outbox::record::<DB>(&mut self.connection, owed.0).await;
        Ok(())
    }
}

impl<DB: Driver> Drop for OpenTransaction<DB> {
    fn drop(&mut self) {
        for _ in 0..self.depth() {
            DB::TransactionManager::start_rollback(&mut self.connection);
        }
    }
}

impl From<CommitError<sqlx::Error>> for sqlx::Error {
    fn from(error: CommitError<Self>) -> Self {
        // `InvalidArgument` is the one variant that shows a message with nothing added.
        match error {
            CommitError::RolledBack(error) | CommitError::Unknown(error) => error,
            CommitError::Vetoed(ref why) => Self::InvalidArgument(format!("{error}: {why}")),
            other => Self::InvalidArgument(other.to_string()),
        }
    }
}
