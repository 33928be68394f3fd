//! What CDC needs from a database. `postgres` and `mysql` each provide it.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use tokio::time::{Instant, timeout};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::batch::Batch;
use crate::checkpoint::{Checkpoint, Checkpoints};
use crate::error::{Error, Problem};
use crate::rule::{Row, Rule};

/// How long one step may stall before the connections are dropped and made again. A database
/// that is shutting down waits for its log's readers, so this must not be long.
pub(crate) const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// One connection to a database, for everything but the log itself.
pub(crate) trait Source: Sized {
    /// A parsed URL.
    type Address;
    type Log<'a>: Log;

    /// `name` tells apart the caches that follow one database.
    async fn connect(address: &Self::Address, name: &str) -> Result<Self, Error>;

    /// Differs between any two servers that one URL may lead to.
    async fn server_id(&mut self) -> Result<String, Error>;

    /// Undoes any harm that an earlier run's setup does to the application's own writes.
    async fn repair(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Checks the server, the privileges and the tables, and changes nothing.
    async fn check(&mut self, rules: &[Rule]) -> Result<Vec<Problem>, Error>;

    /// Any one row of the rule's table, as the log would give it.
    async fn sample(&mut self, rule: &Rule) -> Result<Option<Row>, Error>;

    /// Takes the lock that only one copy can hold, until the connection closes.
    async fn try_lock(&mut self) -> Result<bool, Error>;

    /// Starts to read from one of `checkpoints`, or from the present if none still holds.
    async fn open<'a>(
        self,
        rules: &'a [Rule],
        checkpoints: &mut Checkpoints,
    ) -> Result<Self::Log<'a>, Error>;

    async fn close(self);

    /// Drops whatever `open` created in the database, and describes each thing.
    async fn remove(_address: &Self::Address, _name: &str) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }
}

/// Fails if the check finds a problem.
pub(crate) async fn require_ready(source: &mut impl Source, rules: &[Rule]) -> Result<(), Error> {
    Error::unless_empty(with_timeout(source.check(rules)).await?)
}

/// Bounds one exchange with the database.
pub(crate) async fn with_timeout<T>(
    exchange: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let answer = timeout(STEP_TIMEOUT, exchange).await;
    answer.map_err(|_| Error::unavailable("it did not answer in time"))?
}

/// A database's log of committed changes, being read.
pub(crate) trait Log {
    type Event;

    /// Whether reading began at a checkpoint, so that no change has been missed.
    fn resumed(&self) -> bool;

    /// Whether other connections can see every change that was skipped by not resuming.
    async fn skipped_are_visible(&mut self) -> Result<bool, Error>;

    /// Waits for the next event. Nothing is lost if the future is dropped.
    async fn receive(&mut self) -> Result<Self::Event, Error>;

    async fn decode(&mut self, event: Self::Event, batch: &mut Batch) -> Result<(), Error>;

    /// Whether the transaction that was last decoded may have more changes.
    fn is_inside_transaction(&self) -> bool;

    /// Whether other connections can see every change decoded so far.
    async fn decoded_are_visible(&mut self) -> Result<bool, Error>;

    /// Looks for changes that the log does not show, such as those to the schema.
    async fn review(&mut self) -> Result<Review, Error>;

    /// The place after the last transaction that has been decoded in full.
    fn checkpoint(&self) -> Checkpoint;

    /// Tells the server that it need not keep what precedes [`checkpoint`](Self::checkpoint).
    async fn acknowledge(&mut self) -> Result<(), Error>;

    async fn close(self);
}

pub(crate) enum Review {
    Unchanged,
    /// The log must be opened again.
    Changed,
    /// This table's changes do not reach the log.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    Unpublished(String),
}

/// The name of the slot, publication or lock: short, plain, and unique on its server.
pub(crate) fn object_name(database: &str, name: &str) -> String {
    let plain = |letter: char| match letter {
        _ if letter.is_ascii_alphanumeric() => letter.to_ascii_lowercase(),
        _ => '_',
    };
    let readable: String = name.chars().take(32).map(plain).collect();
    let hash = xxh3_64(format!("{database}\0{name}").as_bytes());
    format!("cachekit_{readable}_{:08x}", hash >> 32)
}

/// Changes when the schema or the config does. A build that hashes otherwise costs one clear.
pub(crate) fn fingerprint(schema: &impl Hash, rules: &[Rule]) -> u64 {
    let mut hasher = Xxh3::new();
    (schema, rules).hash(&mut hasher);
    hasher.finish()
}

/// Problems that appear after the start do not stop CDC, which clears instead.
pub(crate) fn log_problems(problems: &[Problem]) {
    for Problem { message, fix } in problems {
        tracing::error!(
            problem = message,
            fix,
            "changes may clear the whole namespace until this is fixed"
        );
    }
}

/// The database's clock, so that lag does not depend on this machine's.
pub(crate) struct ServerClock {
    micros: i64,
    read_at: Instant,
}

impl ServerClock {
    /// `micros` is the server's time since 1970, as it has just said.
    pub fn new(micros: i64) -> Self {
        let read_at = Instant::now();
        Self { micros, read_at }
    }

    pub fn since(&self, micros: i64) -> Duration {
        let elapsed = self.read_at.elapsed().as_micros() as i128;
        let age = i128::from(self.micros) + elapsed - i128::from(micros);
        Duration::from_micros(age.try_into().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_names_never_change_and_never_collide() {
        assert_eq!(object_name("shop", "shop"), "cachekit_shop_2e1a3995");
        assert_ne!(object_name("shop", "a-b"), object_name("shop", "a_b"));
        assert_ne!(object_name("one", "shop"), object_name("two", "shop"));
        assert!(object_name("shop", &"é".repeat(500)).len() <= 63);
    }
}
