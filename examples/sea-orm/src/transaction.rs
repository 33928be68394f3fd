//! A SeaORM transaction and its evictions as one value, so that neither is committed alone.

use cachekit::{CommitError, Transactional, UnitOfWork};
use sea_orm::{DatabaseConnection, DatabaseTransaction, DbErr, TransactionTrait};

pub struct Transaction {
    orm: DatabaseTransaction,
    work: UnitOfWork,
}

/// This is how `#[evicts]` finds the queue, and how `#[cached]` knows to go around the cache.
impl Transactional for Transaction {
    fn unit_of_work(&self) -> &UnitOfWork {
        &self.work
    }
}

impl Transaction {
    pub async fn begin(db: &DatabaseConnection) -> Result<Self, DbErr> {
        Ok(Self {
            orm: db.begin().await?,
            work: UnitOfWork::new(),
        })
    }

    /// What queries run on.
    pub fn orm(&self) -> &DatabaseTransaction {
        &self.orm
    }

    /// Fences the queued keys, commits, and evicts them.
    pub async fn commit(self) -> Result<(), CommitError<DbErr>> {
        self.work.commit(self.orm.commit()).await
    }

    /// Evicts nothing. Dropping the transaction does the same.
    pub async fn rollback(self) -> Result<(), DbErr> {
        let rolled_back = self.orm.rollback().await;
        self.work.rollback().await;
        rolled_back
    }
}
