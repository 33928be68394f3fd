//! How a Redis server is started, and the URLs that follow from it.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Certificates, Redis};
use crate::host::require_program;

/// The settings of a [`Redis`], or of each server of a [`Sentinel`](super::Sentinel) or
/// [`Cluster`](super::Cluster).
#[derive(Clone, Debug, Default)]
pub struct RedisBuilder {
    program: Option<PathBuf>,
    arguments: Vec<String>,
    pub(super) password: Option<String>,
    tls: Option<Tls>,
    sentinel_config: Option<String>,
}

#[derive(Clone, Debug)]
struct Tls {
    certificates: Certificates,
    mutual: bool,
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

    /// Speaks only TLS on the port. URLs begin with `rediss`.
    pub fn tls(mut self, certificates: &Certificates) -> Self {
        self.tls = Some(Tls {
            certificates: certificates.clone(),
            mutual: false,
        });
        self
    }

    /// [`tls`](Self::tls), and requires a client certificate.
    pub fn mutual_tls(mut self, certificates: &Certificates) -> Self {
        self.tls = Some(Tls {
            certificates: certificates.clone(),
            mutual: true,
        });
        self
    }

    /// Starts the server and waits until it answers.
    pub async fn start(self) -> Redis {
        Redis::launch(self).await
    }

    /// A sentinel of the same release and TLS settings. It needs no password.
    pub(super) fn sentinel(&self, config: String) -> Self {
        Self {
            program: self.program.clone(),
            tls: self.tls.clone(),
            sentinel_config: Some(config),
            ..Self::default()
        }
    }

    /// `topology` is the scheme's suffix, such as `+cluster`.
    pub(super) fn url<'a>(
        &self,
        topology: &str,
        servers: impl IntoIterator<Item = &'a Redis>,
    ) -> String {
        let scheme = if self.tls.is_some() {
            "rediss"
        } else {
            "redis"
        };
        let credentials = self
            .password
            .as_ref()
            .map(|password| format!(":{password}@"));
        let hosts: Vec<_> = servers.into_iter().map(Redis::address).collect();
        format!(
            "{scheme}{topology}://{}{}",
            credentials.unwrap_or_default(),
            hosts.join(",")
        )
    }

    pub(super) fn command(&self, port: u16, socket: &Path) -> Command {
        let program = self
            .program
            .clone()
            .unwrap_or_else(|| require_program("redis-server"));
        let mut command = Command::new(program);
        if let Some(config) = &self.sentinel_config {
            // A sentinel keeps its state in this file, so a restart must find it as it was left.
            let file = socket.with_file_name("sentinel.conf");
            if !file.exists() {
                std::fs::write(&file, config).expect("the directory is ours");
            }
            command.arg(file).arg("--sentinel");
        } else {
            command.args(["--save", "", "--repl-diskless-sync-delay", "0"]);
        }
        command
            .args(["--bind", "127.0.0.1", "--unixsocket"])
            .arg(socket);
        match &self.tls {
            None => command.args(["--port", &port.to_string()]),
            Some(Tls {
                certificates,
                mutual,
            }) => command
                .args(["--port", "0", "--tls-port", &port.to_string()])
                .args(["--tls-replication", "yes", "--tls-cluster", "yes"])
                .args(["--tls-auth-clients", if *mutual { "yes" } else { "no" }])
                .args(["--tls-ca-cert-file".into(), certificates.path("ca.crt")])
                .args(["--tls-cert-file".into(), certificates.path("server.crt")])
                .args(["--tls-key-file".into(), certificates.path("server.key")]),
        };
        command.args(&self.arguments);
        command
    }
}
