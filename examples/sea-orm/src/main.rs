//! cachekit with SeaORM: evictions wait on a `UnitOfWork` for the ORM's commit.

mod product;
mod transaction;

use anyhow::{Context, Result};
use cachekit::{Cache, cache_config, cached, evicts};
use sea_orm::ActiveValue::{Set, Unchanged};
use sea_orm::{
    ActiveModelTrait, ConnectionTrait, Database, DatabaseConnection, DbErr, EntityTrait,
};

use transaction::Transaction;

struct Products {
    cache: Cache,
    db: DatabaseConnection,
}

#[cache_config(cache = self.cache, key = "product:{id}", ttl = "10m")]
impl Products {
    #[cached]
    async fn find(&self, id: i64) -> Result<Option<product::Model>, DbErr> {
        product::Entity::find_by_id(id).one(&self.db).await
    }

    #[evicts]
    async fn set_price(&self, tx: &Transaction, id: i64, cents: i64) -> Result<(), DbErr> {
        let change = product::ActiveModel {
            id: Unchanged(id),
            cents: Set(cents),
            ..Default::default()
        };
        change.update(tx.orm()).await?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let db = Database::connect("sqlite::memory:").await?;
    db.execute_unprepared(
        "CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT NOT NULL, cents INTEGER NOT NULL);
         INSERT INTO products VALUES (42, 'kettle', 1000)",
    )
    .await?;
    let cache = Cache::memory();
    let products = Products { cache, db };
    report(&products, "at first").await?;

    let tx = Transaction::begin(&products.db).await?;
    products.set_price(&tx, 42, 1).await?;
    tx.rollback().await?;
    report(&products, "after a rollback").await?;

    let tx = Transaction::begin(&products.db).await?;
    products.set_price(&tx, 42, 900).await?;
    tx.commit().await?;
    report(&products, "after the commit").await?;

    products.cache.shutdown().await;
    Ok(())
}

async fn report(products: &Products, when: &str) -> Result<()> {
    let product = products.find(42).await?.context("no such product")?;
    let loads = products.cache.stats().templates["product:{id}"].loads;
    println!("{when}: {} cents (queries so far: {loads})", product.cents);
    Ok(())
}
