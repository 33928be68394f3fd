//! The traps of logical decoding.

use std::time::Duration;

use cachekit::key;
use cachekit_cdc::Status;
use cachekit_tests::{Database, Postgres, eventually};
use sqlx::{Connection, PgConnection};

use crate::shop::{PRODUCTS, Shop, product};

on_postgres!(
    partitions_old_and_new_evict_and_so_does_truncating_one,
    a_new_partition_without_an_identity_never_fails_the_applications_writes,
    a_table_that_loses_its_primary_key_leaves_the_publication,
    a_rewrite_that_logs_no_rows_clears,
    a_large_key_that_an_update_left_alone_is_still_evicted,
    the_slot_moves_while_only_other_tables_are_written,
    a_slot_or_publication_that_was_tampered_with_clears,
    a_table_that_was_out_of_the_publication_for_a_while_clears,
    a_generated_column_is_refused_in_a_key_and_harmless_elsewhere,
);

const OUR_SLOT: &str = "pg_replication_slots WHERE database = current_database()";

#[tokio::test]
async fn a_change_is_not_evicted_until_readers_can_see_it() {
    let server = Postgres::start_with(&[
        "synchronous_standby_names=absent",
        "synchronous_commit=local",
    ])
    .await;
    let shop = Shop::with_products(Database::at(server.url())).await;
    let waiting = "pg_stat_activity WHERE wait_event = 'SyncRep'";
    let release = format!("SELECT pg_cancel_backend(pid) FROM {waiting}");
    shop.evicts_only_once_visible("SET synchronous_commit = on", waiting, &release)
        .await;
}

async fn partitions_old_and_new_evict_and_so_does_truncating_one(database: Database) {
    let schema = "CREATE TABLE products (id int PRIMARY KEY, price int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF products FOR VALUES FROM (0) TO (10);
        CREATE TABLE reordered (price int, id int PRIMARY KEY);
        ALTER TABLE products ATTACH PARTITION reordered FOR VALUES FROM (10) TO (20);
        INSERT INTO products VALUES (1, 1), (11, 1)";
    let shop = Shop::new(database, schema, PRODUCTS).await;
    let _cdc = shop.follow().await;
    shop.evicts_precisely(11).await;
    shop.migrate("CREATE TABLE high PARTITION OF products DEFAULT")
        .await;
    shop.fill(&[1, 21].map(product)).await;
    shop.write("UPDATE products SET id = 21 WHERE id = 1").await;
    shop.loses(&[1, 21].map(product)).await;
    shop.write("TRUNCATE reordered").await;
    shop.is_cleared().await;
}

async fn a_new_partition_without_an_identity_never_fails_the_applications_writes(
    database: Database,
) {
    let schema = "CREATE TABLE products (id int, price int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF products FOR VALUES FROM (0) TO (10);
        ALTER TABLE low REPLICA IDENTITY FULL";
    let shop = Shop::new(database, schema, PRODUCTS).await;
    let cdc = shop.follow().await;
    shop.fill(&[]).await;
    shop.write(
        "CREATE TABLE high PARTITION OF products DEFAULT; INSERT INTO products VALUES (11, 1)",
    )
    .await;
    cdc.logs("ALTER TABLE public.high REPLICA IDENTITY FULL")
        .await;
    cdc.logs("public.high is not published").await;
    shop.cache
        .entry::<u8>(key!("bystander"))
        .or_load(async { 1 })
        .await;
    shop.reprice(11).await;
    shop.is_cleared().await;
}

async fn a_table_that_loses_its_primary_key_leaves_the_publication(database: Database) {
    let shop = Shop::with_products(database).await;
    let _cdc = shop.follow().await;
    shop.write("ALTER TABLE products DROP CONSTRAINT products_pkey")
        .await;
    eventually("it is unpublished", || async {
        shop.database.count("pg_publication_rel").await == 0
    })
    .await;
    shop.reprice(1).await;
}

async fn a_rewrite_that_logs_no_rows_clears(database: Database) {
    let shop = Shop::with_products(database).await;
    let _cdc = shop.follow().await;
    shop.migrate("ALTER TABLE products ALTER price TYPE int USING price * 100")
        .await;
}

#[tokio::test]
async fn a_write_that_was_open_when_its_table_was_published_is_not_missed() {
    let server = Postgres::start().await;
    let mut shop = Shop::with_products(Database::at(server.url())).await;
    shop.write("CREATE TABLE orders (id int PRIMARY KEY)").await;
    shop.follow().await.stop().await;
    let mut writer = PgConnection::connect(&server.url()).await.unwrap();
    sqlx::raw_sql("BEGIN; INSERT INTO orders VALUES (1)")
        .execute(&mut writer)
        .await
        .unwrap();

    shop.config = PRODUCTS.replace("products", "orders");
    let mut cdc = shop.start();
    cdc.becomes(Status::Following).await;
    shop.fill(&[product(1)]).await;
    sqlx::raw_sql("COMMIT").execute(&mut writer).await.unwrap();
    eventually("it is evicted", || async { !shop.holds(&product(1)).await }).await;
}

