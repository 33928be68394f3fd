//! A shop with three products, one instance that writes and another that reads.

mod database;
mod gate;
mod journal;

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use cachekit::outbox::Relay;
use cachekit::{Cache, CacheBuilder, EntryState, Eviction, Key, Transactional, Tx, key};
use cachekit_redis::RedisBackend;
use cachekit_tests::host::Scratch;
use cachekit_tests::{PATIENCE, Redis, eventually};
use sqlx::Pool;
use sqlx::pool::PoolOptions;
use tokio::sync::OnceCell;

pub use database::Db;
pub use gate::{Gate, Stop};
pub use journal::{Journal, Note};

/// Every product's price at first.
pub const OLD: i64 = 100;
pub const NEW: i64 = 900;

pub struct Shop<DB: Db> {
    pub pool: Pool<DB>,
    pub database_url: String,
    pub redis_url: String,
    pub namespace: String,
    /// Stands between the writer and Redis.
    pub gate: Gate,
    pub writer: Cache,
    pub reader: Cache,
    pub journal: Journal,
    _files: Scratch,
}

impl<DB: Db> Shop<DB> {
    /// On servers that all tests share. The three prices are in the cache.
    pub async fn open() -> Self {
        let files = Scratch::create();
        let database_url = DB::fresh_url(files.path()).await;
        Self::open_at(database_url, shared_redis().await.url(), files).await
    }

    pub async fn open_at(database_url: String, redis_url: String, files: Scratch) -> Self {
        let namespace = format!("shop{}", fastrand::u64(..));
        let (gate, gated) = Gate::before(RedisBackend::open(&redis_url).unwrap());
        let shop = Self {
            pool: Pool::connect(&database_url).await.unwrap(),
            writer: patient(Cache::builder(gated), &namespace).build(),
            reader: instance(&redis_url, &namespace).build(),
            journal: Journal::new(),
            gate,
            namespace,
            database_url,
            redis_url,
            _files: files,
        };
        shop.run("CREATE TABLE products (id BIGINT PRIMARY KEY, cents BIGINT NOT NULL)")
            .await;
        shop.run("INSERT INTO products VALUES (1, 100), (2, 100), (3, 100)")
            .await;
        assert_eq!(shop.prices().await, [OLD; 3]);
        assert_eq!(shop.cached().await, [Some(OLD); 3]);
        shop
    }

    pub async fn begin(&self) -> Tx<DB> {
        Tx::begin(&self.pool).await.unwrap()
    }

    /// A pool of one, so that a test meets whatever was left on the connection.
    pub async fn lone_connection(&self) -> Pool<DB> {
        let options = PoolOptions::new().max_connections(1);
        options.connect(&self.database_url).await.unwrap()
    }

    pub async fn run(&self, sql: &str) {
        DB::run(&mut self.pool.acquire().await.unwrap(), sql)
            .await
            .unwrap();
    }

    pub async fn number(&self, sql: &str) -> i64 {
        DB::number(&mut self.pool.acquire().await.unwrap(), sql).await
    }

    /// Also publishes the product's id as a [`Note`].
    pub async fn set_price(&self, tx: &mut Tx<DB>, id: i64, cents: i64) {
        set_price(&self.writer, product(id).into(), tx, id, cents).await;
        self.journal.bus.publish(tx, Note(id));
    }

    pub async fn stored_price(&self, id: i64) -> i64 {
        self.number(&format!("SELECT cents FROM products WHERE id = {id}"))
            .await
    }

    /// What the reading instance's users see.
    pub async fn price(&self, id: i64) -> i64 {
        let entry = self.reader.entry::<i64>(product(id));
        entry.or_load(self.stored_price(id)).await
    }

    pub async fn prices(&self) -> [i64; 3] {
        [
            self.price(1).await,
            self.price(2).await,
            self.price(3).await,
        ]
    }

    pub async fn cached(&self) -> [Option<i64>; 3] {
        let get = |id| self.reader.get::<i64>(product(id));
        [get(1).await, get(2).await, get(3).await]
    }

    pub async fn state(&self, id: i64) -> EntryState {
        self.reader.inspect(&product(id)).await.unwrap().state
    }

    pub async fn with_outbox(self) -> Self {
        cachekit::outbox::migrate(&self.pool).await.unwrap();
        self
    }

    pub async fn outbox_rows(&self) -> i64 {
        self.number("SELECT count(*) FROM cache_invalidation").await
    }

    pub async fn outbox_empties(&self) {
        eventually("an empty outbox", || async {
            self.outbox_rows().await == 0
        })
        .await;
    }

    pub fn relay(&self) -> Relay<DB> {
        Relay::new(self.reader.clone(), self.pool.clone()).interval(Duration::from_millis(10))
    }

    /// Commits as a writer that cannot reach Redis and then dies: only the outbox knows.
    pub async fn commit_unheard(&self, eviction: Eviction, id: i64, cents: i64) {
        let mut tx = self.begin().await;
        set_price(&self.unheard(), eviction, &mut tx, id, cents).await;
        tx.commit().await.unwrap();
    }

    /// A durable cache of our namespace whose evictions never reach Redis.
    pub fn unheard(&self) -> Cache {
        let builder = Cache::builder(cachekit::MemoryBackend::new());
        builder.namespace(&self.namespace).durable().build()
    }
}

pub async fn shared_redis() -> &'static Redis {
    static REDIS: OnceCell<Redis> = OnceCell::const_new();
    REDIS.get_or_init(Redis::start).await
}

pub fn product(id: i64) -> Key {
    key!("product:{id}")
}

pub fn instance(redis_url: &str, namespace: &str) -> CacheBuilder {
    patient(
        Cache::builder(RedisBackend::open(redis_url).unwrap()),
        namespace,
    )
}

/// No timeout and no fence ends by itself while a test runs.
pub fn patient(builder: CacheBuilder, namespace: &str) -> CacheBuilder {
    builder
        .namespace(namespace)
        .timeout(PATIENCE)
        .fence_term(PATIENCE * 10)
}

pub async fn set_price<DB: Db>(
    cache: &Cache,
    eviction: Eviction,
    tx: &mut Tx<DB>,
    id: i64,
    cents: i64,
) {
    let write = cache.write::<()>(eviction).within(Some(tx.unit_of_work()));
    let sql = format!("UPDATE products SET cents = {cents} WHERE id = {id}");
    write.run(DB::run(tx, &sql)).await.unwrap();
}

/// Drops `future` at its `nth` wait, counting from 1. `None` if it got that far.
pub async fn cancel_at<F: Future>(nth: usize, future: F) -> Option<F::Output> {
    let (mut future, mut waits) = (pin!(future), 0);
    let poll = std::future::poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => {
            waits += 1;
            if waits == nth {
                Poll::Ready(None)
            } else {
                Poll::Pending
            }
        }
    });
    poll.await
}
