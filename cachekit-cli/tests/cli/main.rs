//! The `cachekit` command and change data capture, on real Redis, Postgres and MariaDB.

mod cdc;
mod doctor;
mod entries;
mod keys;
mod outbox;
mod settings;
mod support;
mod timeline;
mod usage;
