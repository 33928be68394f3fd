//! Plain SQL on any of the three databases.

use std::path::Path;

use cachekit::Driver;
use sqlx::{AssertSqlSafe, Executor, Row};

pub trait Db: Driver {
    fn fresh_url(files: &Path) -> impl Future<Output = String>;

    fn run(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn number(connection: &mut Self::Connection, sql: &str) -> impl Future<Output = i64> + Send;
}

macro_rules! db {
    ($database:ty, |$files:pat_param| $fresh_url:expr) => {
        impl Db for $database {
            async fn fresh_url($files: &Path) -> String {
                $fresh_url
            }

            async fn run(connection: &mut Self::Connection, sql: &str) -> sqlx::Result<()> {
                connection.execute(AssertSqlSafe(sql)).await.map(drop)
            }

            async fn number(connection: &mut Self::Connection, sql: &str) -> i64 {
                let rows = connection.fetch_all(AssertSqlSafe(sql)).await;
                rows.unwrap()[0].get(0)
            }
        }
    };
}

db!(sqlx::Postgres, |_| {
    let server = cachekit_tests::Postgres::shared().await;
    server.fresh_database().await
});
db!(sqlx::MySql, |_| {
    let server = cachekit_tests::MySql::shared().await;
    server.fresh_database().await
});
db!(sqlx::Sqlite, |files| {
    let url = format!("sqlite://{}/shop.db?mode=rwc", files.display());
    let pool = sqlx::SqlitePool::connect(&url).await.unwrap();
    pool.execute("PRAGMA journal_mode = WAL").await.unwrap();
    pool.close().await;
    url
});
