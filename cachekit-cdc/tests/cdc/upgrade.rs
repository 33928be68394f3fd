//! A publication that was made before Postgres 18, and is carried into it.

use cachekit_cdc::Error;
use cachekit_tests::host::output_of;
use cachekit_tests::{Database, Postgres, eventually};

use crate::shop::{PRODUCTS, Shop};

const REPAIRED: &str = "pg_publication WHERE pubgencols = 's'";

/// Follows a table on Postgres 13, then dumps the database and restores it on 18.
async fn upgraded(columns: &str, settings: &[&str]) -> (Shop, Postgres) {
    let old = Postgres::start_release("13", &[]).await;
    let schema = format!(
        "CREATE TABLE products ({columns}); ALTER TABLE products REPLICA IDENTITY FULL;
         INSERT INTO products (id, price) VALUES (1, 1)"
    );
    let mut shop = Shop::new(Database::at(old.url()), &schema, PRODUCTS).await;
    shop.follow().await.stop().await;

    let new = Postgres::start_release("18", settings).await;
    output_of(new.tool("pg_dump").args(["-Fc", "--file=dump", &old.url()]));
    output_of(
        new.tool("pg_restore")
            .args(["--dbname", &new.url(), "dump"]),
    );
    shop.database = Database::at(new.url());
    (shop, new)
}

const WITH_GENERATED: &str = "id int, price int, gross int GENERATED ALWAYS AS (price * 2) STORED";

#[tokio::test]
#[ignore = "needs Postgres 13 and 18"]
async fn the_check_names_the_failing_updates_and_a_start_repairs_them() {
    let (shop, server) = upgraded(WITH_GENERATED, &[]).await;
    let update = sqlx::raw_sql("UPDATE products SET price = 2");
    assert!(
        update
            .execute(&mut server.connection().await)
            .await
            .is_err()
    );
    let checked = shop.cdc(shop.cache.clone()).check().await;
    let Err(Error::Setup(problems)) = checked else {
        panic!("{checked:?}");
    };
    assert!(
        problems[0]
            .message
            .contains("updates of public.products fail"),
        "{problems:?}"
    );
    assert_eq!(shop.database.count(REPAIRED).await, 0);

    let _cdc = shop.follow().await;
    shop.evicts_precisely(1).await;
}

#[tokio::test]
#[ignore = "needs Postgres 13 and 18"]
async fn updates_are_repaired_even_if_the_new_server_cannot_be_followed() {
    let (shop, _server) = upgraded(WITH_GENERATED, &["wal_level=replica"]).await;
    assert!(shop.problems().await[0].message.contains("wal_level"));
    shop.reprice(1).await;
}

#[tokio::test]
#[ignore = "needs Postgres 13 and 18"]
async fn a_user_who_does_not_own_the_publication_is_given_the_sql_once_it_is_needed() {
    let (mut shop, _server) = upgraded("id int, price int", &[]).await;
    let owner = shop.database.clone();
    owner.run("CREATE ROLE humble LOGIN REPLICATION").await;
    shop.database = owner.for_login("humble");
    let cdc = shop.follow().await;
    owner
        .run("ALTER TABLE products ADD gross int GENERATED ALWAYS AS (price * 2) STORED")
        .await;
    cdc.logs("publish_generated_columns = stored").await;

    let problems = shop.problems().await;
    owner.run(problems[0].fix.as_ref().unwrap()).await;
    shop.database = owner;
    shop.reprice(1).await;
}

#[tokio::test]
#[ignore = "needs Postgres 18"]
async fn a_table_that_gains_a_virtual_column_leaves_the_publication() {
    let shop = Shop::with_products(Database::postgres_18().await).await;
    let _cdc = shop.follow().await;
    shop.write(
        "ALTER TABLE products REPLICA IDENTITY FULL, ADD gross int GENERATED ALWAYS AS (price * 2)",
    )
    .await;
    eventually("it is unpublished", || async {
        shop.database.count("pg_publication_rel").await == 0
    })
    .await;
    shop.reprice(1).await;
}
