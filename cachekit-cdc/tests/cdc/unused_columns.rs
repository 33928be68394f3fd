//! A column that no template uses does not matter, whatever its type and value.

use cachekit::key;
use cachekit_tests::{Database, MySql, Postgres};

use crate::shop::{PRODUCTS, Shop};

on_mysql!(columns_of_every_other_type_are_passed_over);

/// Each column stands before the key, so a wrong width would show.
async fn passes_over(database: Database, columns: &[(String, String)]) -> Shop {
    let (mut definitions, mut values) = (String::new(), String::new());
    for (n, (definition, value)) in columns.iter().enumerate() {
        definitions += &format!("c{n} {definition}, ");
        values += &format!("{value}, ");
    }
    let schema = format!(
        "CREATE TABLE products ({definitions} id int PRIMARY KEY, price int, v int AS (price + 1) VIRTUAL);
         INSERT INTO products VALUES ({values} 1, 1, DEFAULT);
         INSERT INTO products (id, price) VALUES (2, 2)"
    );
    let shop = Shop::new(database, &schema, PRODUCTS).await;
    let cdc = shop.follow().await;
    shop.evicts_precisely(1).await;
    shop.evicts_precisely(2).await;
    cdc.stop().await;
    shop
}

fn owned(columns: &[(&str, &str)]) -> Vec<(String, String)> {
    let each = columns.iter();
    each.map(|&(kind, value)| (kind.into(), value.into()))
        .collect()
}

fn times_of_every_precision() -> Vec<(String, String)> {
    let of_precision = |digits| {
        [
            (format!("time({digits})"), "'-00:00:00.25'".into()),
            (format!("time({digits})"), "'-838:59:58.01'".into()),
            (
                format!("datetime({digits})"),
                "'2024-02-29 01:02:03.4'".into(),
            ),
            (
                format!("timestamp({digits}) NULL"),
                "'2024-02-29 01:02:03.4'".into(),
            ),
        ]
    };
    (0..=6).flat_map(of_precision).collect()
}

async fn columns_of_every_other_type_are_passed_over(database: Database) {
    let mut columns = owned(&[
        ("json", r#"'{"a": [1]}'"#),
        ("time(3)", "'-01:02:03.5'"),
        ("point", "POINT(1, 2)"),
        ("set('x', 'y')", "'x,y'"),
        ("set('1', '2', '3', '4', '5', '6', '7', '8', 'x')", "'x'"),
        ("enum('x')", "'x'"),
        ("float", "0.1"),
        ("double", "0.1"),
        ("bit(9)", "257"),
        ("bit(64)", "1"),
        ("year", "2024"),
        ("date", "'2024-02-29'"),
        ("mediumint", "-1"),
        ("char(3)", "'a'"),
        ("char(255)", "'a'"),
        ("varchar(63)", "'a'"),
        ("varchar(64)", "'a'"),
        ("tinyblob", "'a'"),
        ("mediumtext", "'a'"),
        ("longblob", "repeat('z', 5000000)"),
        ("decimal(30, 9)", "-1.5"),
        ("decimal(65, 30)", "-1.5"),
    ]);
    columns.extend((1..=9).map(|n| (format!("decimal({}, {n})", 2 * n), "-1.5".into())));
    columns.extend(times_of_every_precision());
    if database.is_mariadb().await {
        columns.extend(owned(&[
            ("varchar(20) COMPRESSED", "'a'"),
            ("varchar(255) CHARSET latin1 COMPRESSED", "repeat('a', 255)"),
            ("varchar(500) COMPRESSED", "repeat('a', 500)"),
            ("text COMPRESSED", "repeat('a', 500)"),
            ("inet6", "'::1'"),
            ("text UNIQUE", "'a'"),
        ]));
    }
    passes_over(database, &columns).await;
}

#[tokio::test]
async fn times_in_mariadbs_old_format_are_passed_over() {
    let server = MySql::start_with(&["--mysql56-temporal-format=OFF"]).await;
    passes_over(Database::at(server.url()), &times_of_every_precision()).await;
}

#[tokio::test]
#[ignore = "needs MySQL 9.6"]
async fn vectors_json_indexes_and_partial_json_updates_are_passed_over() {
    let columns = owned(&[
        ("vector(2)", "STRING_TO_VECTOR('[1, 2]')"),
        (
            "json",
            r#"JSON_OBJECT('a', JSON_ARRAY(1), 'b', JSON_ARRAY('x'), 'c', repeat('y', 999), 'd', 1)"#,
        ),
    ]);
    let shop = passes_over(Database::mysql_9_6().await, &columns).await;
    shop.write(
        "ALTER TABLE products ADD INDEX ((CAST(c1->'$.a' AS UNSIGNED ARRAY))),
            ADD INDEX ((CAST(c1->'$.b' AS CHAR(9) ARRAY))), ADD INDEX ((CAST(c1->'$.e' AS DECIMAL(9, 2) ARRAY)));
         ALTER TABLE products ADD z int",
    )
    .await;
    let _cdc = shop.follow().await;
    let keys = [key!("product:1")];
    shop.fill(&keys).await;
    shop.write(
        "SET binlog_row_value_options = PARTIAL_JSON;
         UPDATE products SET c1 = JSON_SET(c1, '$.d', 2) WHERE id = 1",
    )
    .await;
    shop.loses(&keys).await;
}

/// Postgres converts every column for the stream, and fails at that row on every try.
#[tokio::test]
async fn a_byte_that_postgres_cannot_send_clears_and_does_not_stop_the_stream() {
    let server = Postgres::start().await;
    server
        .execute("CREATE DATABASE windows ENCODING 'WIN1252' TEMPLATE template0")
        .await;
    let schema = "CREATE TABLE products (id int PRIMARY KEY, price int, note text);
        INSERT INTO products VALUES (1, 1), (2, 2)";
    let shop = Shop::new(Database::at(server.url_of("windows")), schema, PRODUCTS).await;
    let _cdc = shop.follow().await;
    shop.fill(&[]).await;
    shop.write("UPDATE products SET note = chr(129) WHERE id = 1")
        .await;
    shop.is_cleared().await;
    shop.checkpoint().await;
    shop.evicts_precisely(2).await;
}
