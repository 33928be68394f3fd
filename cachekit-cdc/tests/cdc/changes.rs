//! What each kind of change evicts.

use cachekit::key;
use cachekit_tests::{Database, eventually};

use crate::shop::{PRODUCTS, Shop, product};

on_every_database!(
    inserts_updates_and_deletes_evict_their_own_keys,
    an_update_of_the_key_evicts_the_old_and_the_new,
    tags_and_versions_come_from_the_row,
    a_truncate_clears_the_namespace,
    a_transaction_of_many_batches_evicts_every_row,
    a_renamed_key_column_clears_on_every_change,
    a_table_swapped_in_by_renaming_is_followed,
);

async fn inserts_updates_and_deletes_evict_their_own_keys(database: Database) {
    let shop = Shop::with_products(database).await;
    let cdc = shop.follow().await;
    shop.fill(&[1, 2, 3, 4].map(product)).await;
    shop.write("BEGIN; DELETE FROM products WHERE id = 3; ROLLBACK")
        .await;
    shop.write("INSERT INTO products VALUES (4, 400); DELETE FROM products WHERE id = 2")
        .await;
    shop.reprice(1).await;
    shop.loses(&[1, 2, 4].map(product)).await;
    assert!(shop.holds(&product(3)).await);
    assert!(cdc.cache.stats().cdc_lag.is_some());
}

async fn an_update_of_the_key_evicts_the_old_and_the_new(database: Database) {
    let shop = Shop::with_products(database).await;
    let _cdc = shop.follow().await;
    shop.fill(&[1, 9].map(product)).await;
    shop.write("UPDATE products SET id = 9 WHERE id = 1").await;
    shop.loses(&[1, 9].map(product)).await;
}

async fn tags_and_versions_come_from_the_row(database: Database) {
    let mut schema = "CREATE TABLE products (id int PRIMARY KEY, category text, version bigint);
        INSERT INTO products VALUES (1, 'books', 6), (2, 'toys', 9007199254740993);"
        .to_owned();
    if database.is_postgres() {
        schema += "ALTER TABLE products REPLICA IDENTITY FULL";
    }
    let config = format!(
        "{}tags = ['category:{{category}}']\nversion = 'version'",
        PRODUCTS
    );
    let shop = Shop::new(database, &schema, &config).await;
    let _cdc = shop.follow().await;
    shop.fill(&[1, 2].map(product)).await;
    let list = |category: &str| key!("list:{category}");
    for category in ["books", "games", "toys", "tools"] {
        let entry = shop.cache.entry::<u8>(list(category));
        entry
            .tag(key!("category:{category}"))
            .or_load(async { 1 })
            .await;
    }

    shop.write("UPDATE products SET category = 'games', version = 7 WHERE id = 1")
        .await;
    shop.write("DELETE FROM products WHERE id = 2").await;
    shop.loses(&[
        product(1),
        product(2),
        list("books"),
        list("games"),
        list("toys"),
    ])
    .await;
    assert!(shop.holds(&list("tools")).await);
    assert_eq!(shop.floor(&product(1)).await, Some(7));
    assert_eq!(shop.floor(&product(2)).await, Some(9_007_199_254_740_994));
}

async fn a_truncate_clears_the_namespace(database: Database) {
    let shop = Shop::with_products(database).await;
    let _cdc = shop.follow().await;
    shop.fill(&[]).await;
    shop.write("TRUNCATE products").await;
    shop.is_cleared().await;
}

async fn a_transaction_of_many_batches_evicts_every_row(database: Database) {
    let shop = Shop::with_products(database).await;
    let digits: Vec<_> = (0..10)
        .map(|digit| format!("SELECT {digit} AS n"))
        .collect();
    let digits = digits.join(" UNION ");
    shop.write(&format!(
        "INSERT INTO products SELECT 10000 + a.n + 10 * b.n + 100 * c.n + 1000 * d.n, 0
         FROM ({digits}) a, ({digits}) b, ({digits}) c, ({digits}) d"
    ))
    .await;
    let cdc = shop.follow().await;
    let evicted = || cdc.cache.stats().evictions["(cdc)"];
    let (before, sample) = (evicted(), [1, 10_000, 15_000, 19_999].map(product));
    shop.fill(&sample).await;
    shop.write("UPDATE products SET price = 1").await;
    shop.loses(&sample).await;
    eventually("every row is evicted", || async {
        evicted() - before >= 10_003
    })
    .await;
}

async fn a_renamed_key_column_clears_on_every_change(database: Database) {
    let shop = Shop::with_products(database).await;
    let cdc = shop.follow().await;
    shop.migrate("ALTER TABLE products RENAME COLUMN id TO sku")
        .await;
    cdc.logs("does not exist; the columns are sku, price").await;
    shop.fill(&[]).await;
    shop.write("UPDATE products SET price = 0").await;
    shop.is_cleared().await;

    shop.migrate("ALTER TABLE products RENAME COLUMN sku TO id")
        .await;
    shop.evicts_precisely(1).await;
}

async fn a_table_swapped_in_by_renaming_is_followed(database: Database) {
    let shop = Shop::with_products(database).await;
    let _cdc = shop.follow().await;
    shop.write(
        "CREATE TABLE staging (price int, id int PRIMARY KEY); INSERT INTO staging VALUES (5, 1)",
    )
    .await;
    shop.migrate(match shop.database.is_postgres() {
        true => "ALTER TABLE products RENAME TO retired; ALTER TABLE staging RENAME TO products",
        false => "RENAME TABLE products TO retired, staging TO products",
    })
    .await;
    shop.write("DELETE FROM retired").await;
    shop.evicts_precisely(1).await;
}
