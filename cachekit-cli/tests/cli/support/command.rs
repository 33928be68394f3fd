//! Runs the `cachekit` binary.

use std::process::Command;

use cachekit_tests::host::Process;
use cachekit_tests::{eventually, eventually_some};
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::NamedTempFile;

/// The command, with nothing inherited from the environment.
pub fn cachekit(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cachekit"));
    command.env_clear().args(arguments);
    command
}

#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub async fn finish(mut command: Command) -> Finished {
    let stdout = NamedTempFile::new().unwrap();
    command.stdout(stdout.reopen().unwrap());
    let mut running = Daemon::start(command);
    Finished {
        code: running.exit_code().await,
        stdout: std::fs::read_to_string(stdout).unwrap(),
        stderr: running.log(),
    }
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded()).unwrap()
    }

    #[track_caller]
    pub fn failed_with(self, code: i32, words: &str) -> String {
        assert!(self.code == code && self.stderr.contains(words), "{self:?}");
        self.stderr
    }
}

/// A command that keeps running. Dropping it is a `kill -9`.
pub struct Daemon {
    process: Process,
    log: NamedTempFile,
}

impl Daemon {
    pub fn start(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let process = Process::spawn(command.stderr(log.reopen().unwrap()));
        Self { process, log }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub async fn logs(&self, words: &str) {
        eventually(words, || async { self.log().contains(words) }).await;
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub async fn terminate(mut self) {
        self.process.signal(Signal::SIGTERM);
        assert_eq!(self.exit_code().await, 0);
    }

    async fn exit_code(&mut self) -> i32 {
        let ended = || std::future::ready(self.process.exit_status());
        let status = eventually_some("it exits", ended).await;
        status.code().expect("no signal ended it")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}
