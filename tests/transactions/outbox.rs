//! Writing the outbox, and what one pass of a relay makes of it.

use std::time::Duration;

use cachekit::outbox::{self, OutboxError, Relay};
use cachekit::{Cache, CommitError, Eviction, Transactional, Tx, key};
use cachekit_tests::eventually;
use sqlx::{Postgres, Sqlite};

use crate::support::{Db, NEW, OLD, Shop, instance, product, set_price};

on_every_database!(
    instances_can_migrate_at_once_and_again,
    a_table_of_another_shape_fails_the_migration,
    a_missing_table_is_an_error_that_names_the_command,
    a_durable_commit_evicts_at_once_and_leaves_a_row,
    what_is_rolled_back_leaves_no_row,
    the_relay_evicts_keys_versions_tags_and_namespaces,
    a_commit_of_many_keys_is_relayed_whole,
    a_bad_row_clears_the_namespace_and_blocks_no_other,
    namespaces_that_share_the_table_keep_to_their_own_rows,
    a_double_delete_survives_the_writer_and_the_relay,
);

fn durable(id: i64) -> Eviction {
    Eviction::from(product(id)).durable()
}

async fn instances_can_migrate_at_once_and_again(shop: Shop<impl Db>) {
    let migrations = (0..6).map(|_| outbox::migrate(&shop.pool));
    futures_util::future::try_join_all(migrations)
        .await
        .unwrap();
    shop.commit_unheard(durable(1), 1, NEW).await;
    outbox::migrate(&shop.pool).await.unwrap();
    assert_eq!(shop.outbox_rows().await, 1);
}

async fn a_table_of_another_shape_fails_the_migration(shop: Shop<impl Db>) {
    shop.run("CREATE TABLE cache_invalidation (id BIGINT)")
        .await;
    let error = outbox::migrate(&shop.pool).await.unwrap_err();
    assert!(error.to_string().contains("namespace"), "{error}");
}

async fn a_missing_table_is_an_error_that_names_the_command(shop: Shop<impl Db>) {
    let mut tx = shop.begin().await;
    set_price(&shop.writer, durable(1), &mut tx, 1, NEW).await;
    let error = tx.commit().await.unwrap_err();
    assert!(matches!(error, CommitError::NoOutbox), "{error:?}");
    assert!(
        sqlx::Error::from(error)
            .to_string()
            .contains("`cachekit outbox migrate`")
    );
    assert_eq!(shop.stored_price(1).await, OLD);

    let error = shop.relay().run(std::future::pending()).await.unwrap_err();
    assert!(matches!(error, OutboxError::NoTable), "{error:?}");
    assert!(error.to_string().contains("`cachekit outbox migrate`"));
}

async fn a_durable_commit_evicts_at_once_and_leaves_a_row<DB: Db>(shop: Shop<DB>) {
    shop.run(&outbox::schema::<DB>()).await;
    let mut tx = shop.begin().await;
    set_price(&shop.writer, durable(1).version(7), &mut tx, 1, NEW).await;
    shop.set_price(&mut tx, 2, NEW).await;
    tx.commit().await.unwrap();
    assert_eq!(shop.prices().await, [NEW, NEW, OLD]);
    let row = format!(
        "SELECT due_at_ms FROM cache_invalidation WHERE namespace = '{}' \
         AND evictions = 'key product:1 7' AND again_after_ms IS NULL",
        shop.namespace
    );
    let due_at = Duration::from_millis(shop.number(&row).await.unsigned_abs());
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    assert!(now.abs_diff(due_at) < Duration::from_secs(600));
    assert_eq!(shop.outbox_rows().await, 1);
}

async fn what_is_rolled_back_leaves_no_row(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    let mut tx = shop.begin().await;
    set_price(&shop.writer, durable(1), &mut tx, 1, NEW).await;
    tx.rollback().await.unwrap();
    let mut tx = shop.begin().await;
    let mut savepoint = tx.savepoint().await.unwrap();
    set_price(&shop.writer, durable(1), &mut savepoint, 1, NEW).await;
    savepoint.rollback().await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(shop.outbox_rows().await, 0);
}

async fn the_relay_evicts_keys_versions_tags_and_namespaces(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    let total = |now: i64| {
        let entry = shop.reader.entry::<i64>(key!("total"));
        entry.tag(key!("sums")).or_load(async move { now })
    };
    assert_eq!(total(300).await, 300);
    shop.commit_unheard(durable(1).version(7).tag(key!("sums")), 1, NEW)
        .await;
    assert_eq!((shop.price(1).await, total(1100).await), (OLD, 300));

    assert_eq!(shop.relay().drain().await.unwrap(), 1);
    assert_eq!(shop.cached().await, [None, Some(OLD), Some(OLD)]);
    assert_eq!(total(1100).await, 1100);
    let floor = shop.reader.inspect(&product(1)).await.unwrap().floor;
    assert_eq!(floor.unwrap().0.get(), 7);

    shop.commit_unheard(Eviction::new().all(), 2, NEW).await;
    shop.relay().drain().await.unwrap();
    assert_eq!(shop.cached().await, [None; 3]);
    assert_eq!(shop.outbox_rows().await, 0);
}

