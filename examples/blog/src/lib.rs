//! A blog whose pages are cached joins.
//!
//! Readers and writers share these names, and know nothing else of each other:
//!
//! | Name | Kind | Stands for |
//! |---|---|---|
//! | `user:{id}`, `article:{id}` | key | That row |
//! | `user-named:{name}` | key | Which user has the name, in lower case |
//! | `articles` | tag | Which articles exist |
//! | `articles-by:{author}` | tag | Which articles an author has |
//! | `comments-on:{article}` | tag | Which comments an article has |
//! | `follows-of:{user}`, `favourites-of:{user}` | tag | Whom a user follows, and what they like |

mod http;
mod reads;
mod rows;
mod writes;

use cachekit::Cache;
use sqlx::PgPool;
use sqlx::migrate::Migrator;

pub use http::router;

pub static MIGRATIONS: Migrator = sqlx::migrate!();

#[derive(Clone)]
pub struct Blog {
    pub cache: Cache,
    pub pool: PgPool,
}

#[test]
fn every_writer_evicts_what_some_reader_uses() {
    cachekit::KeyCheck::new().assert_ok();
}
