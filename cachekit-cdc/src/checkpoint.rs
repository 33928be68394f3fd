//! How far the log has been evicted. This is a stored format: docs/cdc.md describes it.
//!
//! A checkpoint is an entry in the namespace whose evictions it records. Whatever loses it (a flush, a
//! failover, a clear) can only cause one more clear, and the database needs no table for it.

use std::fmt;
use std::time::{Duration, SystemTime};

use cachekit::{Cache, Key, key};

use crate::batch::eviction;
use crate::error::Error;

const FORMAT: &str = "1";

/// After a longer stop than this, CDC starts with a clear.
const TTL: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    /// The server, schema and config under which `position` was reached.
    pub fingerprint: u64,
    /// In the source's own notation.
    pub position: String,
}

impl Checkpoint {
    fn parse(text: &str) -> Option<Self> {
        let (FORMAT, rest) = text.split_once(' ')? else {
            return None;
        };
        let (fingerprint, position) = rest.split_once(' ')?;
        Some(Self {
            fingerprint: u64::from_str_radix(fingerprint, 16).ok()?,
            position: position.to_owned(),
        })
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{FORMAT} {:016x} {}", self.fingerprint, self.position)
    }
}

/// The stored checkpoint, and this process's own, which outlives a restart of Redis.
pub(crate) struct Checkpoints {
    cache: Cache,
    key: Key,
    own: Option<Checkpoint>,
}

impl Checkpoints {
    pub fn new(cache: Cache, name: &str) -> Self {
        let key = key!("cachekit-cdc:{name}");
        let own = None;
        Self { cache, key, own }
    }

    pub async fn stored(&self) -> Option<Checkpoint> {
        Checkpoint::parse(&self.cache.get::<String>(self.key.clone()).await?)
    }

    /// The positions reached under `fingerprint`, the likeliest to be current first.
    pub async fn positions(&self, fingerprint: u64) -> Vec<String> {
        let stored = self.stored().await;
        (stored.into_iter().chain(self.own.clone()))
            .filter(|checkpoint| checkpoint.fingerprint == fingerprint)
            .map(|checkpoint| checkpoint.position)
            .collect()
    }

    /// A failure leaves an older checkpoint or none, and either is safe.
    pub async fn store(&mut self, checkpoint: Checkpoint) {
        // Around an outage the cache would evict the older checkpoint instead of replacing it.
        if self.cache.stats().trusted {
            let entry = self.cache.entry::<String>(self.key.clone()).ttl(TTL);
            let text = checkpoint.to_string();
            let _ = entry.put_if_newer(&text, SystemTime::now()).await;
        }
        self.own = Some(checkpoint);
    }

    pub async fn forget(&mut self) -> Result<(), Error> {
        self.own = None;
        let stored = eviction().key(self.key.clone());
        Ok(self.cache.try_evict([stored]).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_text_never_changes_and_other_formats_read_as_none() {
        let text = "1 00000000000000ff 0/16B3748";
        let checkpoint = Checkpoint {
            fingerprint: 255,
            position: "0/16B3748".into(),
        };
        assert_eq!(checkpoint.to_string(), text);
        assert_eq!(Checkpoint::parse(text), Some(checkpoint));
        assert_eq!(Checkpoint::parse("2 00000000000000ff 0/16B3748"), None);
    }
}
