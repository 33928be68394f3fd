//! The slow-reader race: a price changes after a reader's SELECT, and before the reader stores it.

use std::collections::HashMap;

use anyhow::Result;
use cachekit::{Tx, cached, evicts};
use sqlx::{Sqlite, SqlitePool};
use tokio::sync::Mutex;

use crate::Products;

pub async fn play(products: &Products) -> Result<()> {
    println!("\nA slow reader selects 500. Before it can store that, a writer commits 400.");
    println!("The next read returns:");
    println!("  plain cache-aside   {}", cache_aside(products, 43).await?);
    println!(
        "  cachekit            {}",
        with_cachekit(products, 44).await?
    );
    Ok(())
}

async fn cache_aside(Products { pool, .. }: &Products, id: i64) -> Result<i64> {
    let cache = Mutex::new(HashMap::new());
    let write = async {
        let mut tx = pool.begin().await?;
        sqlx::query(UPDATE).bind(id).execute(&mut *tx).await?;
        tx.commit().await?;
        cache.lock().await.remove(&id);
        Ok(())
    };
    read_aside(&cache, pool, id, write).await?;
    read_aside(&cache, pool, id, async { Ok(()) }).await
}

async fn read_aside(
    cache: &Mutex<HashMap<i64, i64>>,
    pool: &SqlitePool,
    id: i64,
    meanwhile: impl Future<Output = Result<()>>,
) -> Result<i64> {
    if let Some(&cents) = cache.lock().await.get(&id) {
        return Ok(cents);
    }
    let cents = select(pool, id, meanwhile).await?;
    cache.lock().await.insert(id, cents);
    Ok(cents)
}

async fn with_cachekit(products: &Products, id: i64) -> Result<i64> {
    let write = async {
        let mut tx = Tx::begin(&products.pool).await?;
        update(products, &mut tx, id).await?;
        Ok(tx.commit().await?)
    };
    read(products, id, write).await?;
    read(products, id, async { Ok(()) }).await
}

#[cached(cache = products.cache, key = "price:{id}", skip(products, meanwhile))]
async fn read(
    products: &Products,
    id: i64,
    meanwhile: impl Future<Output = Result<()>>,
) -> Result<i64> {
    select(&products.pool, id, meanwhile).await
}

#[evicts(cache = products.cache, key = "price:{id}")]
async fn update(products: &Products, tx: &mut Tx<Sqlite>, id: i64) -> Result<()> {
    sqlx::query(UPDATE).bind(id).execute(&mut **tx).await?;
    Ok(())
}

const UPDATE: &str = "UPDATE products SET cents = 400 WHERE id = ?";

/// Reads the price, and is then slow enough for `meanwhile` to happen.
async fn select(
    pool: &SqlitePool,
    id: i64,
    meanwhile: impl Future<Output = Result<()>>,
) -> Result<i64> {
    let query = sqlx::query_scalar("SELECT cents FROM products WHERE id = ?");
    let cents = query.bind(id).fetch_one(pool).await?;
    meanwhile.await?;
    Ok(cents)
}
