//! A pooled connection inside a transaction, which it never takes back to the pool.

use sqlx::SqlStr;
use sqlx::pool::PoolConnection;
use sqlx_core::transaction::TransactionManager;

use super::{Driver, has_code};
use crate::CommitError;

pub(super) struct Session<DB: Driver> {
    pub connection: PoolConnection<DB>,
    /// How many savepoint guards are alive.
    pub savepoints: usize,
    /// The end of a savepoint was cancelled, so nobody knows which statements still count.
    pub in_doubt: bool,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Unasked,
    /// Every statement so far was inside the transaction.
    Whole,
    /// Some statements may have committed by themselves.
    Leaky,
}

impl<DB: Driver> Session<DB> {
    pub async fn begin(
        connection: PoolConnection<DB>,
        statement: Option<SqlStr>,
    ) -> sqlx::Result<Self> {
        let mut session = Self {
            connection,
            savepoints: 0,
            in_doubt: false,
            standing: Standing::Unasked,
        };
        DB::begin(&mut session.connection, statement).await?;
        Ok(session)
    }

    /// One for the transaction and one for each savepoint, as sqlx counts them.
    pub fn depth(&self) -> usize {
        DB::TransactionManager::get_transaction_depth(&self.connection)
    }

    /// Asks the database whether a COMMIT would commit everything since the beginning.
    pub async fn check(&mut self) -> Result<(), CommitError<sqlx::Error>> {
        let open = self.is_open().await;
        self.standing = match open {
            Ok(false) => Standing::Leaky,
            Err(_) if DB::ENDS_EARLY => Standing::Leaky,
            _ => Standing::Whole,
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

    /// Whether a rollback may leave some of the transaction's writes in place.
    pub async fn may_have_leaked(&mut self) -> bool {
        if self.standing == Standing::Unasked && DB::ENDS_EARLY {
            _ = self.check().await;
        }
        self.standing == Standing::Leaky
    }

    pub async fn commit(&mut self) -> Result<(), CommitError<sqlx::Error>> {
        // More than once only if a nested sqlx `Transaction` was leaked.
        while self.depth() > 0 {
            if let Err(error) = DB::TransactionManager::commit(&mut self.connection).await {
                return Err(self.explain(error).await);
            }
        }
        Ok(())
    }

    /// A failed COMMIT is a rollback only if the server itself refused it, and lives to say so.
    async fn explain(&mut self, error: sqlx::Error) -> CommitError<sqlx::Error> {
        const COMPLETION_UNKNOWN: [&str; 2] = ["40003", "08007"];
        let refused = error.as_database_error().is_some()
            && !COMPLETION_UNKNOWN.iter().any(|code| has_code(&error, code));
        if refused && self.roll_back().await.is_ok() {
            return CommitError::RolledBack(error);
        }
        self.connection.close_on_drop();
        CommitError::Unknown(error)
    }

    pub async fn roll_back(&mut self) -> sqlx::Result<()> {
        while self.depth() > 0 {
            let rolled_back = DB::TransactionManager::rollback(&mut self.connection).await;
            rolled_back.inspect_err(|_| self.connection.close_on_drop())?;
        }
        Ok(())
    }
}

impl<DB: Driver> Drop for Session<DB> {
    fn drop(&mut self) {
        for _ in 0..self.depth() {
            DB::TransactionManager::start_rollback(&mut self.connection);
        }
    }
}
