//! What the outbox needs from each database: a few pieces of SQL, and three ways to run it.

use sqlx::{AssertSqlSafe, Connection, Database, Executor, QueryBuilder, Row};

use super::row::NewRow;
use crate::sqlx::driver::has_code;

/// A row that is due. Times are the database's, in milliseconds since 1970.
pub struct DueRow {
    pub id: i64,
    pub due_at_ms: i64,
    pub now_ms: i64,
    pub evicts_again: bool,
    pub evictions: Vec<u8>,
}

pub trait Store: Database {
    /// The database's clock, in milliseconds since 1970. It is constant within a statement.
    const NOW_MS: &str;
    const ID_TYPE: &str;
    const NAMESPACE_TYPE: &str;
    const TEXT_TYPE: &str;
    const TABLE_OPTIONS: &str;
    /// The starts of statements that find their rows by id.
    const DELETE: &str = "DELETE FROM cache_invalidation";
    const UPDATE: &str = "UPDATE cache_invalidation";

    fn limit(rows: usize) -> String {
        rows.to_string()
    }

    /// What stands for the namespace in the statement that [`select`](Self::select) runs.
    fn namespace_term(_namespace: &str) -> String {
        "?".to_owned()
    }

    fn is_missing_table(error: &sqlx::Error) -> bool;

    /// `sql` holds no text but our own.
    fn execute(
        connection: &mut Self::Connection,
        sql: String,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn insert(
        connection: &mut Self::Connection,
        rows: Vec<NewRow>,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn select(
        connection: &mut Self::Connection,
        sql: String,
        namespace: String,
    ) -> impl Future<Output = sqlx::Result<Vec<DueRow>>> + Send;
}

/// The same for every database, but sqlx's bounds make them shorter as a macro than as generics.
macro_rules! statements {
    () => {
        async fn execute(connection: &mut Self::Connection, sql: String) -> sqlx::Result<()> {
            let statement = sqlx::raw_sql(AssertSqlSafe(sql));
            connection.execute(statement).await.map(drop)
        }

        async fn insert(connection: &mut Self::Connection, rows: Vec<NewRow>) -> sqlx::Result<()> {
            // Each number of rows is another statement: rare ones stay out of the statement cache.
            // If the application caches no statements, its pooler may not allow it.
            let keep_prepared = rows.len() <= 2 && connection.cached_statements_size() > 0;
            let mut insert = QueryBuilder::<Self>::new(
                "INSERT INTO cache_invalidation (namespace, evictions, again_after_ms) ",
            );
            insert.push_values(rows, |mut values, row| {
                values.push_bind(row.namespace);
                values.push_bind(row.evictions);
                values.push_bind(row.again_after_ms);
            });
            let insert = insert.build().persistent(keep_prepared);
            connection.execute(insert).await.map(drop)
        }
    };
}

/// Reads a row that `select_due` found. Unchecked, so that a row of odd types on SQLite holds up
/// no other.
macro_rules! due_row {
    ($row:ident, $evictions:ty) => {
        Ok(DueRow {
            id: $row.try_get_unchecked(0)?,
            due_at_ms: $row.try_get_unchecked(1)?,
            now_ms: $row.try_get_unchecked(2)?,
            evicts_again: $row.try_get_unchecked::<Option<i64>, _>(3)?.is_some(),
            evictions: $row.try_get_unchecked::<$evictions, _>(4)?.into(),
        })
    };
}

#[cfg(any(feature = "mysql", feature = "sqlite"))]
macro_rules! prepared_select {
    () => {
        async fn select(
            connection: &mut Self::Connection,
            sql: String,
            namespace: String,
        ) -> sqlx::Result<Vec<DueRow>> {
            // Planned each time: a plan made for an empty table is no good for a full one.
            let select = sqlx::query(AssertSqlSafe(sql)).persistent(false);
            let rows = connection.fetch_all(select.bind(namespace)).await?;
            rows.iter().map(|row| due_row!(row, &[u8])).collect()
        }
    };
}

#[cfg(feature = "postgres")]
impl Store for sqlx::Postgres {
    const NOW_MS: &str = "floor(extract(epoch FROM statement_timestamp()) * 1000)::bigint";
    const ID_TYPE: &str = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY";
    const NAMESPACE_TYPE: &str = "TEXT COLLATE \"C\"";
    const TEXT_TYPE: &str = "TEXT";
    // Vacuum's truncation would lock the table against the application's commits.
    const TABLE_OPTIONS: &str = " WITH (vacuum_truncate = false)";

    // A queue's statistics are always stale. A limit that the planner cannot read makes it walk
    // the index, where it might otherwise sort the whole backlog for each batch.
    fn limit(rows: usize) -> String {
        format!("(SELECT {rows})")
    }

    fn is_missing_table(error: &sqlx::Error) -> bool {
        has_code(error, "42P01")
    }

    fn namespace_term(namespace: &str) -> String {
        format!("E'{}'", namespace.replace('\\', r"\\").replace('\'', "''"))
    }

    // Not prepared: sqlx prepares and runs a statement in two exchanges, and outside a transaction
    // a pooler may send them to different servers.
    async fn select(
        connection: &mut Self::Connection,
        sql: String,
        _namespace: String,
    ) -> sqlx::Result<Vec<DueRow>> {
        let rows = connection.fetch_all(AssertSqlSafe(sql)).await?;
        rows.iter().map(|row| due_row!(row, &str)).collect()
    }

    statements!();
}

#[cfg(feature = "mysql")]
impl Store for sqlx::MySql {
    const NOW_MS: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000";
    const ID_TYPE: &str = "BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY";
    const NAMESPACE_TYPE: &str = "VARBINARY(1024)";
    const TEXT_TYPE: &str = "MEDIUMTEXT";
    const TABLE_OPTIONS: &str = " ENGINE = InnoDB";
    // A scan would lock the gaps that writers insert into, and wait for their uncommitted rows.
    const DELETE: &str = "DELETE cache_invalidation FROM cache_invalidation FORCE INDEX (PRIMARY)";
    const UPDATE: &str = "UPDATE cache_invalidation FORCE INDEX (PRIMARY)";

    fn is_missing_table(error: &sqlx::Error) -> bool {
        has_code(error, "42S02")
    }

    prepared_select!();
    statements!();
}

#[cfg(feature = "sqlite")]
impl Store for sqlx::Sqlite {
    const NOW_MS: &str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";
    const ID_TYPE: &str = "INTEGER PRIMARY KEY AUTOINCREMENT";
    const NAMESPACE_TYPE: &str = "TEXT";
    const TEXT_TYPE: &str = "TEXT";
    const TABLE_OPTIONS: &str = "";

    fn is_missing_table(error: &sqlx::Error) -> bool {
        has_code(error, "1") && error.to_string().contains("no such table")
    }

    prepared_select!();
    statements!();
}
