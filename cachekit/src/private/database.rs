//! The identity of the database behind a sqlx pool: a hash of what decides the rows that it reads.

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, LazyLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use sqlx::{ConnectOptions, Database};
use xxhash_rust::xxh3::xxh3_64;

use super::pool::Pool;
use crate::protocol::nonce;

/// Makes all threads agree on an identity that is random.
static KNOWN: LazyLock<Mutex<Identities>> = LazyLock::new(Mutex::default);

thread_local! {
    static KNOWN_HERE: RefCell<Identities> = RefCell::default();
}

impl<DB: Database> Pool for sqlx::Pool<DB> {
    fn database(&self) -> u64 {
        // This takes a read lock. The pool's address would not do in its place: a later pool can
        // reuse it, and `set_connect_options` changes the database behind it.
        let options = self.connect_options();
        let identify = || match describe(DB::NAME, &*options) {
            Some(description) => xxh3_64(description.as_bytes()).max(1),
            None => nonce(),
        };
        let shared = || KNOWN.lock().get_or_add(&options, identify);
        KNOWN_HERE
            .try_with(|known| known.borrow_mut().get_or_add(&options, shared))
            .unwrap_or_else(|_| shared())
    }
}

/// Identities by the address of a pool's options. The `Weak` keeps that address from being reused.
#[derive(Default)]
struct Identities(HashMap<usize, (u64, Weak<dyn Any + Send + Sync>)>);

impl Identities {
    #[inline]
    fn get_or_add(
        &mut self,
        options: &Arc<impl ConnectOptions>,
        identify: impl FnOnce() -> u64,
    ) -> u64 {
        let address = Arc::as_ptr(options).addr();
        if let Some((identity, _)) = self.0.get(&address) {
            return *identity;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (_, options)| options.strong_count() > 0);
        }
        let (identity, options) = (identify(), Arc::downgrade(options));
        self.0.insert(address, (identity, options));
        identity
    }
}

/// Text that is the same for one database in every process, and holds no password.
///
/// `None` if no other pool can be known to reach the same database: it is in memory, or its driver
/// is not one of this crate's features.
fn describe(driver: &str, options: &impl ConnectOptions) -> Option<String> {
    let any: &dyn Any = options;
    #[cfg(feature = "postgres")]
    if let Some(pg) = any.downcast_ref::<sqlx::postgres::PgConnectOptions>() {
        let (host, address) = (pg.get_host(), field(pg, "hostaddr")?);
        let server = (host, address, pg.get_socket(), pg.get_port());
        let name = pg.get_database().unwrap_or(pg.get_username());
        let session = (name, pg.get_username(), pg.get_options());
        return Some(format!("{driver} {server:?} {session:?}"));
    }
    #[cfg(feature = "mysql")]
    if let Some(my) = any.downcast_ref::<sqlx::mysql::MySqlConnectOptions>() {
        let server = (my.get_host(), my.get_socket(), my.get_port());
        let settings = (my.get_charset(), my.get_collation(), field(my, "timezone")?);
        let session = (my.get_database(), my.get_username(), settings);
        return Some(format!("{driver} {server:?} {session:?}"));
    }
    #[cfg(feature = "sqlite")]
    if let Some(sqlite) = any.downcast_ref::<sqlx::sqlite::SqliteConnectOptions>() {
        let file = sqlite.get_filename();
        if field(sqlite, "in_memory")? == "true" || names_memory(&file.to_string_lossy()) {
            return None;
        }
        // An empty name, which opens a temporary database, has no absolute path.
        return Some(format!("{driver} {:?}", std::path::absolute(file).ok()?));
    }
    // For other drivers, `to_url_lossy` may panic.
    (driver == "Any").then(|| describe_url(options))?
}

fn describe_url(options: &impl ConnectOptions) -> Option<String> {
    let url = options.to_url_lossy();
    let settings = Vec::from_iter(url.query_pairs().filter(|(name, _)| name != "password"));
    let server = (url.scheme(), url.host_str(), url.port());
    let session = (url.path(), url.username(), settings);
    (!names_memory(url.as_str())).then(|| format!("{server:?} {session:?}"))
}

/// Whether SQLite opens this name as a database in memory.
fn names_memory(name: &str) -> bool {
    let marks = [":memory:", "mode=memory", "vfs=memdb"];
    marks.iter().any(|mark| name.contains(mark))
}

/// An option for which sqlx has no getter, as `Debug` prints it.
fn field(options: &impl ConnectOptions, name: &str) -> Option<String> {
    let printed = format!("{options:?}");
    let (_, rest) = printed.split_once(&format!(", {name}: "))?;
    Some(rest.split_once(", ")?.0.to_owned())
}

#[cfg(all(test, feature = "postgres"))]
mod tests {
    use sqlx::postgres::PgConnectOptions;

    use super::*;

    #[test]
    fn a_url_is_described_without_its_password() {
        let of = |url: &str| describe_url(&url.parse::<PgConnectOptions>().unwrap()).unwrap();
        let shop = of("postgres://app:one@127.0.0.1/shop");
        assert_eq!(shop, of("postgres://app:two@127.0.0.1/shop"));
        assert_ne!(shop, of("postgres://app:one@127.0.0.1/blog"));
    }

    #[test]
    fn the_options_of_dropped_pools_are_forgotten() {
        let mut identities = Identities::default();
        for identity in 1..1000 {
            let options = Arc::new(PgConnectOptions::new_without_pgpass());
            assert_eq!(identities.get_or_add(&options, || identity), identity);
        }
        assert!(identities.0.len() < 10);
    }
}
