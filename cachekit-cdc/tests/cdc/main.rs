//! Change data capture on real Redis and real databases.

/// Runs each `async fn name(Database)` on every release of every database.
macro_rules! on_every_database {
    ($($name:ident),* $(,)?) => {
        on_postgres!($($name),*);
        on_mysql!($($name),*);
    };
}

macro_rules! on_postgres {
    ($($name:ident),* $(,)?) => {
        on!(postgres, [] $($name),*);
        on!(postgres_13, [ignore = "needs Postgres 13"] $($name),*);
        on!(postgres_18, [ignore = "needs Postgres 18"] $($name),*);
    };
}

macro_rules! on_mysql {
    ($($name:ident),* $(,)?) => {
        on!(mariadb, [] $($name),*);
        on!(mysql_8_4, [ignore = "needs MySQL 8.4"] $($name),*);
        on!(mysql_9_6, [ignore = "needs MySQL 9.6"] $($name),*);
    };
}

macro_rules! on {
    ($release:ident, $ignore:tt $($name:ident),*) => {
        mod $release {
            $(on!(@test $release, $ignore $name);)*
        }
    };
    (@test $release:ident, [$($ignore:meta)?] $name:ident) => {
        #[tokio::test]
        $(#[$ignore])?
        async fn $name() {
            super::$name(cachekit_tests::Database::$release().await).await;
        }
    };
}

mod changes;
mod connections;
mod hidden_columns;
mod mysql;
mod nested;
mod postgres;
mod recovery;
mod running;
mod setup;
mod shop;
mod spellings;
mod switchover;
mod types;
mod unused_columns;
mod upgrade;
