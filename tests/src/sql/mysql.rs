//! One MariaDB or MySQL server.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, MySqlPool, Row};
use tokio::sync::OnceCell;

use super::release::programs_of;
use super::template::create_data_directory;
use super::{owned, unused_database_name};
use crate::host::{Process, Server, require_program};

/// Small files, so that a data directory is quick to copy. Each server skips the `loose` option
/// that is the other's.
const STORAGE: [&str; 4] = [
    "--loose-innodb-log-file-size=8M",
    "--loose-innodb-redo-log-capacity=8M",
    "--innodb-buffer-pool-size=64M",
    "--innodb-flush-log-at-trx-commit=2",
];

const MYSQL_SETTINGS: [&str; 3] = [
    "--mysqlx=OFF",
    "--gtid-mode=ON",
    "--enforce-gtid-consistency=ON",
];

const SETTINGS: [&str; 8] = [
    "--bind-address=127.0.0.1",
    "--socket=socket",
    "--skip-name-resolve",
    "--max-connections=300",
    "--character-set-server=utf8mb4",
    "--server-id=1",
    "--log-bin=binlog",
    "--binlog-format=ROW",
];

/// A private MariaDB or MySQL server with a row-format binlog. Its user `root` has no password.
#[derive(Debug)]
pub struct MySql {
    server: Server,
    program: PathBuf,
    arguments: Vec<String>,
}

impl MySql {
    /// Starts MariaDB.
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts MariaDB with more arguments: `["--binlog-row-metadata=FULL"]`.
    pub async fn start_with(arguments: &[&str]) -> Self {
        Self::start_from(require_program("mariadbd"), owned(arguments)).await
    }

    /// Starts MySQL `"8.4"` or `"9.6"`, with GTIDs. Only a test that is marked `#[ignore]` may.
    pub async fn start_release(version: &str, arguments: &[&str]) -> Self {
        let program = programs_of(&format!("mysql-{version}")).join("mysqld");
        Self::start_from(program, owned(&[&MYSQL_SETTINGS, arguments].concat())).await
    }

    async fn start_from(program: PathBuf, arguments: Vec<String>) -> Self {
        let mysql = Self {
            server: Server::new(Signal::SIGKILL),
            program,
            arguments,
        };
        let mut install;
        if mysql.is_mariadb() {
            install = mysql.tool(&require_program("mariadb-install-db"));
            install.args(["--auth-root-authentication-method=normal", "--skip-test-db"]);
        } else {
            // Its own root may log in only through the socket.
            let root = "CREATE USER root@'127.0.0.1';\n\
                GRANT ALL ON *.* TO root@'127.0.0.1' WITH GRANT OPTION;\n";
            let script = mysql.server.directory().join("root.sql");
            std::fs::write(&script, root).expect("the file is written");
            install = mysql.tool(&mysql.program);
            install.args(["--initialize-insecure", "--init-file"]);
            install.arg(script);
        }
        let data = mysql.server.directory().join("data");
        create_data_directory(&data, &mysql.program, install).await;
        // Without the template's copy of this file, each MySQL makes a `server_uuid` of its own.
        let _ = std::fs::remove_file(data.join("auto.cnf"));
        Box::pin(mysql.restart()).await;
        mysql.execute("CREATE DATABASE test").await;
        mysql
    }

    /// One server for all tests of this process that need only a
    /// [`fresh_database`](Self::fresh_database), and leave the server itself alone.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<MySql> = OnceCell::const_new();
        SHARED.get_or_init(Self::start).await
    }

    /// Its port on 127.0.0.1, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.server.port()
    }

    /// The URL of the database `test`, which starts empty.
    pub fn url(&self) -> String {
        self.url_of("test")
    }

    /// The URL of a database on this server.
    pub fn url_of(&self, database: &str) -> String {
        format!("mysql://root@127.0.0.1:{}/{database}", self.port())
    }

    /// Creates an empty database and returns its URL.
    pub async fn fresh_database(&self) -> String {
        let name = unused_database_name();
        self.execute(&format!("CREATE DATABASE {name}")).await;
        self.url_of(&name)
    }

    /// A pool on a [`fresh_database`](Self::fresh_database).
    pub async fn fresh_pool(&self) -> MySqlPool {
        let url = self.fresh_database().await;
        MySqlPool::connect(&url)
            .await
            .expect("the server accepts a connection")
    }

    /// Runs statements as `root`, in the database `mysql`.
    pub async fn execute(&self, sql: &str) {
        let mut connection = self
            .connect()
            .await
            .expect("the server accepts a connection");
        let done = sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut connection)
            .await;
        done.unwrap_or_else(|error| panic!("{sql} failed: {error}"));
        let _ = connection.close().await;
    }

    /// Replicates what `primary`, which needs another `--server-id`, commits from now on.
    pub async fn replicate_from(&self, primary: &Self) {
        let (status, change, source) = match self.is_mariadb() {
            true => ("SHOW MASTER STATUS", "MASTER", "MASTER"),
            false => ("SHOW BINARY LOG STATUS", "REPLICATION SOURCE", "SOURCE"),
        };
        let mut connection = primary.connect().await.expect("the primary is up");
        let status = sqlx::raw_sql(status).fetch_one(&mut connection).await;
        let status = status.expect("the primary has a binlog");
        let (file, offset): (String, u64) = (status.get(0), status.get(1));
        self.execute(&format!(
            "CHANGE {change} TO {source}_HOST = '127.0.0.1', {source}_PORT = {port}, \
             {source}_USER = 'root', {source}_LOG_FILE = '{file}', {source}_LOG_POS = {offset}; \
             START REPLICA",
            port = primary.port(),
        ))
        .await;
    }

    /// Kills the server as `kill -9` does.
    pub fn kill(&self) {
        self.server.kill();
    }

    /// Shuts the server down cleanly.
    pub async fn stop(&self) {
        self.server.stop(Signal::SIGTERM).await;
    }

    /// Stops the server where it is, with its connections open.
    pub fn freeze(&self) {
        self.server.with_process(Process::freeze);
    }

    /// Lets a frozen server go on.
    pub fn thaw(&self) {
        self.server.with_process(Process::thaw);
    }

    /// Kills the server if it is running, and starts it on the same data.
    pub async fn restart(&self) {
        let mut command = self.tool(&self.program);
        command
            .arg(format!("--port={}", self.port()))
            .args(SETTINGS)
            .args(&self.arguments);
        self.server
            .run(command, || async { self.connect().await.is_ok() })
            .await;
    }

    /// What the server has logged.
    pub fn log(&self) -> String {
        self.server.log()
    }

    fn is_mariadb(&self) -> bool {
        self.program.ends_with("mariadbd")
    }

    async fn connect(&self) -> sqlx::Result<MySqlConnection> {
        MySqlConnection::connect(&self.url_of("mysql")).await
    }

    fn tool(&self, program: &Path) -> Command {
        let directory = self.server.directory().display();
        let mut command = Command::new(program);
        command.arg("--no-defaults").args(STORAGE);
        // A starting server deletes the temporary tables that it finds, even another server's.
        command.args([
            format!("--datadir={directory}/data"),
            format!("--tmpdir={directory}"),
        ]);
        if nix::unistd::geteuid().is_root() {
            command.arg("--user=root");
        }
        command
    }
}
