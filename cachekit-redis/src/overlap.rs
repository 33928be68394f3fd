//! Makes up for writes that went to a primary which Sentinel had already replaced.
//!
//! Until an instance hears of a failover, its evictions land on the old primary, while others
//! fill the new one. Nothing says which were lost, so on arriving it clears each namespace that
//! it had written to. The failover has just made them cold in any case.

use bytes::Bytes;
use cachekit::backend::{Action, BackendError, Step};
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::error::explain;
use crate::link::Link;

const STEPS_PER_CALL: usize = 500;

/// The namespaces that have been written to, each with the era in which it last was.
#[derive(Default)]
pub(crate) struct Overlap(Mutex<HashMap<Vec<u8>, u64>>);

impl Overlap {
    pub fn is_possible(&self) -> bool {
        !self.0.lock().is_empty()
    }

    pub fn note(&self, steps: &[&Step], era: u64) {
        let writes = steps.iter().filter(|step| {
            use Action::{Evict, Fence, Put};
            matches!(step.action, Fence { .. } | Evict { .. } | Put { .. })
        });
        let mut written = self.0.lock();
        for namespace in writes.filter_map(|step| namespace_of(&step.key)) {
            match written.get_mut(namespace) {
                Some(last) => *last = era,
                None => drop(written.insert(namespace.to_vec(), era)),
            }
        }
    }

    /// To be called before `link` serves anything else.
    pub async fn make_up(&self, link: &Link) -> Result<(), BackendError> {
        let era = link.era();
        let clears: Vec<_> = {
            let written = self.0.lock();
            let elsewhere = written.iter().filter(|(_, last)| **last != era);
            elsewhere.map(|(namespace, _)| clear(namespace)).collect()
        };
        for clears in Vec::from_iter(&clears).chunks(STEPS_PER_CALL) {
            let cleared = link.apply(clears).await;
            cleared.map_err(|error| explain(&link.address, &error))?;
        }
        self.0.lock().retain(|_, last| *last == era);
        Ok(())
    }
}

/// Every key is `<namespace>:…`, and a namespace's stamp is `<namespace>:#`.
fn namespace_of(key: &[u8]) -> Option<&[u8]> {
    Some(&key[..key.iter().position(|byte| *byte == b':')?])
}

fn clear(namespace: &[u8]) -> Step {
    Step {
        key: Bytes::from([namespace, b":#"].concat()),
        action: Action::Evict {
            writer: None,
            floor: None,
            write_through: None,
        },
    }
}
