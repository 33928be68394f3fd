//! Evictions that survive a writer which cannot reach the cache and then dies.
//!
//! A [durable](crate::Eviction::durable) eviction is written to the table `cache_invalidation`
//! inside the [`Tx`](crate::Tx) that causes it. The commit still evicts at once. A [`Relay`] evicts
//! again from the table, and deletes each row once the cache has confirmed.
//!
//! ```
//! # #[cfg(not(feature = "sqlite"))] fn main() {}
//! # #[cfg(feature = "sqlite")] #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
//! # let (cache, id, shutdown) = (cachekit::Cache::memory(), 42, async {});
//! use cachekit::outbox::{self, Relay};
//! use cachekit::{Eviction, Transactional, Tx, key};
//!
//! outbox::migrate(&pool).await?;
//! let relay = tokio::spawn(Relay::new(cache.clone(), pool.clone()).run(shutdown));
//!
//! let tx = Tx::begin(&pool).await?;
//! let eviction = Eviction::from(key!("product:{id}")).durable();
//! tx.unit_of_work().evict(&cache, eviction); // or `#[evicts(durable)]`
//! tx.commit().await?;
//! # relay.await??;
//! # Ok(()) }
//! ```

mod relay;
mod row;
mod store;
mod table;

use sqlx::Pool;

use super::Driver;
use crate::backend::BackendError;
use crate::commit::CommitError;
use crate::evict::Addressed;
pub use relay::Relay;
pub(crate) use store::Store;

/// Why the outbox could not be created or relayed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OutboxError {
    /// The database has no outbox.
    #[error("the table `cache_invalidation` does not exist: run `cachekit outbox migrate`")]
    NoTable,
    /// The database failed, or did not answer in time.
    #[error(transparent)]
    Database(sqlx::Error),
    /// The cache did not confirm an eviction.
    #[error(transparent)]
    Cache(#[from] BackendError),
}

impl OutboxError {
    fn from_database<DB: Driver>(error: sqlx::Error) -> Self {
        match DB::is_missing_table(&error) {
            true => Self::NoTable,
            false => Self::Database(error),
        }
    }
}

/// The SQL that [`migrate`] runs, for migrations of your own: `outbox::schema::<Postgres>()`.
pub fn schema<DB: Driver>() -> String {
    table::schema::<DB>()
}

/// Creates the table `cache_invalidation` unless it exists. Instances may call this at once.
///
/// # Errors
///
/// If the database refuses, or has a table of that name with other columns.
pub async fn migrate<DB: Driver>(pool: &Pool<DB>) -> Result<(), OutboxError> {
    let mut connection = pool.acquire().await.map_err(OutboxError::Database)?;
    // Looking first spares a service that may not create tables.
    if table::probe::<DB>(&mut connection).await.is_ok() {
        return Ok(());
    }
    let created = DB::execute(&mut connection, schema::<DB>()).await;
    // Of two that create it at once, one may fail although the table is there.
    let probed = table::probe::<DB>(&mut connection).await;
    probed.map_err(|error| OutboxError::Database(created.err().unwrap_or(error)))
}

/// Writes the durable ones of `evictions` to the outbox, in one statement.
pub(crate) async fn record<DB: Driver>(
    connection: &mut DB::Connection,
    evictions: &[Addressed],
) -> Result<(), CommitError<sqlx::Error>> {
    let rows = row::pack(evictions);
    if rows.is_empty() {
        return Ok(());
    }
    DB::insert(connection, rows)
        .await
        .map_err(|error| match DB::is_missing_table(&error) {
            true => CommitError::NoOutbox,
            false => CommitError::RolledBack(error),
        })
}
