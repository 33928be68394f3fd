//! Commits that the database refuses, or never answers.

use cachekit::{CommitError, EntryState, Tx};
use sqlx::{MySql, Postgres, Sqlite};

use crate::support::{Db, NEW, OLD, Shop};

const ROLLED_BACK: &str = "before 1, rollback 1, RolledBack 1";

/// Returns the database's code for the refusal, as a caller's `?` would show it.
async fn refusal<DB: Db>(shop: &Shop<DB>, tx: Tx<DB>) -> String {
    let error = tx.commit().await.unwrap_err();
    assert!(matches!(error, CommitError::RolledBack(_)), "{error:?}");
    assert_eq!(shop.journal.take(), ROLLED_BACK);
    assert_eq!(shop.price(1).await, OLD);
    assert_eq!(
        shop.state(1).await,
        EntryState::Value,
        "the fence is lifted"
    );
    let error = sqlx::Error::from(error);
    let code = error.as_database_error().and_then(|error| error.code());
    code.unwrap_or_default().into_owned()
}

#[tokio::test]
async fn a_commit_after_a_failed_statement_is_an_error_on_postgres() {
    let shop = Shop::<Postgres>::open().await;
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    sqlx::query("SELECT 1 / 0")
        .execute(&mut *tx)
        .await
        .unwrap_err();
    assert_eq!(refusal(&shop, tx).await, "25P02");

    let mut with_no_queue = shop.begin().await;
    Postgres::run(&mut with_no_queue, "SELECT 1 / 0")
        .await
        .unwrap_err();
    with_no_queue.commit().await.unwrap_err();
}

async fn a_failed_statement_does_not_stop_the_commit<DB: Db>(shop: Shop<DB>) {
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    DB::run(&mut tx, "INSERT INTO products VALUES (1, 1)")
        .await
        .unwrap_err();
    tx.commit().await.unwrap();
    assert_eq!(shop.price(1).await, NEW);
}
on_database!(
    mysql,
    sqlx::MySql,
    a_failed_statement_does_not_stop_the_commit
);
on_database!(
    sqlite,
    sqlx::Sqlite,
    a_failed_statement_does_not_stop_the_commit
);

async fn breaking_a_deferred_constraint<DB: Db>() -> String {
    let shop = Shop::<DB>::open().await;
    shop.run("CREATE TABLE orders (id BIGINT REFERENCES products DEFERRABLE INITIALLY DEFERRED)")
        .await;
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    DB::run(&mut tx, "INSERT INTO orders VALUES (404)")
        .await
        .unwrap();
    refusal(&shop, tx).await
}

#[tokio::test]
async fn a_deferred_constraint_fails_the_commit_with_the_databases_own_error() {
    assert_eq!(breaking_a_deferred_constraint::<Postgres>().await, "23503");
    assert_eq!(breaking_a_deferred_constraint::<Sqlite>().await, "787");
}

#[tokio::test]
async fn a_serialization_failure_keeps_its_code_for_the_callers_retry() {
    let shop = Shop::<Postgres>::open().await;
    let begin = || Tx::begin_with(&shop.pool, "BEGIN ISOLATION LEVEL SERIALIZABLE");
    let (mut loser, mut winner) = (begin().await.unwrap(), begin().await.unwrap());
    for tx in [&mut loser, &mut winner] {
        Postgres::run(tx, "SELECT sum(cents) FROM products")
            .await
            .unwrap();
    }
    shop.set_price(&mut loser, 1, NEW).await;
    Postgres::run(&mut winner, "UPDATE products SET cents = 1 WHERE id = 2")
        .await
        .unwrap();
    winner.commit().await.unwrap();
    assert_eq!(refusal(&shop, loser).await, "40001");
}

#[tokio::test]
async fn a_connection_lost_before_the_commit_is_a_rollback() {
    let shop = Shop::<MySql>::open().await;
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    let id = MySql::number(&mut tx, "SELECT CAST(connection_id() AS SIGNED)").await;
    shop.run(&format!("KILL {id}")).await;
    refusal(&shop, tx).await;
}

#[tokio::test]
async fn a_connection_lost_during_the_commit_is_unknown_and_leaves_the_fence() {
    let shop = Shop::<Postgres>::open().await;
    shop.run(
        "CREATE FUNCTION hang_up() RETURNS trigger LANGUAGE plpgsql AS
         'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER at_commit AFTER UPDATE ON products INITIALLY DEFERRED
         FOR EACH ROW EXECUTE FUNCTION hang_up()",
    )
    .await;
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    let error = tx.commit().await.unwrap_err();
    assert!(matches!(error, CommitError::Unknown(_)), "{error:?}");
    assert_eq!(shop.journal.take(), "before 1, Unknown 1");
    assert_eq!(shop.state(1).await, EntryState::Fence);
}
