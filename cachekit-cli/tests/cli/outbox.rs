//! `outbox migrate` and `outbox relay`.

use std::process::Command;

use cachekit::{Cache, Driver, Eviction, Key, MemoryBackend, Transactional, Tx, key};
use cachekit_tests::{MySql, Postgres, eventually};
use sqlx::Pool;

use crate::support::{Daemon, Database, Service, cachekit, finish};

fn outbox(service: &Service, url: &str, arguments: &[&str]) -> Command {
    let mut command = service.command(&["outbox", "--database", url]);
    command.args(arguments);
    command
}

/// Commits a durable eviction whose own attempt never reaches Redis.
async fn leave_behind<DB: Driver>(service: &Service, url: &str, key: &Key) {
    let elsewhere = Cache::builder(MemoryBackend::new()).namespace(service.cache.namespace());
    let pool = Pool::<DB>::connect(url).await.unwrap();
    let tx = Tx::begin(&pool).await.unwrap();
    tx.unit_of_work()
        .evict(&elsewhere.build(), Eviction::from(key.clone()).durable());
    tx.commit().await.unwrap();
}

async fn migrates_and_relays<DB: Driver>(url: &str) {
    let service = Service::new().await;
    let run = |arguments| finish(outbox(&service, url, arguments));
    let log = run(&["relay"])
        .await
        .failed_with(1, "run `cachekit outbox migrate`");
    assert!(log.contains("the outbox relay has stopped"), "{log}");
    for _ in 0..2 {
        assert_eq!(
            run(&["migrate", "--json"]).await.json()["table"],
            "cache_invalidation"
        );
    }

    let keys = [key!("product:1"), key!("product:2")];
    service.fill(&keys).await;
    leave_behind::<DB>(&service, url, &keys[0]).await;
    assert_eq!(run(&["relay", "--once", "--json"]).await.json()["rows"], 1);
    assert!(!service.holds(&keys[0]).await);

    let relay = Daemon::start(outbox(&service, url, &["relay", "--interval", "20ms"]));
    leave_behind::<DB>(&service, url, &keys[1]).await;
    service.loses(&keys).await;
    relay.logs("lag_ms=").await;
    relay.terminate().await;
}

#[tokio::test]
async fn it_migrates_and_relays_on_postgres() {
    migrates_and_relays::<sqlx::Postgres>(&Database::postgres().await.url).await;
}

#[tokio::test]
async fn it_migrates_and_relays_on_mariadb() {
    migrates_and_relays::<sqlx::MySql>(&Database::mariadb().await.url).await;
}

/// Without TLS, the first login of a user must encrypt the password with the server's RSA key.
#[tokio::test]
#[ignore = "needs MySQL 8.4"]
async fn it_logs_in_to_mysql_8_4_with_a_password_and_no_tls() {
    let server = MySql::start_release("8.4", &[]).await;
    let grant = "CREATE USER relay IDENTIFIED BY 'secret'; GRANT ALL ON test.* TO relay";
    server.execute(grant).await;
    let url = Database::at(server.url()).for_login("relay:secret").url + "?ssl-mode=disabled";
    migrates_and_relays::<sqlx::MySql>(&url).await;
}

#[tokio::test]
async fn it_migrates_and_relays_on_sqlite() {
    let file = tempfile::NamedTempFile::new().unwrap();
    migrates_and_relays::<sqlx::Sqlite>(&format!("sqlite:{}", file.path().display())).await;
}

#[tokio::test]
async fn the_printed_sql_makes_a_table_that_the_relay_accepts() {
    let service = Service::new().await;
    for (kind, database) in [
        ("postgres", Database::postgres().await),
        ("mariadb", Database::mariadb().await),
    ] {
        let sql = finish(cachekit(&["outbox", "migrate", "--print", kind]))
            .await
            .succeeded();
        let run = |arguments| finish(outbox(&service, &database.url, arguments));
        assert_eq!(run(&["migrate", "--print"]).await.succeeded(), sql);
        run(&["relay", "--once"])
            .await
            .failed_with(1, "does not exist");
        database.run(&sql).await;
        assert_eq!(
            run(&["relay", "--once"]).await.succeeded(),
            "rows relayed: 0\n"
        );
    }
}

#[tokio::test]
async fn the_relay_waits_for_a_database_that_is_down_but_not_for_one_that_refuses() {
    let (service, server) = (Service::new().await, Postgres::start().await);
    let database = Database::at(server.url());
    let run = |url: &str, arguments| finish(outbox(&service, url, arguments));
    run(&database.url, &["migrate"]).await.succeeded();
    let refusal = run(&database.for_login("nobody:secret").url, &["relay"]).await;
    assert!(
        !refusal
            .failed_with(1, "\"nobody\" does not exist")
            .contains("secret")
    );
    let needs_tls = format!("{}?sslmode=require", database.url);
    run(&needs_tls, &["relay"]).await.failed_with(1, "TLS");

    server.stop().await;
    run(&database.url, &["migrate"])
        .await
        .failed_with(1, "refused");
    let relay = Daemon::start(outbox(&service, &database.url, &["relay"]));
    relay.logs("relaying").await;
    server.restart().await;
    leave_behind::<sqlx::Postgres>(&service, &database.url, &key!("product:1")).await;
    eventually("the row is relayed", || async {
        database.count("cache_invalidation").await == 0
    })
    .await;
}
