//! The traps of the binlog.

use cachekit_tests::{Database, MySql, eventually};

use crate::shop::{PRODUCTS, Shop, product};

on_mysql!(
    a_column_added_in_front_does_not_shift_the_key,
    a_write_that_is_logged_without_its_keys_clears,
    a_cascade_that_the_binlog_leaves_out_still_evicts,
);

#[tokio::test]
async fn a_change_is_not_evicted_until_readers_can_see_it() {
    let server = MySql::start_with(&[
        "--rpl-semi-sync-master-wait-point=AFTER_SYNC",
        "--rpl-semi-sync-master-timeout=600000",
    ])
    .await;
    let shop = Shop::with_products(Database::at(server.url())).await;
    shop.evicts_only_once_visible(
        "SET GLOBAL rpl_semi_sync_master_enabled = ON",
        "information_schema.PROCESSLIST WHERE STATE LIKE '%semi-sync ACK%'",
        "SET GLOBAL rpl_semi_sync_master_enabled = OFF",
    )
    .await;
}

#[tokio::test]
async fn a_purged_or_reset_binlog_clears() {
    let server = MySql::start().await;
    let shop = Shop::with_products(Database::at(server.url())).await;
    let mut cdc = shop.follow().await;
    let padding = "CREATE TABLE padding AS SELECT seq FROM seq_1_to_1000";
    for loss in [
        format!("DO SLEEP(1); RESET MASTER; {padding}"),
        "RESET MASTER TO 7".into(),
    ] {
        cdc.stop().await;
        let readers = "information_schema.PROCESSLIST WHERE COMMAND = 'Binlog Dump'";
        eventually("the stream ends", || async {
            shop.database.count(readers).await == 0
        })
        .await;
        shop.fill(&[]).await;
        shop.write(&loss).await;
        cdc = shop.follow().await;
        shop.is_cleared().await;
        shop.evicts_precisely(1).await;
    }
}

async fn a_column_added_in_front_does_not_shift_the_key(database: Database) {
    let shop = Shop::with_products(database).await;
    let _cdc = shop.follow().await;
    shop.migrate("ALTER TABLE products ADD stock int DEFAULT 77 FIRST")
        .await;
    shop.evicts_precisely(1).await;
}

async fn a_write_that_is_logged_without_its_keys_clears(database: Database) {
    let schema = "CREATE TABLE products (sku int PRIMARY KEY, id int, price int); INSERT INTO products VALUES (1, 1, 1)";
    let shop = Shop::new(database, schema, PRODUCTS).await;
    let _cdc = shop.follow().await;
    for setting in ["binlog_format = STATEMENT", "binlog_row_image = MINIMAL"] {
        shop.fill(&[]).await;
        shop.write(&format!(
            "SET SESSION {setting}; UPDATE products SET price = price + 1"
        ))
        .await;
        shop.is_cleared().await;
    }
}

#[tokio::test]
async fn an_xa_transaction_evicts_when_it_commits() {
    let server = MySql::start().await;
    let shop = Shop::with_products(Database::at(server.url())).await;
    let _cdc = shop.follow().await;
    shop.write(
        "XA START 'a'; UPDATE products SET price = 0 WHERE id = 1; XA END 'a'; XA PREPARE 'a'",
    )
    .await;
    shop.evicts_precisely(2).await;
    shop.fill(&[product(1)]).await;
    shop.write("XA COMMIT 'a'").await;
    eventually("it is evicted", || async { !shop.holds(&product(1)).await }).await;
}

async fn a_cascade_that_the_binlog_leaves_out_still_evicts(database: Database) {
    let schema = "CREATE TABLE makers (id int PRIMARY KEY, name text);
        CREATE TABLE brands (id int PRIMARY KEY, maker int,
            FOREIGN KEY (maker) REFERENCES makers (id) ON DELETE CASCADE);
        CREATE TABLE products (id int PRIMARY KEY, price int, brand int,
            FOREIGN KEY (brand) REFERENCES brands (id) ON DELETE CASCADE ON UPDATE CASCADE);
        INSERT INTO makers VALUES (1, 'a'); INSERT INTO brands VALUES (1, 1);
        INSERT INTO products VALUES (1, 1, 1), (2, 1, NULL)";
    let shop = Shop::new(database, schema, PRODUCTS).await;
    let _cdc = shop.follow().await;
    shop.fill(&[product(2)]).await;
    shop.write("UPDATE makers SET name = 'b'; INSERT INTO brands VALUES (2, 1)")
        .await;
    shop.reprice(2).await;
    shop.loses(&[product(2)]).await;

    for change in [
        "UPDATE brands SET id = 3 WHERE id = 1",
        "DELETE FROM makers",
    ] {
        shop.fill(&[product(1)]).await;
        shop.write(change).await;
        eventually(change, || async { !shop.holds(&product(1)).await }).await;
    }
}