async fn a_large_key_that_an_update_left_alone_is_still_evicted(database: Database) {
    let schema = "CREATE TABLE pages (id int PRIMARY KEY, url text, hits int);
        ALTER TABLE pages ALTER url SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
        INSERT INTO pages VALUES (1, repeat('x', 9000), 0)";
    let config = "[[table]]\nname = 'public.pages'\nkeys = ['page:{url}']";
    let shop = Shop::new(database, schema, config).await;
    let _cdc = shop.follow().await;
    let page = [key!("page:{url}", url = "x".repeat(9000))];
    shop.fill(&page).await;
    shop.write("UPDATE pages SET hits = 1").await;
    shop.loses(&page).await;
}

async fn the_slot_moves_while_only_other_tables_are_written(database: Database) {
    let shop = Shop::with_products(database).await;
    let cdc = shop.follow().await;
    shop.write("CREATE TABLE noise AS SELECT generate_series(1, 10000)")
        .await;
    shop.write("CREATE TABLE mark AS SELECT pg_current_wal_lsn() AS lsn")
        .await;
    let moved = format!("mark, {OUR_SLOT} AND confirmed_flush_lsn >= lsn");
    eventually("the slot moves", || async {
        shop.database.count(&moved).await == 1
    })
    .await;
    let lag = || cdc.cache.stats().cdc_lag.unwrap();
    eventually("no lag is reported", || async {
        lag() < Duration::from_millis(100)
    })
    .await;
}

async fn a_slot_or_publication_that_was_tampered_with_clears(database: Database) {
    let shop = Shop::with_products(database).await;
    let publication = |action: &str| {
        format!(
            "DO $$ DECLARE p text := (SELECT pubname FROM pg_publication); BEGIN {action} END $$"
        )
    };
    let drop = "EXECUTE 'DROP PUBLICATION ' || p;";
    let recreate = "UPDATE products SET price = 0; EXECUTE 'CREATE PUBLICATION ' || p || ' FOR TABLE products';";
    let mut cdc = shop.follow().await;
    let tamperings = [
        format!("SELECT pg_drop_replication_slot(slot_name) FROM {OUR_SLOT}"),
        format!(
            "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM {OUR_SLOT}"
        ),
        publication(drop),
        publication(&format!("{drop} {recreate}")),
    ];
    for (tampering, id) in tamperings.into_iter().zip(100..) {
        cdc.stop().await;
        let idle = format!("{OUR_SLOT} AND NOT active");
        eventually("the slot is free", || async {
            shop.database.count(&idle).await == 1
        })
        .await;
        shop.fill(&[]).await;
        shop.reprice(1).await;
        shop.write(&tampering).await;
        cdc = shop.follow().await;
        shop.is_cleared().await;
        // A product that no replayed change can evict by chance.
        shop.cache
            .entry::<u8>(product(id))
            .or_load(async { 1 })
            .await;
        shop.write(&format!("INSERT INTO products VALUES ({id}, 0)"))
            .await;
        eventually("it follows again", || async {
            !shop.holds(&product(id)).await
        })
        .await;
    }
}

async fn a_table_that_was_out_of_the_publication_for_a_while_clears(database: Database) {
    let shop = Shop::with_products(database).await;
    let alter = |change: &str| {
        format!(
            "DO $$ BEGIN EXECUTE 'ALTER PUBLICATION ' || (SELECT pubname FROM pg_publication) \
             || $c$ {change}$c$; END $$"
        )
    };
    let mut cdc = shop.follow().await;
    for change in ["DROP TABLE products", "SET (publish = 'insert')"] {
        cdc.stop().await;
        shop.fill(&[product(1)]).await;
        shop.write(&alter(change)).await;
        shop.reprice(1).await;
        cdc = shop.follow().await;
        assert!(!shop.holds(&product(1)).await, "{change}");
    }
}

async fn a_generated_column_is_refused_in_a_key_and_harmless_elsewhere(database: Database) {
    let schema = "CREATE TABLE products (gross int GENERATED ALWAYS AS (price * 2) STORED, id int, price int);
        ALTER TABLE products REPLICA IDENTITY FULL; INSERT INTO products (id, price) VALUES (1, 1)";
    let mut shop = Shop::new(database, schema, &PRODUCTS.replace("id", "gross")).await;
    assert!(
        shop.problems().await[0]
            .message
            .contains("\"gross\" of products is generated")
    );
    shop.config = PRODUCTS.into();
    let _cdc = shop.follow().await;
    shop.evicts_precisely(1).await;
}
