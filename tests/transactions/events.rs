//! Listeners: their order, their veto, and their failures.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use cachekit::{Cache, CommitError, EventBus, Tx, UnitOfWork};
use sqlx::{Postgres, Sqlite};
use tokio::time::{sleep, timeout};

use crate::support::{Db, Journal, NEW, Note, OLD, Shop, Stop, product};

on_every_database!(
    a_veto_rolls_back,
    listeners_can_use_a_pool_of_one_connection
);

async fn a_veto_rolls_back(shop: Shop<impl Db>) {
    let bus = &shop.journal.bus;
    bus.before_commit(|_: Arc<Note>| async { Err(std::fmt::Error) });
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    shop.set_price(&mut tx, 2, NEW).await;
    let error = tx.commit().await.unwrap_err();

    assert!(matches!(error, CommitError::Vetoed(_)));
    assert!(error.source().unwrap().is::<std::fmt::Error>());
    assert_eq!(
        sqlx::Error::from(error).to_string(),
        format!(
            "a `before_commit` listener vetoed the commit: {}",
            std::fmt::Error
        )
    );
    assert_eq!(
        shop.journal.take(),
        "before 1, rollback 1, rollback 2, RolledBack 1, RolledBack 2"
    );
    assert_eq!(shop.stored_price(1).await, OLD);
    assert_eq!(shop.gate.calls(), []);
}

async fn listeners_can_use_a_pool_of_one_connection<DB: Db>(shop: Shop<DB>) {
    let pool = shop.lone_connection().await;
    let (listeners_pool, journal) = (pool.clone(), shop.journal.clone());
    shop.journal.bus.after_completion(move |_: Arc<u8>, _| {
        let (pool, journal) = (listeners_pool.clone(), journal.clone());
        async move { pool.acquire().await.map(|_| journal.write("connected")) }
    });
    let begin = async || {
        let mut tx = Tx::begin(&pool).await.unwrap();
        shop.journal.bus.publish(&mut tx, 0u8);
        tx
    };
    begin().await.commit().await.unwrap();
    begin().await.rollback().await.unwrap();
    assert_eq!(shop.journal.take(), "connected, connected");
}

#[tokio::test]
async fn phases_run_in_turn_then_events_then_listeners() {
    let shop = Shop::<Sqlite>::open().await;
    let journal = shop.journal.clone();
    shop.journal.bus.after_commit(move |note: Arc<Note>| {
        let journal = journal.clone();
        async move {
            tokio::task::yield_now().await;
            journal.write(format!("second {}", note.0));
        }
    });
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 2, NEW).await;
    shop.journal.bus.publish(&mut tx, "of another type");
    shop.set_price(&mut tx, 1, NEW).await;
    assert_eq!(shop.journal.take(), "");
    tx.commit().await.unwrap();
    assert_eq!(
        shop.journal.take(),
        "before 2, before 1, commit 2, second 2, commit 1, second 1, Committed 2, Committed 1"
    );
}

#[tokio::test]
async fn after_commit_waits_for_the_eviction_and_can_read_the_entry_back_in() {
    let shop = Arc::new(Shop::<Postgres>::open().await);
    let listeners_shop = Arc::downgrade(&shop);
    shop.journal.bus.after_commit(move |note: Arc<Note>| {
        let shop = listeners_shop.upgrade().unwrap();
        async move { assert_eq!(shop.price(note.0).await, NEW) }
    });
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    shop.gate.close_to(Stop::Evict);
    let commit = tokio::spawn(tx.commit());
    shop.gate.reached().await;
    assert_eq!(shop.journal.take(), "before 1");
    shop.gate.open();
    commit.await.unwrap().unwrap();
    assert_eq!(shop.cached().await[0], Some(NEW));
}

