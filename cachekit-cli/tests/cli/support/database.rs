//! A database of either kind, written to behind the cache's back.

use cachekit_tests::{MySql, Postgres};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection};

/// The URL of a MySQL server, without a database, to use in place of the shared MariaDB.
const OTHER_MYSQL: &str = "CACHEKIT_TEST_MYSQL_URL";

#[derive(Clone)]
pub struct Database {
    pub url: String,
}

impl Database {
    pub fn at(url: impl Into<String>) -> Self {
        Self { url: url.into() }
    }

    pub async fn postgres() -> Self {
        Self::at(Postgres::shared().await.fresh_database().await)
    }

    pub async fn mysql() -> Self {
        let Ok(server) = std::env::var(OTHER_MYSQL) else {
            return Self::at(MySql::shared().await.fresh_database().await);
        };
        let name = format!("test_{:x}", fastrand::u64(..));
        Self::at(&server)
            .run(&format!("CREATE DATABASE {name} CHARSET utf8mb4"))
            .await;
        Self::at(format!("{server}/{name}"))
    }

    pub fn is_postgres(&self) -> bool {
        self.url.starts_with("postgres")
    }

    /// The same database, for `user` or `user:password`.
    pub fn for_login(&self, login: &str) -> Self {
        let (scheme, rest) = self.url.split_once("://").unwrap();
        Self::at(format!(
            "{scheme}://{login}@{}",
            rest.split_once('@').unwrap().1
        ))
    }

    pub async fn run(&self, sql: &str) {
        let statements = sqlx::raw_sql(AssertSqlSafe(sql));
        let done = if self.is_postgres() {
            let mut connection = PgConnection::connect(&self.url).await.unwrap();
            statements.execute(&mut connection).await.map(drop)
        } else {
            let mut connection = MySqlConnection::connect(&self.url).await.unwrap();
            statements.execute(&mut connection).await.map(drop)
        };
        done.unwrap_or_else(|error| panic!("{sql}: {error}"));
    }

    pub async fn count(&self, from: &str) -> i64 {
        let sql = AssertSqlSafe(format!("SELECT count(*) FROM {from}"));
        let count = if self.is_postgres() {
            let mut connection = PgConnection::connect(&self.url).await.unwrap();
            sqlx::query_scalar(sql).fetch_one(&mut connection).await
        } else {
            let mut connection = MySqlConnection::connect(&self.url).await.unwrap();
            sqlx::query_scalar(sql).fetch_one(&mut connection).await
        };
        count.unwrap()
    }
}
