//! A connection pooler in front of a Postgres server.

use std::process::Command;

use nix::sys::signal::Signal;
use sqlx::{Connection, PgConnection};

use super::Postgres;
use super::postgres::run_as_ordinary_user;
use crate::host::{Server, require_program};

/// PgBouncer in transaction mode. It gives each transaction the server connection that has been
/// idle for longest, so a client that relies on staying on one fails at once.
#[derive(Debug)]
pub struct PgBouncer(Server);

impl Postgres {
    /// Starts a pooler for every database of this server.
    pub async fn pooler(&self) -> PgBouncer {
        let pooler = PgBouncer(Server::new(Signal::SIGKILL));
        let settings = format!(
            "[databases]\n\
             * = host=127.0.0.1 port={server} user=postgres\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {port}\n\
             unix_socket_dir =\n\
             auth_type = any\n\
             pool_mode = transaction\n\
             server_round_robin = 1\n\
             ignore_startup_parameters = extra_float_digits\n",
            server = self.port(),
            port = pooler.0.port(),
        );
        let directory = pooler.0.directory();
        std::fs::write(directory.join("pgbouncer.ini"), settings).expect("the file is written");
        let mut command = Command::new(require_program("pgbouncer"));
        run_as_ordinary_user(command.arg("pgbouncer.ini"), directory);
        let url = pooler.reroute(&self.url());
        let answers = || async { PgConnection::connect(&url).await.is_ok() };
        pooler.0.run(command, answers).await;
        pooler
    }
}

impl PgBouncer {
    /// The server's `url`, changed to reach the same database through this pooler.
    pub fn reroute(&self, url: &str) -> String {
        let (_, database) = url.rsplit_once('/').expect("the URL names a database");
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.0.port())
    }
}
