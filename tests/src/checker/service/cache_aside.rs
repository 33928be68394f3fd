//! The controls: the same service with the usual hand-written cache, which the checker must catch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{self, Change, Database, Item, shelf_of};
use super::plain_redis::PlainRedis;
use super::{Service, Write};
use crate::history::{Id, Version, What};

const TTL: Duration = Duration::from_secs(600);
const BRIEF_TTL: Duration = Duration::from_secs(2);
const SECOND_DELETE: Duration = Duration::from_millis(500);

pub struct CacheAside {
    redis: Arc<PlainRedis>,
    database: Database,
    deletes_twice: bool,
}

impl CacheAside {
    pub fn new(redis_url: &str, database: Database, deletes_twice: bool) -> Self {
        Self {
            redis: Arc::new(PlainRedis::new(redis_url)),
            database,
            deletes_twice,
        }
    }

    async fn cached<T: Serialize + DeserializeOwned>(
        &self,
        key: String,
        ttl: Duration,
        load: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        let stored = self
            .redis
            .query::<Option<Vec<u8>>>(redis::cmd("GET").arg(&key))
            .await;
        if let Some(value) = stored
            .flatten()
            .and_then(|bytes| rmp_serde::from_slice(&bytes).ok())
        {
            return Ok(value);
        }
        let value = load.await?;
        let bytes = rmp_serde::to_vec_named(&value).expect("a row can be encoded");
        self.redis
            .query::<()>(redis::cmd("SETEX").arg(&key).arg(ttl.as_secs()).arg(bytes))
            .await;
        Ok(value)
    }

    async fn evict(&self, ids: &[Id]) {
        let mut delete = redis::cmd("DEL");
        for &id in ids {
            delete.arg(&[
                format!("item:{id}"),
                format!("brief:{id}"),
                format!("list:{}", shelf_of(id)),
            ]);
        }
        self.redis.query::<()>(&delete).await;
        if self.deletes_twice {
            let redis = Arc::clone(&self.redis);
            tokio::spawn(async move {
                tokio::time::sleep(SECOND_DELETE).await;
                redis.query::<()>(&delete).await;
            });
        }
    }
}

impl Service for CacheAside {
    fn database(&self) -> &Database {
        &self.database
    }

    async fn item(&self, id: Id) -> sqlx::Result<Option<Item>> {
        self.cached(format!("item:{id}"), TTL, self.database.item(id))
            .await
    }

    async fn batch(&self, ids: &[Id]) -> sqlx::Result<HashMap<Id, Item>> {
        let items = try_join_all(ids.iter().map(|&id| self.item(id))).await?;
        Ok(items
            .into_iter()
            .flatten()
            .map(|item| (item.id, item))
            .collect())
    }

    async fn shelf(&self, shelf: Id) -> sqlx::Result<Vec<Option<Item>>> {
        self.cached(format!("list:{shelf}"), TTL, self.database.shelf(shelf))
            .await
    }

    async fn brief(&self, id: Id) -> sqlx::Result<Option<Item>> {
        self.cached(
            format!("brief:{id}"),
            BRIEF_TTL,
            self.database.unreliable_item(id),
        )
        .await
    }

    async fn write(&self, write: Write) -> sqlx::Result<Vec<Version>> {
        let (ids, change) = match write {
            Write::FailBefore(_) => return Ok(Vec::new()),
            Write::Slow(id) => {
                let version = database::write(&self.database.slow, id, Change::Update).await?;
                self.evict(&[id]).await;
                return Ok(vec![version]);
            }
            Write::Rollback(id) => (vec![id], Change::Draft),
            Write::Delete(id) => (vec![id], Change::Delete),
            Write::Savepoint(id, _) => (vec![id], Change::Update),
            _ => (write.ids(), Change::Update),
        };
        let mut tx = self.database.transactions.begin().await?;
        let mut versions = Vec::new();
        for &id in &ids {
            let version = database::write(&mut *tx, id, change).await?;
            match change {
                Change::Draft => return tx.rollback().await.map(|()| Vec::new()),
                Change::Delete => self
                    .database
                    .recorder
                    .publish(What::Deleted { id, version }),
                Change::Update => {}
            }
            versions.push(version);
        }
        tx.commit().await?;
        self.evict(&ids).await;
        Ok(versions)
    }
}
