//! One Redis server.

use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, InfoDict, RedisResult};

use crate::PATIENCE;
use crate::host::{Process, Server, require_program};

/// The settings of a [`Redis`] that has not started yet.
#[derive(Clone, Debug, Default)]
pub struct RedisBuilder {
    program: Option<PathBuf>,
    arguments: Vec<String>,
    password: Option<String>,
}

impl RedisBuilder {
    /// Adds to the server's command line: `["--maxmemory", "2mb"]`.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Runs this program instead of the system's `redis-server`.
    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = Some(program.into());
        self
    }

    /// Requires a password, of letters and digits, of the default user. URLs include it.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self.args(["--requirepass", password, "--masterauth", password])
    }

    /// Starts the server and waits until it answers.
    pub async fn start(self) -> Redis {
        let redis = Redis {
            server: Server::new(Signal::SIGKILL),
            settings: self,
        };
        redis.restart().await;
        redis
    }
}

/// A private Redis server. It writes a snapshot only when told to.
#[derive(Debug)]
pub struct Redis {
    server: Server,
    settings: RedisBuilder,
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
        format!("redis://{}127.0.0.1:{}", self.credentials(), self.port())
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
        self.try_query::<InfoDict>(&["INFO", "everything"])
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
        self.server.run(self.command(), answers).await;
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        self.server.log()
    }

    fn command(&self) -> Command {
        let program = self.settings.program.clone();
        let mut command = Command::new(program.unwrap_or_else(|| require_program("redis-server")));
        command
            .args(["--bind", "127.0.0.1", "--port", &self.port().to_string()])
            .args([
                "--save",
                "",
                "--repl-diskless-sync-delay",
                "0",
                "--unixsocket",
            ])
            .arg(self.socket_path())
            .args(&self.settings.arguments);
        command
    }

    fn credentials(&self) -> String {
        let password = self.settings.password.as_ref();
        password
            .map(|password| format!(":{password}@"))
            .unwrap_or_default()
    }

    async fn try_connection(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        Client::open(self.unix_url())?
            .get_multiplexed_async_connection_with_config(&config)
            .await
    }
}
