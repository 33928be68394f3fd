//! A body that compiles without an attribute compiles with it.

use std::collections::HashMap;

use cachekit::{cached, evicts, puts};
use futures_util::future::BoxFuture;

use crate::support::{Failure, Product, isolated, run, runs};

fn product() -> Product {
    let version = run().into();
    Product { id: 1, version }
}

#[derive(Debug)]
enum Column {
    Product,
    HashMap,
}

#[tokio::test]
async fn a_body_may_import_a_variant_that_is_named_like_the_return_type() {
    #[cached(key = "product:{id}")]
    async fn find(id: i64) -> Result<Option<Product>, Failure> {
        use Column::*;
        assert_eq!(format!("{Product:?}"), "Product");
        Ok(Some(product()))
    }
    #[cached(for id in ids, key = "product:{id}")]
    async fn many(ids: &[i64]) -> HashMap<i64, Product> {
        use Column::*;
        assert_eq!(format!("{HashMap:?}"), "HashMap");
        ids.iter().map(|&id| (id, product())).collect()
    }
    #[evicts(key = "product:{id}")]
    async fn update(id: i64) -> Result<Product, impl std::fmt::Debug> {
        use Column::*;
        assert_eq!(format!("{Product:?}"), "Product");
        Ok::<_, Failure>(product())
    }
    #[puts(key = "product:{id}")]
    fn save(id: i64) -> BoxFuture<'static, Product> {
        Box::pin(async move {
            use Column::*;
            assert_eq!(format!("{Product:?}"), "Product");
            product()
        })
    }

    isolated(async {
        assert_eq!(find(1).await.unwrap().unwrap().version, 1);
        assert_eq!(many(&[1, 2]).await[&1].version, 1);
        assert_eq!(update(1).await.unwrap().version, 3);
        assert_eq!(save(1).await.version, 4);
        assert_eq!(find(1).await.unwrap().unwrap().version, 4);
    })
    .await;
}

#[tokio::test]
async fn a_body_may_declare_items_that_hide_names_in_the_signature() {
    const LEN: usize = 1;

    #[cached(key = "items:{LEN}")]
    async fn items() -> Result<[u32; LEN], Failure> {
        type Result = u32;
        struct Failure(Result);
        const LEN: u32 = 0;
        Ok([Failure(run()).0 + LEN])
    }
    #[cached(for id in ids, key = "item:{id}")]
    #[expect(unused_variables, reason = "the function hides the argument")]
    async fn many(ids: Vec<u8>) -> HashMap<u8, u32> {
        fn ids() -> u8 {
            7
        }
        HashMap::from([(ids(), run())])
    }

    isolated(async {
        assert_eq!((items().await, items().await), (Ok([1]), Ok([1])));
        assert_eq!(many(vec![7]).await, many(vec![7]).await);
    })
    .await;
}

#[tokio::test]
async fn an_async_block_may_have_inner_attributes() {
    #[cached(key = "inner:{id}")]
    #[expect(clippy::manual_async_fn, reason = "the block is what is tested")]
    fn inner(id: u8) -> impl Future<Output = u32> {
        async move {
            #![allow(non_snake_case)]
            let Number = run();
            Number.min(9)
        }
    }

    isolated(async {
        assert_eq!((inner(1).await, inner(1).await), (1, 1));
    })
    .await;
}

#[tokio::test]
async fn a_writer_may_return_borrows_and_leave_by_any_route() {
    struct Names(Vec<String>);

    impl Names {
        #[evicts(key = "names", autocommit)]
        async fn push(&mut self, name: String) -> Option<&mut String> {
            self.0.push(name);
            self.0.last_mut()
        }

        #[evicts(key = "names")]
        async fn iter(&self) -> Result<Box<dyn Iterator<Item = &String> + Send + '_>, Failure> {
            Ok(Box::new(self.0.iter()))
        }

        #[evicts(key = "names")]
        async fn count(&self, mut left: u8) {
            loop {
                let Some(fewer) = left.checked_sub(1) else {
                    return;
                };
                left = fewer;
                run();
            }
        }
    }

    isolated(async {
        let mut names = Names(Vec::new());
        names.push("a".into()).await.unwrap().push('b');
        assert_eq!(names.iter().await.unwrap().next().unwrap(), "ab");
        names.count(3).await;
        assert_eq!(runs(), 3);
    })
    .await;
}
