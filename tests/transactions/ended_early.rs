//! Transactions that MySQL or SQLite ends by itself, after which each statement commits alone.

use cachekit::{CommitError, Eviction, Tx};
use sqlx::{MySql, Sqlite};

use crate::support::{Db, NEW, OLD, Shop, product, set_price};

/// A way for a transaction that has updated product 1 to end unasked.
trait Mishap {
    type DB: Db;
    /// Product 1's price afterwards.
    const FIRST: i64;

    async fn strike(shop: &Shop<Self::DB>, tx: &mut Tx<Self::DB>);
}

struct Deadlock;

impl Mishap for Deadlock {
    type DB = MySql;
    const FIRST: i64 = OLD;

    async fn strike(shop: &Shop<MySql>, tx: &mut Tx<MySql>) {
        // InnoDB sacrifices the transaction that has changed less.
        let mut rival = shop.pool.begin().await.unwrap();
        let heavier = "INSERT INTO products VALUES (4, 0), (5, 0), (6, 0), (7, 0), (8, 0), (9, 0); \
            UPDATE products SET cents = 0 WHERE id = 3";
        MySql::run(&mut rival, heavier).await.unwrap();
        let (ours, theirs) = tokio::join!(
            MySql::run(tx, "UPDATE products SET cents = 0 WHERE id = 3"),
            MySql::run(&mut rival, "UPDATE products SET cents = 0 WHERE id = 1"),
        );
        assert!(ours.unwrap_err().to_string().contains("Deadlock"));
        theirs.unwrap();
        rival.rollback().await.unwrap();
    }
}

struct ImplicitCommit;

impl Mishap for ImplicitCommit {
    type DB = MySql;
    const FIRST: i64 = NEW;

    async fn strike(_: &Shop<MySql>, tx: &mut Tx<MySql>) {
        MySql::run(tx, "CREATE TABLE other (id INT)").await.unwrap();
    }
}

struct OnConflictRollback;

impl Mishap for OnConflictRollback {
    type DB = Sqlite;
    const FIRST: i64 = OLD;

    async fn strike(_: &Shop<Sqlite>, tx: &mut Tx<Sqlite>) {
        let conflict = "INSERT OR ROLLBACK INTO products VALUES (1, 1)";
        Sqlite::run(tx, conflict).await.unwrap_err();
    }
}

macro_rules! after_each_mishap {
    ($($test:ident),* $(,)?) => {
        after_each_mishap!(@one deadlock Deadlock $($test)*);
        after_each_mishap!(@one implicit_commit ImplicitCommit $($test)*);
        after_each_mishap!(@one on_conflict_rollback OnConflictRollback $($test)*);
    };
    (@one $name:ident $mishap:ident $($test:ident)*) => {
        mod $name {$(
            #[tokio::test]
            async fn $test() {
                super::$test::<super::$mishap>(super::Shop::open().await).await;
            }
        )*}
    };
}

after_each_mishap!(
    the_commit_is_an_error_and_evicts,
    a_rollback_evicts,
    a_drop_evicts,
    shutdown_waits_for_the_evictions_of_a_drop,
    a_savepoint_that_undid_nothing_evicts,
    no_savepoint_can_begin,
    a_durable_eviction_still_reaches_the_outbox,
);

async fn write_around<M: Mishap>(shop: &Shop<M::DB>, tx: &mut Tx<M::DB>) {
    shop.set_price(tx, 1, NEW).await;
    M::strike(shop, tx).await;
    shop.set_price(tx, 2, NEW).await;
    assert_eq!(shop.stored_price(2).await, NEW, "it committed by itself");
}

async fn the_commit_is_an_error_and_evicts<M: Mishap>(shop: Shop<M::DB>) {
    let pool = shop.lone_connection().await;
    let mut tx = Tx::begin(&pool).await.unwrap();
    write_around::<M>(&shop, &mut tx).await;
    let error = tx.commit().await.unwrap_err();
    assert!(matches!(error, CommitError::EndedEarly), "{error:?}");
    assert_eq!(shop.prices().await, [M::FIRST, NEW, OLD]);
    assert_eq!(
        shop.journal.take(),
        "before 1, before 2, Unknown 1, Unknown 2"
    );

    let mut retry = Tx::begin(&pool).await.unwrap();
    shop.set_price(&mut retry, 3, NEW).await;
    assert_eq!(shop.stored_price(3).await, OLD);
    retry.commit().await.unwrap();
    assert_eq!(shop.price(3).await, NEW);
}

async fn a_rollback_evicts<M: Mishap>(shop: Shop<M::DB>) {
    let mut tx = shop.begin().await;
    write_around::<M>(&shop, &mut tx).await;
    tx.rollback().await.unwrap();
    assert_eq!(shop.prices().await, [M::FIRST, NEW, OLD]);
}

async fn a_drop_evicts<M: Mishap>(shop: Shop<M::DB>) {
    let mut tx = shop.begin().await;
    write_around::<M>(&shop, &mut tx).await;
    drop(tx);
    shop.journal.take_eventually(4).await;
    assert_eq!(shop.prices().await, [M::FIRST, NEW, OLD]);
}

async fn shutdown_waits_for_the_evictions_of_a_drop<M: Mishap>(shop: Shop<M::DB>) {
    let mut tx = shop.begin().await;
    write_around::<M>(&shop, &mut tx).await;
    let recording = shop.writer.record();
    drop(tx);
    shop.writer.shutdown().await;
    assert_eq!(recording.evictions(), ["product:1", "product:2"]);
}

async fn a_savepoint_that_undid_nothing_evicts<M: Mishap>(shop: Shop<M::DB>) {
    let mut tx = shop.begin().await;
    let mut savepoint = tx.savepoint().await.unwrap();
    write_around::<M>(&shop, &mut savepoint).await;
    drop(savepoint);
    tx.commit().await.unwrap_err();
    assert_eq!(shop.prices().await, [M::FIRST, NEW, OLD]);
}

async fn no_savepoint_can_begin<M: Mishap>(shop: Shop<M::DB>) {
    let mut tx = shop.begin().await;
    write_around::<M>(&shop, &mut tx).await;
    let error = tx.savepoint().await.map(drop).unwrap_err();
    assert!(matches!(error, sqlx::Error::BeginFailed), "{error}");
    tx.commit().await.unwrap_err();
    assert_eq!(shop.price(2).await, NEW);
}

async fn a_durable_eviction_still_reaches_the_outbox<M: Mishap>(shop: Shop<M::DB>) {
    let shop = shop.with_outbox().await;
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    M::strike(&shop, &mut tx).await;
    set_price(&shop.unheard(), Eviction::from(product(2)), &mut tx, 2, NEW).await;
    tx.rollback().await.unwrap();
    assert_eq!(shop.price(2).await, OLD);
    shop.relay().drain().await.unwrap();
    assert_eq!(shop.price(2).await, NEW);
}
