//! A copy of CDC in a task of its own.

use std::time::Duration;

use cachekit::Cache;
use cachekit_cdc::{Cdc, Error, Status};
use cachekit_tests::{PATIENCE, eventually};
use tempfile::NamedTempFile;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tracing::instrument::WithSubscriber;

pub struct Running {
    pub cache: Cache,
    status: watch::Receiver<Status>,
    stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<Result<(), Error>>,
    log: NamedTempFile,
}

impl Running {
    pub fn start(cdc: Cdc, cache: Cache) -> Self {
        let log = NamedTempFile::new().unwrap();
        let logger = tracing_subscriber::fmt().with_ansi(false);
        let logger = logger.with_writer(log.reopen().unwrap()).finish();
        let (stop, stopped) = oneshot::channel();
        Self {
            cache,
            status: cdc.status(),
            stop: Some(stop),
            task: tokio::spawn(cdc.run(async { _ = stopped.await }).with_subscriber(logger)),
            log,
        }
    }

    pub async fn becomes(&mut self, wanted: Status) {
        let reached = self.status.wait_for(|status| *status == wanted);
        let reached = tokio::time::timeout(PATIENCE, reached).await;
        let reached = reached.unwrap_or_else(|_| panic!("it never became {wanted:?}"));
        if reached.map(drop).is_err() {
            panic!("it stopped: {:?}", (&mut self.task).await);
        }
    }

    pub fn lag(&self) -> Duration {
        self.cache.stats().cdc_lag.unwrap_or_default()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    pub async fn logs(&self, words: &str) {
        eventually(words, || async { self.log().contains(words) }).await;
    }

    /// Waits for it to give up at the start.
    pub async fn error(&mut self) -> Error {
        let ended = tokio::time::timeout(PATIENCE, &mut self.task).await;
        ended.expect("it gives up").unwrap().unwrap_err()
    }

    pub async fn stop(mut self) {
        self.stop.take();
        (&mut self.task).await.unwrap().unwrap();
    }

    /// Ends it with no chance to store its position.
    pub fn kill(self) {
        self.task.abort();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}
