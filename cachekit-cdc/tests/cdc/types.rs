//! Each column type gives the key that `key!` gives the Rust types that stand for it.

use cachekit::{Key, key};
use cachekit_tests::Database;
use chrono::NaiveDate;
use serde::Serialize;
use uuid::Uuid;

use crate::shop::{Shop, product};

on_postgres!(
    postgres_columns_give_the_macros_keys,
    a_timestamp_version_counts_microseconds,
    a_type_with_no_one_spelling_is_refused_by_name,
);

on_mysql!(
    mysql_columns_give_the_macros_keys,
    a_timestamp_version_counts_microseconds,
    a_type_with_no_one_spelling_is_refused_by_name,
);

const ID: &str = "0190b2c4-7d1e-1abc-8def-0123456789ab";
const ID_WITH_ZEROS: &str = "0190b2c4-7d1e-4abc-8def-012345670000";

#[derive(Serialize)]
enum Plain {
    InStock,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Renamed {
    InStock,
}

#[derive(Serialize)]
struct Quantity(i32);

/// A column's type, a value in SQL, and the keys of that value in Rust, after the column's name.
struct Case(&'static str, String, Vec<Box<dyn Fn(usize) -> Key>>);

macro_rules! case {
    ($type:expr, $sql:expr => $($rust:expr),+) => {
        Case($type, $sql.to_string(), vec![$(Box::new(|n| key!("c{n}:{value}", value = $rust))),+])
    };
}

fn uuid(text: &str) -> Uuid {
    text.parse().unwrap()
}

fn common_cases() -> Vec<Case> {
    vec![
        case!("smallint", i16::MIN => i16::MIN),
        case!("int", i32::MIN => i32::MIN, Some(i32::MIN)),
        case!("bigint", i64::MIN => i64::MIN),
        case!("bigint", i64::MAX => i64::MAX),
        case!("int", "NULL" => None::<i32>),
        case!("text", "NULL" => None::<String>),
        case!("text", "''" => ""),
        case!("text", "'~'" => "~"),
        case!("text", "'a:b {c} 100% é 🦀'" => "a:b {c} 100% é 🦀"),
        case!("text", "repeat('long ', 999)" => "long ".repeat(999)),
        case!("varchar(20)", "'trailing '" => "trailing "),
        case!("char(5)", "'ab'" => "ab"),
        case!("boolean", "true" => true),
        case!("boolean", "false" => false),
        case!("date", "'2024-02-29'" => NaiveDate::from_ymd_opt(2024, 2, 29), time::Date::from_ordinal_date(2024, 60).unwrap()),
        case!("date", "'0999-01-02'" => NaiveDate::from_ymd_opt(999, 1, 2)),
    ]
}

/// Inserts and then deletes one row with a column for each case. The check's sample of that row
/// must show the same keys.
async fn check(database: Database, types: &str, cases: Vec<Case>) {
    let list = |item: &dyn Fn(usize, &Case) -> String| {
        let items = cases.iter().enumerate().map(|(n, case)| item(n, case));
        items.collect::<Vec<_>>().join(", ")
    };
    let mut schema = format!(
        "{types} CREATE TABLE t ({});",
        list(&|n, case| format!("c{n} {}", case.0))
    );
    if database.is_postgres() {
        schema += "ALTER TABLE t REPLICA IDENTITY FULL";
    }
    let config = format!(
        "[[table]]\nname = 't'\nkeys = [{}]",
        list(&|n, _| format!("'c{n}:{{c{n}}}'"))
    );
    let shop = Shop::new(database, &schema, &config).await;
    let _cdc = shop.follow().await;
    let keys = cases.iter().enumerate();
    let keys: Vec<_> = keys
        .flat_map(|(n, case)| case.2.iter().map(move |key| key(n)))
        .collect();
    let insert = format!("INSERT INTO t VALUES ({})", list(&|_, case| case.1.clone()));
    let sample = async || {
        shop.cdc(shop.cache.clone())
            .samples()
            .await
            .unwrap()
            .remove(0)
    };
    for (change, leaves_a_row) in [(&*insert, true), ("DELETE FROM t", false)] {
        shop.fill(&keys).await;
        shop.write(change).await;
        shop.loses(&keys).await;
        let sample = sample().await;
        assert_eq!((sample.has_row, sample.clears), (leaves_a_row, false));
        for key in &keys {
            assert_eq!(
                sample.keys.contains(&key.to_string()),
                leaves_a_row,
                "{key}"
            );
        }
    }
}

async fn postgres_columns_give_the_macros_keys(database: Database) {
    let name = database.name();
    let types = format!(
        "ALTER DATABASE {name} SET DateStyle = 'German'; ALTER DATABASE {name} SET bytea_output = 'escape';
         CREATE TYPE stock AS ENUM ('in_stock'); CREATE EXTENSION citext;
         CREATE DOMAIN amount AS int; CREATE DOMAIN quantity AS amount CHECK (VALUE > 0);"
    );
    let mut cases = common_cases();
    cases.extend([
        case!("uuid", format!("'{}'", ID.to_uppercase()) => uuid(ID)),
        case!("char(5)", "'ab'" => "ab   "),
        case!("stock", "'in_stock'" => Plain::InStock, Renamed::InStock, "in_stock"),
        case!("quantity", 7 => Quantity(7), 7),
        case!("citext", "'Ada@Example.org'" => "Ada@Example.org", "ada@example.org"),
        case!("bytea", r"'\x00ff10'" => vec![0_u8, 255, 16], [0_u8, 255, 16]),
        case!("oid", u32::MAX => u32::MAX),
    ]);
    check(database, &types, cases).await;
}

#[tokio::test]
async fn a_postgres_database_in_another_encoding_gives_the_same_keys() {
    let server = cachekit_tests::Postgres::shared().await;
    server
        .execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
        .await;
    let cases = vec![case!("text", "'Müller'" => "Müller")];
    check(Database::at(server.url_of("latin")), "", cases).await;
}

async fn mysql_columns_give_the_macros_keys(database: Database) {
    let packed = |id: &str| format!("X'{}'", id.replace('-', ""));
    let mut cases = common_cases();
    cases.extend([
        case!("tinyint", i8::MIN => i8::MIN),
        case!("tinyint unsigned", u8::MAX => u8::MAX),
        case!("smallint unsigned", u16::MAX => u16::MAX),
        case!("mediumint", -8_388_608 => -8_388_608),
        case!("mediumint unsigned", 16_777_215 => 16_777_215),
        case!("int unsigned", u32::MAX => u32::MAX),
        case!("bigint unsigned", u64::MAX => u64::MAX),
        case!("tinyint(1)", 1 => true, 1_i8),
        case!("bit(1)", 1 => true),
        case!("bit(12)", 2049 => 2049_u64),
        case!("year", 2024 => 2024_u16),
        case!("enum('it''s', 'in_stock')", "'in_stock'" => Plain::InStock, Renamed::InStock),
        case!("enum('it''s', 'in_stock')", "'it''s'" => "it's"),
        case!("enum('é') CHARSET latin1", "'é'" => "é"),
        case!("varchar(20) CHARSET latin1", "'Müller €'" => "Müller €"),
        case!("varchar(20) CHARSET sjis", "'東京'" => "東京"),
        case!("text CHARSET koi8r", "'Москва'" => "Москва"),
        case!("char(9) CHARSET utf16", "'ab 🦀'" => "ab 🦀"),
        case!("char(9) CHARSET utf32", "'ab'" => "ab"),
        case!("char(200) CHARSET utf8mb4", "'wide'" => "wide"),
        case!("varchar(20)", "'Ada'" => "Ada", "ada"),
        case!("char(36)", format!("'{ID}'") => uuid(ID)),
        case!("binary(16)", packed(ID_WITH_ZEROS) => uuid(ID_WITH_ZEROS), uuid(ID_WITH_ZEROS).into_bytes()),
        case!("binary(16)", "X'1abc7d1e0190b2c48def0123456789ab'" => uuid(ID)), // UUID_TO_BIN(id, 1)
        case!("varbinary(9)", "X'00ff00'" => vec![0_u8, 255, 0]),
    ]);
    if database.is_mariadb().await {
        cases.push(case!("varchar(20) COMPRESSED", "'short'" => "short"));
        cases.push(case!("text COMPRESSED", "repeat('long ', 99)" => "long ".repeat(99)));
        cases.push(case!("uuid", format!("'{ID}'") => uuid(ID)));
        cases.push(case!("uuid", format!("'{ID_WITH_ZEROS}'") => uuid(ID_WITH_ZEROS)));
    }
    check(database, "", cases).await;
}

async fn a_timestamp_version_counts_microseconds(database: Database) {
    let (types, zone, identity) = match database.is_postgres() {
        true => (
            "a timestamptz, b timestamp",
            "SET TimeZone = 'UTC'",
            "ALTER TABLE t REPLICA IDENTITY FULL",
        ),
        false => (
            "a timestamp(6), b datetime(6)",
            "SET time_zone = '+00:00'",
            "",
        ),
    };
    let table = |n, version| {
        format!("[[table]]\nname = 't'\nkeys = ['product:{n}']\nversion = '{version}'\n")
    };
    let schema = format!("CREATE TABLE t ({types}); {identity}");
    let shop = Shop::new(database, &schema, &(table(1, "a") + &table(2, "b"))).await;
    let _cdc = shop.follow().await;
    shop.fill(&[1, 2].map(product)).await;
    let time = "'2023-11-14 22:13:20.012340'";
    shop.write(&format!("{zone}; INSERT INTO t VALUES ({time}, {time})"))
        .await;
    shop.loses(&[1, 2].map(product)).await;
    for id in [1, 2] {
        assert_eq!(shop.floor(&product(id)).await, Some(1_700_000_000_012_340));
    }
}

async fn a_type_with_no_one_spelling_is_refused_by_name(database: Database) {
    let schema =
        "CREATE TABLE t (price decimal(9, 2), weight float, made timestamp, name varchar(9),
        PRIMARY KEY (price, weight, made, name))";
    let config = "[[table]]\nname = 't'\nkeys = ['a:{price}']\ntags = ['b:{weight}:{made}']\nversion = 'name'";
    let problems = Shop::new(database, schema, config).await.problems().await;
    let expected = [(3, "price"), (4, "weight"), (4, "made"), (5, "name")];
    assert_eq!(problems.len(), expected.len(), "{problems:?}");
    for (problem, (line, column)) in problems.iter().zip(expected) {
        let start = format!("config line {line}: the column \"{column}\" of t has the type ");
        assert!(problem.message.starts_with(&start), "{problem}");
    }
}
