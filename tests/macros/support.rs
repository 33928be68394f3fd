//! Gives each test a cache of its own, and counts the bodies that run.

use std::cell::Cell;
use std::sync::OnceLock;

use cachekit::{Cache, EntryState, Key};
use serde::{Deserialize, Serialize};
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level};

tokio::task_local! {
    static RUNS: Cell<u32>;
}

/// Runs `test` with a fresh default cache and a fresh count.
pub async fn isolated(test: impl Future<Output = ()>) {
    Cache::memory().scope(RUNS.scope(Cell::new(0), test)).await;
}

/// Counts a run of a body and returns its number, from 1. A hit repeats an earlier number.
pub fn run() -> u32 {
    RUNS.with(|runs| runs.update(|count| count + 1));
    runs()
}

pub fn runs() -> u32 {
    RUNS.with(Cell::get)
}

/// Whether the default cache holds a value under the key with this text.
pub async fn is_cached(key: &str) -> bool {
    state(key).await == EntryState::Value
}

pub async fn state(key: &str) -> EntryState {
    let key = Key::parse(key).unwrap();
    Cache::installed().inspect(&key).await.unwrap().state
}

/// What the default cache evicts during `write`, sorted. A tag has `#` before it.
pub async fn evicted_by(write: impl Future) -> Vec<String> {
    let recording = Cache::installed().record();
    write.await;
    let mut evicted = recording.evictions();
    evicted.sort();
    evicted
}

/// The warnings that are logged during `test`, one to a line.
pub async fn warnings(test: impl Future<Output = ()>) -> String {
    // With a single subscriber, tracing lets other tests' threads switch its events off.
    static SECOND: OnceLock<Dispatch> = OnceLock::new();
    SECOND.get_or_init(|| Dispatch::new(NoSubscriber::new()));
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::WARN);
    let subscriber = subscriber.with_writer(log.reopen().unwrap()).finish();
    test.with_subscriber(subscriber).await;
    std::fs::read_to_string(log).unwrap()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Product {
    pub id: i64,
    pub version: i64,
}

/// An error with none of the traits of a value.
#[derive(Debug, PartialEq)]
pub struct Failure;
