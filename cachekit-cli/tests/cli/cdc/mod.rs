//! Change data capture, as a library and as a command.

/// Runs each `async fn name(Database)` on Postgres and on MariaDB.
macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod postgres {$(
            #[tokio::test]
            async fn $name() {
                super::$name(crate::support::Database::postgres().await).await;
            }
        )*}
        mod mysql {$(
            #[tokio::test]
            async fn $name() {
                super::$name(crate::support::Database::mysql().await).await;
            }
        )*}
    };
}

mod changes;
mod connections;
mod mysql;
mod nested;
mod postgres;
mod recovery;
mod setup;
mod types;

use std::io::Write;
use std::ops::Deref;
use std::process::Command;
use std::time::Duration;

use cachekit::{Cache, Key, key};
use cachekit_cdc::{Cdc, Error, Problem, Status};
use cachekit_tests::{PATIENCE, eventually, eventually_some};
use tempfile::NamedTempFile;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::support::{Daemon, Database, Service};

const PRODUCTS: &str = "[[table]]\nname = 'products'\nkeys = ['product:{id}']\n";

fn product(id: i64) -> Key {
    key!("product:{id}")
}

/// A service, its database, and a config for following it.
struct Shop {
    service: Service,
    database: Database,
    config: NamedTempFile,
}

impl Deref for Shop {
    type Target = Service;

    fn deref(&self) -> &Service {
        &self.service
    }
}

impl Shop {
    async fn new(database: Database, schema: &str, config: &str) -> Self {
        database.run(schema).await;
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(config.as_bytes()).unwrap();
        Self {
            service: Service::new().await,
            database,
            config: file,
        }
    }

    async fn with_products(database: Database) -> Self {
        let schema = "CREATE TABLE products (id bigint PRIMARY KEY, price int);
            INSERT INTO products VALUES (1, 100), (2, 200), (3, 300)";
        Self::new(database, schema, PRODUCTS).await
    }

    async fn write(&self, sql: &str) {
        self.database.run(sql).await;
    }

    async fn reprice(&self, id: i64) {
        self.write(&format!(
            "UPDATE products SET price = price + 1 WHERE id = {id}"
        ))
        .await;
    }

    /// Checks that a change to one product evicts it and clears nothing.
    async fn evicts_precisely(&self, id: i64) {
        self.fill(&[product(id)]).await;
        self.reprice(id).await;
        self.loses(&[product(id)]).await;
    }

    fn cdc(&self, cache: Cache) -> Cdc {
        let config = cachekit_cdc::Config::load(self.config.path()).unwrap();
        Cdc::new(cache, &self.database.url, config).unwrap()
    }

    async fn problems(&self) -> Vec<Problem> {
        match self
            .cdc(self.cache.clone())
            .run(std::future::pending::<()>())
            .await
        {
            Err(Error::Setup(problems)) => problems,
            other => panic!("{other:?}"),
        }
    }

    async fn follow(&self) -> Follower {
        self.follow_with(self.another_instance()).await
    }

    async fn follow_with(&self, cache: Cache) -> Follower {
        let cdc = self.cdc(cache.clone());
        let (stop, stopped) = oneshot::channel();
        let status = cdc.status();
        let task = tokio::spawn(cdc.run(async { _ = stopped.await }));
        let mut follower = Follower {
            cache,
            status,
            stop,
            task,
        };
        follower.becomes(Status::Following).await;
        self.checkpoint().await;
        follower
    }

    fn cdc_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command.arg("--config").arg(self.config.path());
        command.env("DATABASE_URL", &self.database.url);
        command
    }

    async fn daemon(&self) -> Daemon {
        let daemon = Daemon::start(self.cdc_command(&["cdc"]));
        daemon.logs("Following").await;
        self.checkpoint().await;
        daemon
    }

    /// Waits for a stored checkpoint, which there is only once no more clears are due.
    async fn checkpoint(&self) -> String {
        let key = key!("cachekit-cdc:{name}", name = self.cache.namespace());
        eventually_some("a checkpoint", || self.cache.get(key.clone())).await
    }

    /// Commits after `stall`, which must leave a session in `waiting` until `release`. Checks that
    /// the change is evicted then, and no sooner.
    async fn evicts_only_once_visible(&self, stall: &str, waiting: &str, release: &str) {
        let follower = self.follow().await;
        self.fill(&[product(1)]).await;
        let database = self.database.clone();
        let commit = format!("{stall}; UPDATE products SET price = 0 WHERE id = 1");
        let writer = tokio::spawn(async move { database.run(&commit).await });
        eventually("the commit waits", || async {
            self.database.count(waiting).await == 1
        })
        .await;
        eventually("the follower has the change", || async {
            follower.lag() > Duration::from_millis(500) || !self.holds(&product(1)).await
        })
        .await;
        assert_eq!(self.database.count("products WHERE price = 0").await, 0);
        assert!(
            self.holds(&product(1)).await,
            "a reader could have put the old row back"
        );

        self.write(release).await;
        writer.await.unwrap();
        self.loses(&[product(1)]).await;
    }

    /// Changes the schema, and waits until the follower has cleared and taken the new one in.
    async fn migrate(&self, sql: &str) {
        let fingerprint = || async { self.checkpoint().await.split(' ').nth(1).map(str::to_owned) };
        let before = fingerprint().await;
        self.fill(&[]).await;
        self.write(sql).await;
        self.is_cleared().await;
        eventually("a new fingerprint", || async {
            fingerprint().await != before
        })
        .await;
    }
}

struct Follower {
    cache: Cache,
    status: watch::Receiver<Status>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

impl Follower {
    async fn becomes(&mut self, wanted: Status) {
        let waiting =
            tokio::time::timeout(PATIENCE, self.status.wait_for(|status| *status == wanted));
        if waiting
            .await
            .unwrap_or_else(|_| panic!("it never became {wanted:?}"))
            .is_err()
        {
            panic!("it stopped: {:?}", (&mut self.task).await);
        }
    }

    fn lag(&self) -> Duration {
        self.cache.stats().cdc_lag.unwrap_or_default()
    }

    async fn stop(self) {
        drop(self.stop);
        self.task.await.unwrap().unwrap();
    }
}
