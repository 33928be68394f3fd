//! Columns that are in the binlog's rows, and that `information_schema` does not show.

use cachekit_tests::{Database, MySql};

use crate::shop::{PRODUCTS, Shop, product};

on_mysql!(a_column_added_after_the_servers_own_is_found);

/// The hidden column holds 1 and the key is 7, so reading the wrong one evicts product 1.
async fn evicts_only_the_key(shop: &Shop) {
    shop.fill(&[product(1)]).await;
    shop.evicts_precisely(7).await;
    assert!(shop.holds(&product(1)).await);
}

#[tokio::test]
#[ignore = "needs MySQL 8.4"]
async fn a_generated_invisible_primary_key_does_not_shift_the_key() {
    let settings = [
        "--sql-generate-invisible-primary-key=ON",
        "--show-gipk-in-create-table-and-information-schema=OFF",
    ];
    let server = MySql::start_release("8.4", &settings).await;
    let schema =
        "CREATE TABLE products (id bigint, price bigint); INSERT INTO products VALUES (7, 100)";
    let mut shop = Shop::new(Database::at(server.url()), schema, PRODUCTS).await;
    let cdc = shop.follow().await;
    evicts_only_the_key(&shop).await;
    cdc.stop().await;

    shop.config = PRODUCTS.replace("{id}", "{my_row_id}");
    let _cdc = shop.follow().await;
    shop.fill(&[product(1)]).await;
    shop.reprice(7).await;
    shop.loses(&[product(1)]).await;
}

#[tokio::test]
#[ignore = "needs MySQL 9.6"]
async fn a_column_that_the_user_may_not_read_does_not_shift_the_key() {
    let owner = Database::mysql_9_6().await;
    let schema = "CREATE TABLE products (cost int, id int PRIMARY KEY, price int);
        INSERT INTO products VALUES (1, 7, 100);
        CREATE USER narrow; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO narrow;
        GRANT SELECT (id) ON products TO narrow";
    let mut shop = Shop::new(owner.clone(), schema, PRODUCTS).await;
    shop.database = owner.for_login("narrow");
    let _cdc = shop.follow().await;
    shop.database = owner;
    evicts_only_the_key(&shop).await;
}

async fn a_column_added_after_the_servers_own_is_found(database: Database) {
    let with_hidden_columns = match database.is_mariadb().await {
        true => {
            "name text UNIQUE) WITH SYSTEM VERSIONING; SET system_versioning_alter_history = KEEP"
        }
        false => "INDEX ((price - 99)))",
    };
    let schema = format!(
        "CREATE TABLE products (sku int PRIMARY KEY, secret int INVISIBLE DEFAULT 1, price int, {with_hidden_columns};
         ALTER TABLE products ADD id bigint; INSERT INTO products (sku, price, id) VALUES (1, 100, 7)"
    );
    let shop = Shop::new(database, &schema, PRODUCTS).await;
    let _cdc = shop.follow().await;
    evicts_only_the_key(&shop).await;
}

#[tokio::test]
async fn tables_whose_names_differ_only_in_case_keep_their_own_columns() {
    let server = MySql::start().await;
    let schema = "CREATE TABLE Products (id int PRIMARY KEY, cost int);
        CREATE TABLE products (cost int, id int PRIMARY KEY, price int);
        INSERT INTO products VALUES (1, 7, 100)";
    let config = PRODUCTS.replace("products", "Products") + PRODUCTS;
    let shop = Shop::new(Database::at(server.url()), schema, &config).await;
    let _cdc = shop.follow().await;
    evicts_only_the_key(&shop).await;
}
