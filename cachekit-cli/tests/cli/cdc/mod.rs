//! `cachekit cdc`. What gets evicted is tested in the crate `cachekit-cdc`.

use std::process::Command;

use cachekit::key;
use cachekit_tests::{eventually, eventually_some};
use tempfile::NamedTempFile;

use crate::support::{Daemon, Database, Finished, Service, finish};

const PRODUCTS: &str = "[[table]]\nname = 'products'\nkeys = ['product:{id}']\n";

struct Shop {
    service: Service,
    database: Database,
    config: NamedTempFile,
}

impl Shop {
    async fn new(database: Database, config: &str) -> Self {
        let schema = "CREATE TABLE products (id bigint PRIMARY KEY, price int);
            INSERT INTO products VALUES (1, 100), (2, 200)";
        database.run(schema).await;
        let shop = Self {
            service: Service::new().await,
            database,
            config: NamedTempFile::new().unwrap(),
        };
        std::fs::write(&shop.config, config).unwrap();
        shop
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.service.command(arguments);
        command.arg("--config").arg(self.config.path());
        command.env("DATABASE_URL", &self.database.url);
        command
    }

    async fn run(&self, arguments: &[&str]) -> Finished {
        finish(self.command(arguments)).await
    }

    async fn follow(&self) -> Daemon {
        let daemon = Daemon::start(self.command(&["cdc"]));
        daemon.logs("Following").await;
        let cache = &self.service.cache;
        let key = key!("cachekit-cdc:{name}", name = cache.namespace());
        eventually_some("a checkpoint", || cache.get::<String>(key.clone())).await;
        daemon
    }

    async fn evicts(&self, id: i64) {
        let keys = [key!("product:{id}")];
        self.service.fill(&keys).await;
        let update = format!("UPDATE products SET price = price + 1 WHERE id = {id}");
        self.database.run(&update).await;
        self.service.loses(&keys).await;
    }
}

#[tokio::test]
async fn it_logs_its_lag_and_a_standby_takes_over_from_a_killed_process() {
    for database in [Database::postgres().await, Database::mariadb().await] {
        let shop = Shop::new(database, PRODUCTS).await;
        let leader = shop.follow().await;
        let standby = Daemon::start(shop.command(&["cdc", "--json"]));
        standby.logs(r#""status":"Standby""#).await;
        shop.evicts(1).await;
        leader.logs("lag_ms=").await;
        assert!(!standby.log().contains("Following"));

        drop(leader);
        shop.evicts(2).await;
        standby.logs("Following").await;
        standby.terminate().await;
    }
}

#[tokio::test]
async fn a_mistake_in_the_file_is_named_with_its_line_and_exits_with_2() {
    let config = format!("{PRODUCTS}verison = 'v'");
    let shop = Shop::new(Database::postgres().await, &config).await;
    let file = shop.config.path().display();
    let mistake = format!("{file}, line 4: unknown field `verison`");
    shop.run(&["cdc"]).await.failed_with(2, &mistake);
}

#[tokio::test]
async fn a_database_that_is_not_ready_exits_with_1_and_prints_the_fix() {
    let config = format!("{PRODUCTS}tags = ['p:{{price}}']");
    let shop = Shop::new(Database::postgres().await, &config).await;
    let fix = "ALTER TABLE public.products REPLICA IDENTITY FULL;";
    let refusal = shop.run(&["cdc"]).await.failed_with(1, "not ready");
    assert!(refusal.contains(fix), "{refusal}");

    let refusal = shop.run(&["cdc", "--json"]).await;
    let refusal = refusal.failed_with(1, "not ready");
    // Log lines come first.
    let refusal: serde_json::Value = serde_json::from_str(refusal.lines().last().unwrap()).unwrap();
    assert_eq!(refusal["problems"][0]["fix"], fix);

    shop.database.run(fix).await;
    shop.run(&["cdc", "check"]).await.succeeded();
}

#[tokio::test]
async fn the_check_shows_the_keys_of_a_real_row() {
    let config = "[[table]]\nname = 'stock'\nkeys = ['stock:{state}']\ntags = ['stock']";
    let shop = Shop::new(Database::postgres().await, config).await;
    shop.database
        .run("CREATE TABLE stock (state text PRIMARY KEY)")
        .await;
    let empty = shop.run(&["cdc", "check"]).await.succeeded();
    assert!(empty.contains("stock has no row"), "{empty}");

    shop.database
        .run("INSERT INTO stock VALUES ('instock')")
        .await;
    let shown = shop.run(&["cdc", "check"]).await.succeeded();
    let keys = "one row of stock evicts:\n  key stock:instock\n  key stock:Instock\n  tag stock\n";
    assert!(shown.ends_with(keys), "{shown}");
    let json = shop.run(&["cdc", "check", "--json"]).await.json();
    assert_eq!(json["samples"][0]["keys"][0], "stock:instock");
}

#[tokio::test]
async fn a_refused_login_exits_with_1_and_does_not_show_the_password() {
    let shop = Shop::new(Database::mariadb().await, PRODUCTS).await;
    let url = shop.database.for_login("stranger:secret").url;
    let refusal = shop.run(&["cdc", "--database", &url]).await;
    assert!(!refusal.failed_with(1, "Access denied").contains("secret"));
}

#[tokio::test]
async fn remove_drops_the_slot_and_the_publication_once_nothing_runs() {
    let shop = Shop::new(Database::postgres().await, PRODUCTS).await;
    let remove = || shop.run(&["cdc", "remove", "--json"]);
    let daemon = shop.follow().await;
    remove().await.failed_with(1, "still running");
    daemon.terminate().await;
    let connected =
        "pg_stat_activity WHERE datname = current_database() AND application_name = 'cachekit-cdc'";
    eventually("it has left", || async {
        shop.database.count(connected).await == 0
    })
    .await;

    let mut unnamed = shop.command(&["cdc", "remove"]);
    unnamed.env_remove("CACHEKIT_NAMESPACE");
    let unnamed = finish(unnamed).await;
    assert!(unnamed.stderr.contains("--namespace"), "{unnamed:?}");
    let removed = remove().await.json();
    assert_eq!(removed["dropped"].as_array().unwrap().len(), 2);
    let slots = "pg_replication_slots WHERE database = current_database()";
    assert_eq!(shop.database.count(slots).await, 0);
    assert_eq!(shop.database.count("pg_publication").await, 0);
    assert_eq!(remove().await.json()["dropped"], serde_json::json!([]));
}
