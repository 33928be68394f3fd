//! The queries, and how each is cached or evicts.

use std::collections::BTreeMap;

use cachekit::{Cache, Tx, cache_config, cached, evicts};
use serde::{Deserialize, Serialize};
use sqlx::{PgPool, Postgres};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Product {
    pub id: i64,
    pub name: String,
    pub category: String,
    pub cents: i64,
    pub version: i64,
}

#[derive(Clone)]
pub struct Products {
    pub cache: Cache,
    pub pool: PgPool,
}

#[cache_config(cache = self.cache, key = "product:{id}", ttl = "10m")]
impl Products {
    #[cached(version = |p| p.version)]
    pub async fn find(&self, id: i64) -> sqlx::Result<Option<Product>> {
        sqlx::query_as("SELECT * FROM products WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.pool)
            .await
    }

    /// Shares its entries with `find`. The body sees only the ids that are not cached.
    #[cached(for id in ids, version = |p| p.version)]
    pub async fn find_many(&self, ids: &[i64]) -> sqlx::Result<BTreeMap<i64, Product>> {
        let found: Vec<Product> = sqlx::query_as("SELECT * FROM products WHERE id = ANY($1)")
            .bind(ids)
            .fetch_all(&self.pool)
            .await?;
        Ok(found.into_iter().map(|p| (p.id, p)).collect())
    }

    /// The ten cheapest. Any price in the category can change the list, so it carries a tag.
    #[cached(key = "top-ten:{category}", tags = ["category:{category}"])]
    pub async fn top_ten(&self, category: &str) -> sqlx::Result<Vec<Product>> {
        sqlx::query_as("SELECT * FROM products WHERE category = $1 ORDER BY cents, id LIMIT 10")
            .bind(category)
            .fetch_all(&self.pool)
            .await
    }

    /// Evicts the product and its category's lists, when `tx` commits.
    #[evicts(version = |p| p.version, tags = [|p| "category:{p.category}"])]
    pub async fn set_price(
        &self,
        tx: &mut Tx<Postgres>,
        id: i64,
        cents: u32,
    ) -> sqlx::Result<Option<Product>> {
        let update =
            "UPDATE products SET cents = $2, version = version + 1 WHERE id = $1 RETURNING *";
        sqlx::query_as(update)
            .bind(id)
            .bind(i64::from(cents))
            .fetch_optional(&mut **tx)
            .await
    }
}
