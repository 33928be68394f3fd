//! A namespace, a database, and the command, as a user has them.

mod command;
mod database;
mod service;

pub use command::{Daemon, Finished, cachekit, finish};
pub use database::Database;
pub use service::Service;
