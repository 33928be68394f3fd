//! The queries, and how each is cached or evicts.

use std::num::NonZeroU32;

use cachekit::{Cache, Tx, cache_config, cached, evicts};
use serde::{Deserialize, Serialize};
use sqlx::{PgExecutor, PgPool, Postgres};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, sqlx::FromRow)]
pub struct Level {
    pub on_hand: i64,
    pub reserved: i64,
}

pub enum Reservation {
    Made,
    TooFewLeft,
    NoSuchItem,
}

#[derive(Clone)]
pub struct Inventory {
    pub cache: Cache,
    pub pool: PgPool,
}

// cdc.toml names the same key.
#[cache_config(cache = self.cache, key = "level:{id}", ttl = "1h")]
impl Inventory {
    /// Cached when `db` is the pool. In a transaction it always reads the database.
    #[cached]
    pub async fn level(&self, db: impl PgExecutor<'_>, id: i64) -> sqlx::Result<Option<Level>> {
        let select = "SELECT on_hand, coalesce(sum(quantity), 0)::bigint AS reserved
                      FROM stock LEFT JOIN reservations ON stock_id = stock.id
                      WHERE stock.id = $1 GROUP BY stock.id";
        sqlx::query_as(select).bind(id).fetch_optional(db).await
    }

    /// `durable` writes the eviction to the outbox as part of `tx`, so it cannot be lost.
    #[evicts(durable)]
    pub async fn reserve(
        &self,
        tx: &mut Tx<Postgres>,
        id: i64,
        quantity: NonZeroU32,
    ) -> sqlx::Result<Reservation> {
        let quantity = i64::from(quantity.get());
        // Reservations of one item take turns, so that two cannot both have the last one.
        let lock = sqlx::query("SELECT FROM stock WHERE id = $1 FOR UPDATE").bind(id);
        lock.execute(&mut **tx).await?;
        let Some(level) = self.level(&mut **tx, id).await? else {
            return Ok(Reservation::NoSuchItem);
        };
        if level.reserved + quantity > level.on_hand {
            return Ok(Reservation::TooFewLeft);
        }
        sqlx::query("INSERT INTO reservations (stock_id, quantity) VALUES ($1, $2)")
            .bind(id)
            .bind(quantity)
            .execute(&mut **tx)
            .await?;
        Ok(Reservation::Made)
    }
}
