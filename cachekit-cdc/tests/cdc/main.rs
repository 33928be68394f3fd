//! Change data capture on real Redis and real databases.

/// Runs each `async fn name(Database)` on Postgres and on MariaDB.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod postgres {$(
            #[tokio::test]
            async fn $name() {
                super::$name(crate::database::Database::postgres().await).await;
            }
        )*}
        mod mysql {$(
            #[tokio::test]
            async fn $name() {
                super::$name(crate::database::Database::mysql().await).await;
            }
        )*}
    };
}

mod changes;
mod connections;
mod database;
mod mysql;
mod nested;
mod postgres;
mod recovery;
mod running;
mod setup;
mod shop;
mod types;
