//! What all servers share: a port, a directory, a log, and a process that can be replaced.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::{Port, Process, Scratch};
use crate::eventually;

#[derive(Debug)]
pub(crate) struct Server {
    // Dropped in this order: the process lets go of the directory and the port.
    process: Mutex<Option<Process>>,
    scratch: Scratch,
    port: Port,
    fatal: Signal,
}

impl Server {
    pub(crate) fn new(fatal: Signal) -> Self {
        Self {
            process: Mutex::new(None),
            scratch: Scratch::create(),
            port: Port::reserve(),
            fatal,
        }
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.number()
    }

    pub(crate) fn directory(&self) -> &Path {
        self.scratch.path()
    }

    /// Replaces the process with `command`, and waits until it `answers`.
    pub(crate) async fn run<F>(&self, mut command: Command, answers: impl Fn() -> F)
    where
        F: Future<Output = bool>,
    {
        self.kill();
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.log_path());
        let log = log.expect("the log opens");
        command
            .current_dir(self.directory())
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("the log opens"))
            .stderr(log);
        *self.process.lock() = Some(Process::spawn_ended_by(&mut command, self.fatal));
        let name = command.get_program().display().to_string();
        eventually(&format!("{name} answers"), || {
            if let Some(status) = self.with_process(Process::exit_status) {
                panic!("{name} ended with {status}:\n{}", self.log());
            }
            let answer = tokio::time::timeout(Duration::from_secs(5), answers());
            async { answer.await.unwrap_or(false) }
        })
        .await;
    }

    pub(crate) fn kill(&self) {
        self.process.lock().take();
    }

    /// Asks the process to end by `signal`, and waits until it has.
    pub(crate) async fn stop(&self, signal: Signal) {
        self.with_process(|process| process.signal(signal));
        eventually("the server stops", || async {
            self.with_process(Process::exit_status).is_some()
        })
        .await;
        self.kill();
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.lock().is_some()
    }

    pub(crate) fn with_process<T>(&self, action: impl FnOnce(&mut Process) -> T) -> T {
        action(self.process.lock().as_mut().expect("the server is running"))
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.directory().join("log")
    }
}
