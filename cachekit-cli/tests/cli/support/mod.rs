//! A namespace, a database, and the command, as a user has them.

mod command;
mod service;

pub use cachekit_tests::Database;
pub use command::{Daemon, Finished, cachekit, finish};
pub use service::Service;
