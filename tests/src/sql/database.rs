//! A database of either kind, written to behind the cache's back.

use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection};
use tokio::sync::OnceCell;

use super::{MySql, Postgres};

/// Defines a function that makes an empty database on a server that all tests share.
macro_rules! on_shared_release {
    ($name:ident, $server:ident, $version:literal) => {
        /// An empty database on this release. Only a test that is marked `#[ignore]` may ask.
        pub async fn $name() -> Self {
            static SERVER: OnceCell<$server> = OnceCell::const_new();
            let server = SERVER.get_or_init(|| $server::start_release($version, &[]));
            Self::at(server.await.fresh_database().await)
        }
    };
}

/// One database on a Postgres, MySQL or MariaDB server.
#[derive(Clone, Debug)]
pub struct Database {
    /// Its URL, with a login.
    pub url: String,
}

impl Database {
    /// The database at `url`.
    pub fn at(url: impl Into<String>) -> Self {
        Self { url: url.into() }
    }

    /// An empty database on the shared Postgres.
    pub async fn postgres() -> Self {
        Self::at(Postgres::shared().await.fresh_database().await)
    }

    /// An empty database on the shared MariaDB.
    pub async fn mariadb() -> Self {
        Self::at(MySql::shared().await.fresh_database().await)
    }

    on_shared_release!(postgres_13, Postgres, "13");
    on_shared_release!(postgres_18, Postgres, "18");
    on_shared_release!(mysql_8_4, MySql, "8.4");
    on_shared_release!(mysql_9_6, MySql, "9.6");

    /// Whether it is on MariaDB.
    pub async fn is_mariadb(&self) -> bool {
        self.count("(SELECT 1) t WHERE version() LIKE '%MariaDB%'")
            .await
            == 1
    }

    /// Whether it is on Postgres.
    pub fn is_postgres(&self) -> bool {
        self.url.starts_with("postgres")
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.url.rsplit_once('/').unwrap().1
    }

    /// The same database, for `user` or `user:password`.
    pub fn for_login(&self, login: &str) -> Self {
        let (scheme, rest) = self.url.split_once("://").unwrap();
        Self::at(format!(
            "{scheme}://{login}@{}",
            rest.split_once('@').unwrap().1
        ))
    }

    /// Runs statements on a new connection.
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

    /// The result of `SELECT count(*) FROM {from}`.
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
