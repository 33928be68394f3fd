//! A savepoint's queue follows its writes.

use sqlx::Postgres;

use crate::support::{Db, NEW, OLD, Shop};

on_every_database!(
    a_released_savepoint_waits_for_the_transaction,
    a_savepoint_that_is_rolled_back_or_dropped_evicts_nothing,
    an_outer_savepoint_takes_back_what_an_inner_one_released,
    a_leaked_savepoint_counts_as_released,
);

async fn a_released_savepoint_waits_for_the_transaction(shop: Shop<impl Db>) {
    let mut tx = shop.begin().await;
    let mut savepoint = tx.savepoint().await.unwrap();
    shop.set_price(&mut savepoint, 1, NEW).await;
    savepoint.commit().await.unwrap();
    assert_eq!(shop.cached().await, [Some(OLD); 3]);
    assert_eq!(shop.journal.take(), "");
    tx.commit().await.unwrap();
    assert_eq!(shop.prices().await, [NEW, OLD, OLD]);
    assert_eq!(shop.journal.take(), "before 1, commit 1, Committed 1");
}

async fn a_savepoint_that_is_rolled_back_or_dropped_evicts_nothing(shop: Shop<impl Db>) {
    let mut tx = shop.begin().await;
    let mut rolled_back = tx.savepoint().await.unwrap();
    shop.set_price(&mut rolled_back, 1, NEW).await;
    rolled_back.rollback().await.unwrap();
    shop.set_price(&mut tx, 2, NEW).await;
    let mut dropped = tx.savepoint().await.unwrap();
    shop.set_price(&mut dropped, 3, NEW).await;
    drop(dropped);
    tx.commit().await.unwrap();

    assert_eq!(shop.cached().await, [Some(OLD), None, Some(OLD)]);
    assert_eq!(
        shop.number("SELECT id FROM products WHERE cents = 900")
            .await,
        2
    );
    assert_eq!(
        shop.number("SELECT count(*) FROM products WHERE cents = 900")
            .await,
        1
    );
    assert_eq!(
        shop.journal.take(),
        "before 2, rollback 1, commit 2, rollback 3, RolledBack 1, Committed 2, RolledBack 3"
    );
}

async fn an_outer_savepoint_takes_back_what_an_inner_one_released(shop: Shop<impl Db>) {
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    let mut outer = tx.savepoint().await.unwrap();
    let mut inner = outer.savepoint().await.unwrap();
    shop.set_price(&mut inner, 1, 5).await;
    shop.set_price(&mut inner, 2, 5).await;
    inner.commit().await.unwrap();
    outer.rollback().await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(shop.cached().await, [None, Some(OLD), Some(OLD)]);
    assert_eq!(
        (shop.price(1).await, shop.stored_price(2).await),
        (NEW, OLD)
    );
}

async fn a_leaked_savepoint_counts_as_released(shop: Shop<impl Db>) {
    let mut tx = shop.begin().await;
    let mut savepoint = tx.savepoint().await.unwrap();
    shop.set_price(&mut savepoint, 1, NEW).await;
    std::mem::forget(savepoint);
    tx.commit().await.unwrap();
    assert_eq!(shop.price(1).await, NEW);
}

#[tokio::test]
async fn a_savepoint_in_which_a_statement_failed_is_not_released_on_postgres() {
    let shop = Shop::<Postgres>::open().await;
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    let mut savepoint = tx.savepoint().await.unwrap();
    shop.set_price(&mut savepoint, 2, NEW).await;
    sqlx::query("SELECT 1 / 0")
        .execute(&mut **savepoint)
        .await
        .unwrap_err();
    savepoint.commit().await.unwrap_err();
    tx.commit().await.unwrap();
    assert_eq!(shop.cached().await, [None, Some(OLD), Some(OLD)]);
    assert_eq!(
        (shop.price(1).await, shop.stored_price(2).await),
        (NEW, OLD)
    );
}

#[tokio::test]
async fn a_savepoint_that_cannot_begin_does_not_revive_a_failed_transaction_on_postgres() {
    let shop = Shop::<Postgres>::open().await;
    let mut tx = shop.begin().await;
    // It leaves its name behind, for a second rollback to find.
    tx.savepoint().await.unwrap().rollback().await.unwrap();
    shop.set_price(&mut tx, 1, NEW).await;
    Postgres::run(&mut tx, "SELECT 1 / 0").await.unwrap_err();
    tx.savepoint().await.map(drop).unwrap_err();
    tx.commit().await.unwrap_err();
    assert_eq!(shop.journal.take(), "before 1, rollback 1, RolledBack 1");
}
