//! A cached read and an evicting write on SQLite. It caches in Redis if `REDIS_URL` is set.

mod race;

use std::time::Duration;

use anyhow::{Context, Result};
use cachekit::{Cache, Tx, cache_config, cached, evicts};
use cachekit_redis::RedisBackend;
use serde::{Deserialize, Serialize};
use sqlx::{Sqlite, SqlitePool};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
struct Product {
    name: String,
    cents: i64,
}

struct Products {
    cache: Cache,
    pool: SqlitePool,
}

#[cache_config(cache = self.cache, key = "product:{id}", ttl = "10m")]
impl Products {
    #[cached]
    async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        sqlx::query_as("SELECT name, cents FROM products WHERE id = ?")
            .bind(id)
            .fetch_optional(&self.pool)
            .await
    }

    #[evicts]
    async fn set_price(&self, tx: &mut Tx<Sqlite>, id: i64, cents: i64) -> sqlx::Result<()> {
        sqlx::query("UPDATE products SET cents = ? WHERE id = ?")
            .bind(cents)
            .bind(id)
            .execute(&mut **tx)
            .await?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let pool = SqlitePool::connect("sqlite::memory:").await?;
    let schema = "CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, cents INTEGER);
                  INSERT INTO products VALUES (42, 'kettle', 1000), (43, 'mug', 500), (44, 'jug', 500)";
    sqlx::raw_sql(schema).execute(&pool).await?;
    let cache = open_cache().await?;
    let products = Products { cache, pool };

    show("first read", &products).await?;
    show("second read", &products).await?;

    let mut tx = Tx::begin(&products.pool).await?;
    products.set_price(&mut tx, 42, 900).await?;
    tx.commit().await?;
    show("after committing 900", &products).await?;

    let mut tx = Tx::begin(&products.pool).await?;
    products.set_price(&mut tx, 42, 1).await?;
    tx.rollback().await?;
    show("after rolling back 1", &products).await?;

    race::play(&products).await?;
    products.cache.shutdown().await;
    Ok(())
}

async fn open_cache() -> Result<Cache> {
    let Ok(url) = std::env::var("REDIS_URL") else {
        println!("Caching in memory. Set REDIS_URL to use Redis.\n");
        return Ok(Cache::memory());
    };
    let cache = Cache::builder(RedisBackend::open(&url).context("REDIS_URL is not valid")?)
        .namespace("quickstart")
        .timeout(Duration::from_secs(5)) // A demo can wait. The default, 500 ms, suits a service.
        .build();
    cache.ping().await.context("Redis does not answer")?;
    cache.clear().await; // The database is new on each run, and Redis is not.
    println!("Caching in Redis.\n");
    Ok(cache)
}

/// Prints what `find` returns, and whether its body ran.
async fn show(when: &str, products: &Products) -> Result<()> {
    let recording = products.cache.record();
    let Product { name, cents } = products.find(42).await?.context("no such product")?;
    let loaded = !recording.loads().is_empty();
    let outcome = if loaded { "miss" } else { "hit" };
    println!("{when:<22}{name} costs {cents:<6}({outcome})");
    Ok(())
}