async fn a_commit_of_many_keys_is_relayed_whole(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    let eviction = Eviction::new().keys((2..=5000).rev().map(product));
    shop.commit_unheard(eviction, 2, NEW).await;
    assert_eq!(shop.relay().drain().await.unwrap(), 40);
    assert_eq!(shop.reader.stats().evictions["(outbox)"], 4999);
    assert_eq!(shop.cached().await, [Some(OLD), None, None]);
}

async fn a_bad_row_clears_the_namespace_and_blocks_no_other(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    shop.run(&format!(
        "INSERT INTO cache_invalidation (namespace, evictions, again_after_ms) VALUES \
         ('{0}', 'key product 2', -5), ('{0}', 'forget it', 9223372036854775807), ('{0}', '', NULL)",
        shop.namespace
    ))
    .await;
    shop.commit_unheard(durable(1).version(7), 1, NEW).await;
    assert_eq!(shop.relay().drain().await.unwrap(), 4);
    assert_eq!(shop.cached().await, [None; 3]);
    assert!(
        shop.reader
            .inspect(&product(1))
            .await
            .unwrap()
            .floor
            .is_some()
    );
    shop.relay().drain().await.unwrap();
    assert_eq!(shop.outbox_rows().await, 0);
}

async fn namespaces_that_share_the_table_keep_to_their_own_rows(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    let ours = &shop.namespace;
    let names = [
        ours.to_uppercase(),
        format!("{ours} "),
        format!("{ours}'é\0--"),
    ];
    let others = names.map(|name| instance(&shop.redis_url, &name).durable().build());
    let tx = shop.begin().await;
    for other in &others {
        tx.unit_of_work().evict(other, product(1));
    }
    tx.commit().await.unwrap();

    assert_eq!(shop.relay().drain().await.unwrap(), 0);
    for other in others {
        assert_eq!(
            Relay::new(other, shop.pool.clone()).drain().await.unwrap(),
            1
        );
    }
    assert_eq!(shop.outbox_rows().await, 0);
}

async fn a_double_delete_survives_the_writer_and_the_relay(shop: Shop<impl Db>) {
    let shop = shop.with_outbox().await;
    shop.commit_unheard(durable(1).double_delete(Duration::from_secs(3600)), 1, NEW)
        .await;
    assert_eq!(shop.relay().drain().await.unwrap(), 1);
    let from_a_replica = shop.reader.entry::<i64>(product(1)).or_load(async { OLD });
    from_a_replica.await;

    let pass = async |seconds: i64| {
        let sql = format!("UPDATE cache_invalidation SET due_at_ms = due_at_ms - {seconds}000");
        shop.run(&sql).await;
        let restarted = instance(&shop.redis_url, &shop.namespace).build();
        Relay::new(restarted, shop.pool.clone())
            .drain()
            .await
            .unwrap()
    };
    assert_eq!((pass(3000).await, shop.price(1).await), (0, OLD));
    assert_eq!((pass(600).await, shop.price(1).await), (1, NEW));
    assert_eq!(shop.outbox_rows().await, 0);
}

#[tokio::test]
async fn a_commit_writes_its_rows_in_one_statement() {
    let shop = Shop::<Postgres>::open().await.with_outbox().await;
    let mut tx = shop.begin().await;
    let (cache, delay) = (shop.unheard(), Duration::from_secs(60));
    for id in 0..1000 {
        tx.unit_of_work().evict(&cache, product(id));
    }
    set_price(&cache, durable(1).double_delete(delay), &mut tx, 1, NEW).await;
    Tx::commit(tx).await.unwrap();
    assert_eq!(shop.outbox_rows().await, 9);
    let statements = "SELECT count(DISTINCT cmin::text) FROM cache_invalidation";
    assert_eq!(shop.number(statements).await, 1);
}

#[tokio::test]
async fn a_disabled_cache_finishes_no_row() {
    let shop = Shop::<Sqlite>::open().await.with_outbox().await;
    let tx = shop.begin().await;
    tx.unit_of_work().evict(&Cache::memory(), durable(1));
    tx.commit().await.unwrap();
    Relay::new(Cache::disabled(), shop.pool.clone())
        .drain()
        .await
        .unwrap();
    assert_eq!(shop.outbox_rows().await, 1);
}

#[tokio::test]
async fn a_row_of_odd_types_blocks_no_other_on_sqlite() {
    let shop = Shop::<Sqlite>::open().await.with_outbox().await;
    shop.run(&format!(
        "INSERT INTO cache_invalidation (namespace, evictions, again_after_ms, due_at_ms) \
         VALUES ('{0}', x'ff00', 'soon', 1.5), ('{0}', 42, 0.5, -9223372036854775808)",
        shop.namespace
    ))
    .await;
    assert_eq!(shop.relay().drain().await.unwrap(), 2);
    // One second eviction is half a millisecond away.
    eventually("both rows are finished", || async {
        shop.relay().drain().await.unwrap();
        shop.outbox_rows().await == 0
    })
    .await;
}
