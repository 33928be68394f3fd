//! What is checked before anything is changed, and the SQL that is offered.

use cachekit_tests::{Database, MySql, Postgres};

use crate::shop::{PRODUCTS, Shop};

on_every_database!(missing_tables_and_columns_are_named_with_their_lines);

async fn missing_tables_and_columns_are_named_with_their_lines(database: Database) {
    let schema = "CREATE TABLE products (sku int PRIMARY KEY); CREATE VIEW cheap AS SELECT 1 AS id";
    let tables = ["products", "prodcts", "cheap"].map(|name| PRODUCTS.replace("products", name));
    let shop = Shop::new(database, schema, &tables.concat()).await;
    let mut cdc = shop.start();
    let refusal = cdc.error().await.to_string() + &cdc.log();
    for words in [
        "not ready",
        "line 3: the column \"id\" of products does not exist; the columns are sku",
        "line 5: the table prodcts does not exist",
        "cheap is a view",
        "change data capture has stopped",
    ] {
        assert!(refusal.contains(words), "{refusal}");
    }
}

/// Expects one problem for each of `faults`, and runs their fixes as `owner`.
async fn apply_fixes(shop: &Shop, owner: &Database, faults: &[&str]) {
    let problems = shop.problems().await;
    assert_eq!(problems.len(), faults.len(), "{problems:?}");
    for (problem, fault) in problems.iter().zip(faults) {
        assert!(problem.message.contains(fault), "{problem}");
        owner.run(problem.fix.as_ref().unwrap()).await;
    }
}

#[tokio::test]
async fn a_replica_identity_that_lacks_a_column_changes_nothing_until_it_is_fixed() {
    let schema = "CREATE TABLE products (id int PRIMARY KEY, price int, version int);
        CREATE TABLE \"Log\" (id int); INSERT INTO products VALUES (1, 1, 1)";
    let config = format!(
        "{PRODUCTS}tags = ['p:{{price}}']\nversion = 'version'\n[[table]]\nname = 'Log'\ntags = ['log']"
    );
    let shop = Shop::new(Database::postgres().await, schema, &config).await;
    assert_eq!(
        shop.problems().await[1].fix.as_deref(),
        Some("ALTER TABLE public.\"Log\" REPLICA IDENTITY FULL;")
    );
    assert_eq!(shop.database.count("pg_publication").await, 0);
    let slots = "pg_replication_slots WHERE database = current_database()";
    assert_eq!(shop.database.count(slots).await, 0);

    apply_fixes(
        &shop,
        &shop.database,
        &["old value of price, version", "no replica identity"],
    )
    .await;
    shop.cdc(shop.cache.clone()).check().await.unwrap();
    let _cdc = shop.follow().await;
    shop.evicts_precisely(1).await;
}

#[tokio::test]
async fn a_postgres_user_who_owns_nothing_needs_only_the_printed_sql() {
    let owner = Database::postgres().await;
    let mut shop = Shop::with_products(owner.clone()).await;
    owner.run("CREATE ROLE humble LOGIN").await;
    shop.database = owner.for_login("humble");
    apply_fixes(
        &shop,
        &owner,
        &["may not use replication", "may not publish"],
    )
    .await;
    assert!(!shop.cdc(shop.cache.clone()).samples().await.unwrap()[0].has_row);
    let _cdc = shop.follow().await;
    shop.database = owner;
    shop.evicts_precisely(1).await;
}

#[tokio::test]
async fn a_mysql_user_needs_only_the_printed_sql() {
    let owner = Database::mariadb().await;
    let mut shop = Shop::with_products(owner.clone()).await;
    let name = owner.name();
    owner
        .run(&format!(
            "CREATE TABLE other (n int); CREATE USER {name} IDENTIFIED BY 'p@ss'; GRANT SELECT ON other TO {name}"
        ))
        .await;
    shop.database = owner.for_login(&format!("{name}:wrong-secret"));
    let refusal = shop.start().error().await.to_string();
    assert!(refusal.contains("Access denied"), "{refusal}");
    assert!(!refusal.contains("secret"));

    shop.database = owner.for_login(&format!("{name}:p%40ss"));
    apply_fixes(
        &shop,
        &owner,
        &["may not read the binlog", "may not see it"],
    )
    .await;
    let _cdc = shop.follow().await;
    shop.database = owner;
    shop.evicts_precisely(1).await;
}

#[tokio::test]
async fn postgres_settings_that_rule_it_out_are_named() {
    let server = Postgres::start_with(&[
        "wal_level=replica",
        "synchronous_standby_names=*",
        "synchronous_commit=local",
    ])
    .await;
    let problems = Shop::with_products(Database::at(server.url()))
        .await
        .problems()
        .await;
    let [level, standby] = &problems[..] else {
        panic!("{problems:?}")
    };
    assert!(
        level
            .fix
            .as_ref()
            .unwrap()
            .contains("SET wal_level = logical")
    );
    assert!(standby.message.contains("commits would wait"));
}

#[tokio::test]
async fn mariadb_settings_that_rule_it_out_are_named() {
    let server = MySql::start_with(&[
        "--binlog-format=MIXED",
        "--binlog-row-image=MINIMAL",
        "--binlog-ignore-db=other",
    ])
    .await;
    let mut shop = Shop::with_products(Database::at(server.url())).await;
    apply_fixes(
        &shop,
        &shop.database,
        &["binlog_format is MIXED", "binlog_row_image is MINIMAL"],
    )
    .await;
    shop.follow().await.stop().await;

    shop.write("CREATE DATABASE other; CREATE TABLE other.products (id int)")
        .await;
    shop.database = Database::at(server.url_of("other"));
    assert!(
        shop.problems().await[0]
            .message
            .contains("binlog-ignore-db")
    );
}
