//! The readers that no writer names: they stay fresh through their dependencies, or as variants.

use std::collections::HashMap;

use cachekit::{cache_config, cached, depends_on, depends_on_tag, key};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

use super::annotated::{Annotated, shelf_tag};
use super::database::{Item, ids_on, in_order};
use crate::history::Id;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wrapped {
    pub item: Item,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct List {
    shelf: Id,
    pub items: Vec<Option<Item>>,
}

#[cache_config(cache = self.cache)]
impl Annotated {
    #[cached(key = "nested:{shelf}")]
    pub(super) async fn nested_list(&self, shelf: Id) -> sqlx::Result<Vec<Option<Item>>> {
        let ids = ids_on(shelf);
        match shelf % 8 {
            0 => try_join_all(ids.iter().map(|&id| self.find(id))).await,
            1 => Ok(in_order(&ids, self.find_many(&ids).await?)),
            2 => self.list(shelf).await,
            3 => self.joined_list(shelf).await,
            // The last row of 7 goes around the cache.
            4 | 7 => try_join_all(ids.iter().map(|&id| self.find_brief(id))).await,
            5 => Ok(in_order(&ids, self.copies(&ids).await?)),
            // One half after the other, so that a write can land between them.
            _ => {
                let mut items = Vec::new();
                for half in ids.chunks(2) {
                    let found = try_join_all(half.iter().map(|&id| self.find_wrapped(id))).await?;
                    items.extend(found.into_iter().map(|wrapped| Some(wrapped?.item)));
                }
                Ok(items)
            }
        }
    }

    #[cached(for id in ids, key = "copy:{id}")]
    pub(super) async fn copies(&self, ids: &[Id]) -> sqlx::Result<HashMap<Id, Item>> {
        self.find_many(ids).await
    }

    #[cached(key = "joined:{shelf}")]
    pub(super) async fn joined_list(&self, shelf: Id) -> sqlx::Result<Vec<Option<Item>>> {
        let items = self.database.slow_shelf(shelf).await?;
        for id in ids_on(shelf) {
            match shelf % 3 {
                0 => depends_on(key!("item:{id}")),
                1 => depends_on_tag(shelf_tag(id)),
                // These entries soon expire, so their keys often hold marks.
                _ => depends_on(key!("brief:{id}")),
            }
        }
        Ok(items)
    }

    #[cached(key = "tagged:{shelf}", tags = [|list| "shelf:{list.shelf}"])]
    pub(super) async fn list_tagged_by_result(&self, shelf: Id) -> sqlx::Result<List> {
        let items = self.database.slow_shelf(shelf).await?;
        Ok(List { shelf, items })
    }

    #[cached(key = "item:{id}", version = |wrapped| wrapped.item.version)]
    pub(super) async fn find_wrapped(&self, id: Id) -> sqlx::Result<Option<Wrapped>> {
        Ok(self.database.item(id).await?.map(|item| Wrapped { item }))
    }

    #[cached(key = "item:{id}")]
    pub(super) async fn find_through(
        &self,
        pool: &PgPool,
        id: Id,
    ) -> sqlx::Result<(Option<Item>, String)> {
        self.database.item_and_tenant(pool, id).await
    }
}
