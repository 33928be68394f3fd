//! How each database shows that a transaction is no longer the one that was begun.

use sqlx::{Database, Executor, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::outbox::Store;

/// A database that [`Tx`](crate::Tx) and the [outbox](crate::outbox) support: `sqlx::Postgres`,
/// `sqlx::MySql` or `sqlx::Sqlite`, each behind the feature of its name.
#[diagnostic::on_unimplemented(
    message = "cachekit has no driver for `{Self}`",
    note = "turn on cachekit's feature `postgres`, `mysql` or `sqlite`, or use a `UnitOfWork`"
)]
pub trait Driver: Dialect + Store {}

pub trait Dialect: Database {
    /// Whether an error can end a transaction, leaving later statements to commit by themselves.
    const ENDS_EARLY: bool;

    fn begin(
        connection: &mut Self::Connection,
        statement: Option<SqlStr>,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        Self::TransactionManager::begin(connection, statement)
    }

    /// Fails if asking sqlx for a savepoint now could do harm.
    fn allow_savepoint(_: &mut Self::Connection) -> impl Future<Output = sqlx::Result<()>> + Send {
        async { Ok(()) }
    }

    /// Whether the transaction is still open. It may be asked once. An error means that the
    /// transaction cannot commit.
    fn is_open(
        connection: &mut Self::Connection,
    ) -> impl Future<Output = sqlx::Result<bool>> + Send;
}

#[cfg(feature = "postgres")]
impl Driver for sqlx::Postgres {}

#[cfg(feature = "postgres")]
impl Dialect for sqlx::Postgres {
    const ENDS_EARLY: bool = false;

    // When SAVEPOINT fails, sqlx rolls back to its name. An earlier savepoint may have left that
    // name behind, and the failed transaction would then go on without the writes made since.
    async fn allow_savepoint(connection: &mut Self::Connection) -> sqlx::Result<()> {
        // Unlike a SELECT, this takes no snapshot.
        connection.execute("SHOW server_version").await.map(drop)
    }

    // After a failed statement Postgres answers COMMIT with a rollback, which sqlx calls success.
    // Any other statement fails.
    async fn is_open(connection: &mut Self::Connection) -> sqlx::Result<bool> {
        const NO_ACTIVE_TRANSACTION: &str = "25P01";
        let probe = "SAVEPOINT cachekit; RELEASE SAVEPOINT cachekit";
        match connection.execute(probe).await {
            Err(error) if has_code(&error, NO_ACTIVE_TRANSACTION) => Ok(false),
            answer => answer.map(|_| true),
        }
    }
}

#[cfg(feature = "mysql")]
impl Driver for sqlx::MySql {}

/// MySQL cannot say whether a transaction is open, but a savepoint lasts exactly as long as one.
#[cfg(feature = "mysql")]
impl Dialect for sqlx::MySql {
    const ENDS_EARLY: bool = true;

    async fn begin(connection: &mut Self::Connection, own: Option<SqlStr>) -> sqlx::Result<()> {
        if own.is_none() {
            let both = SqlStr::from_static("BEGIN; SAVEPOINT cachekit");
            let begun = Self::TransactionManager::begin(connection, Some(both)).await;
            if begun.is_err() {
                // sqlx would not know of a transaction that the first statement began.
                _ = connection.execute("ROLLBACK").await;
            }
            return begun;
        }
        Self::TransactionManager::begin(connection, own).await?;
        connection.execute("SAVEPOINT cachekit").await.map(drop)
    }

    async fn is_open(connection: &mut Self::Connection) -> sqlx::Result<bool> {
        const NO_SUCH_SAVEPOINT: u16 = 1305;
        let number = |error: &sqlx::Error| {
            let error = error.as_database_error()?;
            Some(
                error
                    .try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>()?
                    .number(),
            )
        };
        match connection.execute("RELEASE SAVEPOINT cachekit").await {
            Err(error) if number(&error) == Some(NO_SUCH_SAVEPOINT) => Ok(false),
            answer => answer.map(|_| true),
        }
    }
}

#[cfg(feature = "sqlite")]
impl Driver for sqlx::Sqlite {}

#[cfg(feature = "sqlite")]
impl Dialect for sqlx::Sqlite {
    const ENDS_EARLY: bool = true;

    // BEGIN fails inside a transaction, and leaves it as it was.
    async fn is_open(connection: &mut Self::Connection) -> sqlx::Result<bool> {
        const SQLITE_ERROR: &str = "1";
        match connection.execute("BEGIN").await {
            Ok(_) => connection.execute("ROLLBACK").await.map(|_| false),
            Err(error) if has_code(&error, SQLITE_ERROR) => Ok(true),
            Err(error) => Err(error),
        }
    }
}

/// Whether `error` is the database's own, with this SQLSTATE or SQLite result code.
pub(crate) fn has_code(error: &sqlx::Error, code: &str) -> bool {
    let given = error.as_database_error().and_then(|error| error.code());
    given.is_some_and(|given| given == code)
}
