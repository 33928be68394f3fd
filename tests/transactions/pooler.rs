//! `Tx` and the outbox behind PgBouncer in transaction mode.

use std::collections::HashSet;

use cachekit::outbox::Relay;
use cachekit::{Cache, CommitError, MemoryBackend, Transactional, key};
use cachekit_tests::PgBouncer;
use cachekit_tests::host::Scratch;
use sqlx::Postgres;

use crate::support::{Db, NEW, OLD, Shop, product, shared_redis};

/// A shop whose transactions move between server connections.
async fn pooled_shop(settings: &str) -> (Shop<Postgres>, PgBouncer) {
    let server = cachekit_tests::Postgres::shared().await;
    let pooler = server.pooler().await;
    let url = pooler.reroute(&server.fresh_database().await) + settings;
    let shop = Shop::<Postgres>::open_at(url, shared_redis().await.url(), Scratch::create()).await;
    let open_at_once = [shop.begin().await, shop.begin().await, shop.begin().await];
    for tx in open_at_once {
        tx.commit().await.unwrap();
    }
    let mut client = shop.pool.acquire().await.unwrap();
    let mut servers = HashSet::new();
    for _ in 0..10 {
        servers.insert(Postgres::number(&mut client, "SELECT pg_backend_pid()::int8").await);
    }
    assert!(servers.len() > 1, "one client stayed on one connection");
    (shop.with_outbox().await, pooler)
}

#[tokio::test]
async fn commits_rollbacks_and_failed_statements_keep_their_meaning() {
    let (shop, _pooler) = pooled_shop("").await;
    let mut committed = shop.begin().await;
    shop.set_price(&mut committed, 1, NEW).await;
    let mut savepoint = committed.savepoint().await.unwrap();
    shop.set_price(&mut savepoint, 2, NEW).await;
    savepoint.rollback().await.unwrap();
    committed.commit().await.unwrap();

    let mut rolled_back = shop.begin().await;
    shop.set_price(&mut rolled_back, 2, NEW).await;
    rolled_back.rollback().await.unwrap();

    let mut failed = shop.begin().await;
    shop.set_price(&mut failed, 3, NEW).await;
    Postgres::run(&mut failed, "SELECT 1 / 0")
        .await
        .unwrap_err();
    let error = failed.commit().await.unwrap_err();
    assert!(matches!(error, CommitError::RolledBack(_)), "{error:?}");
    assert_eq!(shop.prices().await, [NEW, OLD, OLD]);
}

/// An application avoids named statements either on each query or through its URL.
#[tokio::test]
async fn durable_commits_leave_no_statement_on_a_server_connection() {
    for settings in ["", "?statement-cache-capacity=0"] {
        let (shop, _pooler) = pooled_shop(settings).await;
        for cents in 0..10 {
            shop.commit_unheard(product(1).into(), 1, cents).await;
        }
        assert_eq!(shop.outbox_rows().await, 10);
    }
}

#[tokio::test]
async fn the_relay_never_fails() {
    let (shop, _pooler) = pooled_shop("?statement-cache-capacity=0").await;
    for cents in 0..10 {
        shop.commit_unheard(product(1).into(), 1, cents).await;
        assert_eq!(shop.relay().drain().await.unwrap(), 1);
        assert_eq!(shop.price(1).await, cents);
    }
    assert_eq!(shop.outbox_rows().await, 0);
}

#[tokio::test]
async fn a_namespace_with_quotes_is_relayed_like_any_other() {
    let (shop, _pooler) = pooled_shop("").await;
    shop.commit_unheard(product(1).into(), 1, NEW).await;
    let cache = Cache::builder(MemoryBackend::new()).namespace(r"o'neill\' $1 ?");
    let cache = cache.durable().build();
    let tx = shop.begin().await;
    tx.unit_of_work().evict(&cache, key!("product:2"));
    tx.commit().await.unwrap();
    assert_eq!(
        Relay::new(cache, shop.pool.clone()).drain().await.unwrap(),
        1
    );
    assert_eq!(shop.outbox_rows().await, 1);
}
