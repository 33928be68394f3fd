//! The `cachekit` command, on real Redis, Postgres and MariaDB.

mod cdc;
mod doctor;
mod entries;
mod keys;
mod outbox;
mod settings;
mod support;
mod timeline;
mod usage;
