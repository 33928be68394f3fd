//! One Redis server.

use std::path::PathBuf;

use nix::sys::signal::Signal;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, InfoDict, RedisResult};

use super::RedisBuilder;
use crate::PATIENCE;
use crate::host::{Process, Server};

/// A private Redis server. It writes a snapshot only when told to.
#[derive(Debug)]
pub struct Redis {
    server: Server,
    pub(super) settings: RedisBuilder,
}

impl Redis {
    /// Starts the system's `redis-server`.
    pub async fn start() -> Self {
        Self::builder().start().await
    }

    /// Starts it with more arguments: `["--maxmemory", "2mb"]`.
    pub async fn start_with(arguments: &[&str]) -> Self {
        Self::builder()
            .args(arguments.iter().copied())
            .start()
            .await
    }

    /// For any other settings.
    pub fn builder() -> RedisBuilder {
        RedisBuilder::default()
    }

    /// Its port on 127.0.0.1, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// `redis://127.0.0.1:port`.
    pub fn url(&self) -> String {
        self.settings.url("", [self])
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    /// The Unix socket on which it also listens.
    pub fn socket_path(&self) -> PathBuf {
        self.server.directory().join("socket")
    }

    /// `redis+unix:///path`.
    pub fn unix_url(&self) -> String {
        let password = self.settings.password.as_ref();
        let query = password
            .map(|password| format!("?pass={password}"))
            .unwrap_or_default();
        format!("redis+unix://{}{query}", self.socket_path().display())
    }

    /// A new connection as the default user.
    pub async fn connection(&self) -> MultiplexedConnection {
        self.try_connection()
            .await
            .expect("Redis accepts a connection")
    }

    /// Runs one command on a new connection: `redis.query::<u64>(&["DBSIZE"])`.
    pub async fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        let reply = self.try_query(command).await;
        reply.unwrap_or_else(|error| panic!("{command:?} failed: {error}"))
    }

    /// [`query`](Self::query), ignoring the reply.
    pub async fn run(&self, command: &[&str]) {
        self.query::<redis::Value>(command).await;
    }

    /// [`query`](Self::query) for a command that may fail.
    pub async fn try_query<T: FromRedisValue>(&self, command: &[&str]) -> RedisResult<T> {
        let mut connection = self.try_connection().await?;
        redis::Cmd::new()
            .arg(command)
            .query_async(&mut connection)
            .await
    }

    /// One field of `INFO`, if the server answers and has it.
    pub async fn info<T: FromRedisValue>(&self, field: &str) -> Option<T> {
        self.try_query::<InfoDict>(&["INFO", "all"])
            .await
            .ok()?
            .get(field)
    }

    /// Kills the server as `kill -9` does.
    pub fn kill(&self) {
        self.server.kill();
    }

    /// Whether it has not been killed since it last started.
    pub fn is_running(&self) -> bool {
        self.server.is_running()
    }

    /// Stops the server where it is, with its connections open.
    pub fn freeze(&self) {
        self.server.with_process(Process::freeze);
    }

    /// Lets a frozen server go on.
    pub fn thaw(&self) {
        self.server.with_process(Process::thaw);
    }

    /// Saves the data for [`restart_from_snapshot`](Self::restart_from_snapshot).
    pub async fn snapshot(&self) {
        self.run(&["SAVE"]).await;
    }

    /// Kills the server if it is running, and starts it empty.
    pub async fn restart(&self) {
        self.kill();
        let _ = std::fs::remove_file(self.server.directory().join("dump.rdb"));
        self.restart_from_snapshot().await;
    }

    /// Kills the server if it is running, and starts it with the data of its last snapshot.
    pub async fn restart_from_snapshot(&self) {
        let answers = || async { self.try_query::<String>(&["PING"]).await.is_ok() };
        let command = self.settings.command(self.port(), &self.socket_path());
        self.server.run(command, answers).await;
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        self.server.log()
    }

    pub(super) async fn launch(settings: RedisBuilder) -> Self {
        let server = Server::new(Signal::SIGKILL);
        let redis = Self { server, settings };
        redis.restart().await;
        redis
    }

    /// Over the Unix socket, which works whatever the port requires.
    async fn try_connection(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        Client::open(self.unix_url())?
            .get_multiplexed_async_connection_with_config(&config)
            .await
    }
}
