//! Futures dropped at each of their waits in turn.

use cachekit::{CommitError, EntryState, Tx};

use crate::support::{Db, NEW, OLD, Shop, cancel_at};

on_every_database!(
    a_commit_that_was_polled_finishes_wherever_it_is_dropped,
    a_commit_that_was_never_polled_is_a_rollback,
    a_rollback_finishes_wherever_it_is_dropped,
    a_cancelled_begin_leaves_no_transaction_in_the_pool,
    a_cancelled_end_of_a_savepoint_never_commits_in_part,
);

/// More waits than any of these futures has.
const WAITS: std::ops::Range<usize> = 1..100;

async fn a_commit_that_was_polled_finishes_wherever_it_is_dropped(shop: Shop<impl Db>) {
    for nth in WAITS {
        let cents = NEW + nth as i64;
        let mut tx = shop.begin().await;
        shop.set_price(&mut tx, 1, cents).await;
        let finished = cancel_at(nth, tx.commit()).await;
        let heard = shop.journal.take_eventually(3).await;
        assert_eq!(heard, "before 1, commit 1, Committed 1");
        assert_eq!(shop.price(1).await, cents);
        assert_eq!(shop.state(1).await, EntryState::Value);
        if finished.is_some() {
            return assert!(nth > 2, "it waits for the fence and for the release");
        }
    }
    panic!("the commit never finished");
}

async fn a_commit_that_was_never_polled_is_a_rollback(shop: Shop<impl Db>) {
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    drop(tx.commit());
    assert_eq!(
        shop.journal.take_eventually(2).await,
        "rollback 1, RolledBack 1"
    );
    assert_eq!(shop.stored_price(1).await, OLD);
}

async fn a_rollback_finishes_wherever_it_is_dropped(shop: Shop<impl Db>) {
    let pool = shop.lone_connection().await;
    for nth in WAITS {
        let mut tx = Tx::begin(&pool).await.unwrap();
        shop.set_price(&mut tx, 1, NEW).await;
        let finished = cancel_at(nth, tx.rollback()).await;
        assert_eq!(
            shop.journal.take_eventually(2).await,
            "rollback 1, RolledBack 1"
        );
        assert_eq!(shop.stored_price(1).await, OLD);
        if finished.is_some() {
            return;
        }
    }
    panic!("the rollback never finished");
}

async fn a_cancelled_begin_leaves_no_transaction_in_the_pool<DB: Db>(shop: Shop<DB>) {
    // With no test of the connection, the pool hands it over at once and every wait is ours.
    let options = sqlx::pool::PoolOptions::<DB>::new().max_connections(1);
    let pool = options
        .test_before_acquire(false)
        .connect(&shop.database_url)
        .await
        .unwrap();
    // A quick server may answer before there is a wait to cancel, so each is tried often.
    for (attempt, nth) in (1..).zip([1, 2, 3].repeat(10)) {
        cachekit_tests::eventually("an idle connection", || async { pool.num_idle() == 1 }).await;
        drop(cancel_at(nth, Tx::begin(&pool)).await);
        let update = format!("UPDATE products SET cents = {attempt} WHERE id = 1");
        DB::run(&mut pool.acquire().await.unwrap(), &update)
            .await
            .unwrap();
        assert_eq!(
            shop.stored_price(1).await,
            attempt,
            "cancelled at wait {nth}"
        );
    }
}

async fn a_cancelled_end_of_a_savepoint_never_commits_in_part(shop: Shop<impl Db>) {
    let mut committed = OLD;
    for (cents, nth) in (NEW..).zip([1, 1, 1, 2, 2, 99]) {
        let mut tx = shop.begin().await;
        // It leaves its name behind, for a second rollback to find.
        tx.savepoint().await.unwrap().rollback().await.unwrap();
        shop.set_price(&mut tx, 1, cents).await;
        let mut savepoint = tx.savepoint().await.unwrap();
        shop.set_price(&mut savepoint, 2, cents).await;
        let released = cancel_at(nth, savepoint.commit()).await.is_some();
        match tx.commit().await {
            Ok(()) if released => committed = cents,
            Err(CommitError::SavepointCancelled) if !released => {}
            other => panic!("released: {released}, commit: {other:?}"),
        }
        assert_eq!(shop.prices().await, [committed, committed, OLD]);
        assert_eq!(shop.stored_price(2).await, committed);
    }
}
