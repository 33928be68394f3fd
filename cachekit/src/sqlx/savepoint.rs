//! A part of a transaction that can be rolled back by itself.

use std::ops::{Deref, DerefMut};

use sqlx_core::transaction::TransactionManager;

use super::{Driver, Tx};
use crate::commit::{Mark, Queue, Transactional, UnitOfWork};

/// A savepoint in a [`Tx`], from [`Tx::savepoint`]. Dropping it rolls back to where it began.
///
/// It derefs to the `Tx`, so pass `&mut savepoint` where a `&mut Tx` is wanted, and run queries on
/// `&mut **savepoint`.
#[derive(Debug)]
#[must_use = "a savepoint that is not committed is rolled back"]
pub struct Savepoint<'t, DB: Driver> {
    tx: &'t mut Tx<DB>,
    mark: Mark,
    released: bool,
    /// Whether the database still has it.
    open: bool,
}

impl<DB: Driver> Tx<DB> {
    /// Begins a savepoint. What is queued inside it is discarded unless it is committed.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> sqlx::Result<()> {
    /// # let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
    /// let mut tx = cachekit::Tx::begin(&pool).await?;
    /// let mut attempt = tx.savepoint().await?;
    /// match sqlx::query("DELETE FROM drafts").execute(&mut **attempt).await {
    ///     Ok(_) => attempt.commit().await?,
    ///     Err(_) => attempt.rollback().await?,
    /// }
    /// tx.commit().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the database refuses, or has already ended the transaction.
    pub async fn savepoint(&mut self) -> sqlx::Result<Savepoint<'_, DB>> {
        let open = self.open();
        DB::allow_savepoint(&mut open.connection).await?;
        DB::TransactionManager::begin(&mut open.connection, None).await?;
        // On SQLite, sqlx begins a new transaction if it finds that ours has ended.
        if open.depth() < open.savepoints + 2 {
            DB::TransactionManager::start_rollback(&mut open.connection);
            return Err(sqlx::Error::BeginFailed);
        }
        open.savepoints += 1;
        Ok(Savepoint {
            mark: self.work.with_queue(Queue::mark),
            tx: self,
            released: false,
            open: true,
        })
    }
}

impl<DB: Driver> Savepoint<'_, DB> {
    /// Releases the savepoint: its writes, evictions and events now wait for the transaction.
    ///
    /// # Errors
    ///
    /// If the database refuses, as Postgres does after a failed statement. The savepoint is then
    /// rolled back.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        self.end(true).await
    }

    /// Undoes the savepoint's writes and discards its evictions.
    ///
    /// # Errors
    ///
    /// If the database refuses, as MySQL does when a deadlock has ended the whole transaction.
    pub async fn rollback(mut self) -> sqlx::Result<()> {
        self.end(false).await
    }

    async fn end(&mut self, release: bool) -> sqlx::Result<()> {
        let open = self.tx.open();
        // Stays set if this future is dropped before the database has answered.
        let was_in_doubt = std::mem::replace(&mut open.in_doubt, true);
        let ended = match release {
            true => DB::TransactionManager::commit(&mut open.connection).await,
            false => DB::TransactionManager::rollback(&mut open.connection).await,
        };
        open.in_doubt = was_in_doubt;
        ended?;
        (self.open, self.released) = (false, release);
        Ok(())
    }
}

impl<DB: Driver> Drop for Savepoint<'_, DB> {
    fn drop(&mut self) {
        let open = self.tx.open();
        open.savepoints = open.savepoints.saturating_sub(1);
        if self.open {
            DB::TransactionManager::start_rollback(&mut open.connection);
        }
        if !self.released {
            self.tx.work.with_queue(|queue| queue.undo_since(self.mark));
        }
    }
}

impl<DB: Driver> Transactional for Savepoint<'_, DB> {
    fn unit_of_work(&self) -> &UnitOfWork {
        self.tx.unit_of_work()
    }
}

impl<DB: Driver> Deref for Savepoint<'_, DB> {
    type Target = Tx<DB>;

    fn deref(&self) -> &Tx<DB> {
        self.tx
    }
}

impl<DB: Driver> DerefMut for Savepoint<'_, DB> {
    fn deref_mut(&mut self) -> &mut Tx<DB> {
        self.tx
    }
}