#[tokio::test]
async fn a_listener_that_fails_or_panics_stops_neither_the_others_nor_the_commit() {
    let shop = Shop::<Sqlite>::open().await;
    let journal = shop.journal.clone();
    shop.journal
        .bus
        .after_commit(|_: Arc<Note>| async { Err("no mail server") })
        .after_commit(|note: Arc<Note>| async move { assert_eq!(note.0, 0, "in its future") })
        .after_commit(|note: Arc<Note>| {
            assert_eq!(note.0, 0, "before its future");
            async {}
        })
        .after_commit(move |_: Arc<Note>| {
            journal.write("last");
            async {}
        });
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    tx.commit().await.unwrap();
    assert_eq!(shop.journal.take(), "before 1, commit 1, last, Committed 1");
    assert_eq!(shop.price(1).await, NEW);
}

#[tokio::test]
async fn a_panic_before_the_commit_is_a_veto() {
    let shop = Shop::<Sqlite>::open().await;
    let bus = &shop.journal.bus;
    bus.before_commit(|note: Arc<Note>| async move { assert_eq!(note.0, 0) });
    let mut tx = shop.begin().await;
    shop.set_price(&mut tx, 1, NEW).await;
    assert!(matches!(tx.commit().await, Err(CommitError::Vetoed(_))));
    assert_eq!(shop.stored_price(1).await, OLD);
}

#[tokio::test]
async fn listeners_run_in_the_scope_of_the_caller() {
    let shop = Shop::<Sqlite>::open().await;
    let bus = &shop.journal.bus;
    bus.after_commit(|_: Arc<Note>| async { Cache::installed().evict(product(3)).await });
    let mut tx = shop.begin().await;
    bus.publish(&mut tx, Note(1));
    shop.reader.scope(tx.commit()).await.unwrap();
    assert_eq!(shop.cached().await[2], None);
}

#[tokio::test]
async fn publish_now_runs_the_phases_of_a_commit() {
    let journal = Journal::new();
    let bus = &journal.bus;
    bus.before_commit(|note: Arc<Note>| async move { u8::try_from(note.0).map(drop) });
    bus.publish_now(Note(1)).await.unwrap();
    assert_eq!(journal.take(), "before 1, commit 1, Committed 1");
    bus.publish_now(Note(-1)).await.unwrap_err();
    assert_eq!(journal.take(), "before -1, rollback -1, RolledBack -1");
}

#[tokio::test]
async fn an_event_that_a_before_commit_listener_publishes_shares_the_transactions_fate() {
    let journal = Journal::new();
    let bus = journal.bus.clone();
    journal.bus.before_commit(move |_: Arc<&str>| {
        let bus = bus.clone();
        async move { bus.publish_now(Note(1)).await }
    });
    journal.bus.before_commit(|cause: Arc<&str>| async move {
        if *cause == "veto" { Err("no") } else { Ok(()) }
    });
    for (cause, heard) in [
        ("veto", "before 1, rollback 1, RolledBack 1"),
        ("commit", "before 1, COMMIT, commit 1, Committed 1"),
    ] {
        let mut work = UnitOfWork::new();
        journal.bus.publish(&mut work, cause);
        let commit = async {
            journal.write("COMMIT");
            Ok::<(), ()>(())
        };
        assert_eq!(work.commit(commit).await.is_ok(), cause == "commit");
        assert_eq!(journal.take(), heard);
    }
}

#[tokio::test(start_paused = true)]
async fn a_nested_event_shares_the_fate_of_a_commit_that_is_dropped() {
    let (bus, heard) = (EventBus::new(), Arc::new(AtomicBool::new(false)));
    let (inner, flag) = (bus.clone(), heard.clone());
    bus.before_commit(move |_: Arc<u8>| {
        let bus = inner.clone();
        async move { bus.publish_now(0_u16).await.unwrap() }
    });
    bus.before_commit(|_: Arc<u16>| sleep(Duration::from_millis(200)));
    bus.after_commit(move |_: Arc<u16>| {
        flag.store(true, SeqCst);
        async {}
    });
    let mut work = UnitOfWork::new();
    bus.publish(&mut work, 0_u8);
    assert!(
        timeout(
            Duration::from_millis(100),
            work.commit(async { Ok::<_, ()>(()) })
        )
        .await
        .is_err()
    );
    sleep(Duration::from_secs(1)).await;
    assert!(
        !heard.load(SeqCst),
        "after_commit ran, and nothing was committed"
    );
}
