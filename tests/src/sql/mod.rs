//! Postgres, MariaDB and MySQL servers.

mod database;
mod mysql;
mod pgbouncer;
mod postgres;
mod postgres_replica;
mod release;
mod template;

use std::sync::atomic::{AtomicU32, Ordering};

pub use database::Database;
pub use mysql::MySql;
pub use pgbouncer::PgBouncer;
pub use postgres::Postgres;
pub use postgres_replica::PostgresReplica;

fn unused_database_name() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("test_{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

fn owned(arguments: &[&str]) -> Vec<String> {
    arguments
        .iter()
        .map(|&argument| argument.to_owned())
        .collect()
}
