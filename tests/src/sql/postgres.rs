//! One Postgres server.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::{User, geteuid};
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool};
use tokio::sync::OnceCell;

use super::release::programs_of;
use super::template::create_data_directory;
use super::{owned, unused_database_name};
use crate::host::{Server, require_program};

const SETTINGS: [&str; 9] = [
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "wal_level=logical",
    "max_connections=300",
    "max_replication_slots=64",
    "max_wal_senders=64",
    "shared_buffers=64MB",
    "fsync=off",
    "full_page_writes=off",
];

/// A private Postgres server with `wal_level=logical`. Its superuser is `postgres`, and no user
/// needs a password.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
    pub(super) programs: PathBuf,
    settings: Vec<String>,
}

impl Postgres {
    /// Starts a server.
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts a server with more settings: `["wal_level=replica"]`.
    pub async fn start_with(settings: &[&str]) -> Self {
        Self::start_from(system_programs(), settings).await
    }

    /// Starts Postgres `"13"` or `"18"`. Only a test that is marked `#[ignore]` may.
    pub async fn start_release(version: &str, settings: &[&str]) -> Self {
        Self::start_from(programs_of(&format!("postgres-{version}")), settings).await
    }

    async fn start_from(programs: PathBuf, settings: &[&str]) -> Self {
        let postgres = Self::without_data(programs, owned(settings));
        let mut initdb = postgres.tool("initdb");
        initdb.args([
            "--username=postgres",
            "--auth=trust",
            "--encoding=UTF8",
            "--locale=C",
        ]);
        initdb.args(["--no-sync", "data"]);
        let program = postgres.programs.join("postgres");
        create_data_directory(&postgres.data(), &program, initdb).await;
        postgres.restart().await;
        postgres
    }

    /// One server for all tests of this process that need only a
    /// [`fresh_database`](Self::fresh_database), and leave the server itself alone.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Postgres> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }

    /// The path of one of Postgres's programs, such as `pgbench`.
    pub fn program(name: &str) -> PathBuf {
        system_programs().join(name)
    }

    /// Its port on 127.0.0.1, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// The URL of the database `postgres`.
    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    /// The URL of a database on this server.
    pub fn url_of(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port())
    }

    /// Creates an empty database and returns its URL.
    pub async fn fresh_database(&self) -> String {
        let name = unused_database_name();
        self.execute(&format!("CREATE DATABASE {name}")).await;
        self.url_of(&name)
    }

    /// A pool on a [`fresh_database`](Self::fresh_database).
    pub async fn fresh_pool(&self) -> PgPool {
        PgPool::connect(&self.fresh_database().await)
            .await
            .expect("Postgres accepts a connection")
    }

    /// Runs statements in the database `postgres`.
    pub async fn execute(&self, sql: &str) {
        let mut connection = self.connection().await;
        let done = sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut connection)
            .await;
        done.unwrap_or_else(|error| panic!("{sql} failed: {error}"));
        let _ = connection.close().await;
    }

    /// A new connection to the database `postgres`.
    pub async fn connection(&self) -> PgConnection {
        PgConnection::connect(&self.url())
            .await
            .expect("Postgres accepts a connection")
    }

    /// Ends the server as a crash does: with no checkpoint, so that its next start recovers.
    pub fn kill(&self) {
        self.server.kill();
    }

    /// Shuts the server down cleanly.
    pub async fn stop(&self) {
        self.server.stop(Signal::SIGINT).await;
    }

    /// Kills the server if it is running, and starts it on the same data.
    pub async fn restart(&self) {
        let mut command = self.tool("postgres");
        command.args(["-D", "data", "-p", &self.port().to_string()]);
        for setting in SETTINGS
            .into_iter()
            .chain(self.settings.iter().map(String::as_str))
        {
            command.args(["-c", setting]);
        }
        let answers = || async { PgConnection::connect(&self.url()).await.is_ok() };
        self.server.run(command, answers).await;
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        self.server.log()
    }

    pub(super) fn without_data(programs: PathBuf, settings: Vec<String>) -> Self {
        Self {
            // On QUIT Postgres ends its children and frees its shared memory; on KILL it cannot.
            server: Server::new(Signal::SIGQUIT),
            programs,
            settings,
        }
    }

    fn data(&self) -> PathBuf {
        self.server.directory().join("data")
    }

    /// One of this server's own programs, such as `psql`, to be run in its directory.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        run_as_ordinary_user(command.env("LC_ALL", "C"), self.server.directory());
        command
    }
}

fn system_programs() -> PathBuf {
    let initdb = require_program("initdb").canonicalize();
    initdb.expect("initdb exists").with_file_name("")
}

/// Postgres and PgBouncer refuse to run as root, so under root `nobody` gets the directory.
pub(super) fn run_as_ordinary_user(command: &mut Command, directory: &Path) {
    command.current_dir(directory);
    if geteuid().is_root() {
        let nobody = User::from_name("nobody").ok().flatten();
        let nobody = nobody.expect("a user `nobody`");
        let (uid, gid) = (nobody.uid.as_raw(), nobody.gid.as_raw());
        std::os::unix::fs::chown(directory, Some(uid), Some(gid)).expect("root may");
        command.uid(uid).gid(gid);
    }
}
