//! Makes up for writes that went to a primary which had already been replaced.
//!
//! Until an instance hears of a failover, its evictions land on the old primary, while others
//! fill the new one. Nothing says which were lost, so on hearing of it the instance clears each
//! namespace that it had written to there.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use cachekit::backend::{Action, BackendError, Step};
use parking_lot::Mutex;

use crate::error::Failure;
use crate::server::Server;
use crate::url::Address;

const STEPS_PER_CALL: usize = 500;

/// What has been written to each primary.
pub(crate) struct Overlap {
    written: Mutex<BTreeMap<Address, Written>>,
    keep_warm: bool,
}

#[derive(Clone, Default, PartialEq)]
struct Written {
    namespaces: BTreeSet<Vec<u8>>,
    /// Shows whether another write came while the earlier ones were being made up for.
    count: u64,
}

impl Overlap {
    pub fn new(keep_warm: bool) -> Self {
        let written = Mutex::default();
        Self { written, keep_warm }
    }

    pub fn is_possible(&self) -> bool {
        !self.written.lock().is_empty()
    }

    pub fn note(&self, steps: &[&Step], primary: &Address) {
        let writes = steps.iter().filter(|step| {
            use Action::{Evict, Fence, Put};
            matches!(step.action, Fence { .. } | Evict { .. } | Put { .. })
        });
        let mut namespaces = writes.filter_map(|step| namespace_of(&step.key)).peekable();
        if self.keep_warm || namespaces.peek().is_none() {
            return;
        }
        let mut all = self.written.lock();
        let written = all.entry(primary.clone()).or_default();
        written.count += 1;
        for namespace in namespaces {
            if !written.namespaces.contains(namespace) {
                written.namespaces.insert(namespace.to_vec());
            }
        }
    }

    /// Forgets the primaries that handed their keys over in good order.
    pub fn forget(&self, has_retired: impl Fn(&Address) -> bool) {
        let mut all = self.written.lock();
        all.retain(|primary, _| !has_retired(primary));
    }

    /// Clears, on `server`, what was written to any that is no longer a primary.
    pub async fn make_up(
        &self,
        server: &Server,
        is_primary: impl Fn(&Address) -> bool,
    ) -> Result<(), BackendError> {
        let mut replaced = self.written.lock().clone();
        replaced.retain(|address, _| !is_primary(address));
        let namespaces = BTreeSet::from_iter(replaced.values().flat_map(|w| &w.namespaces));
        let clears = Vec::from_iter(namespaces.into_iter().map(|namespace| clear(namespace)));
        for clears in Vec::from_iter(&clears).chunks(STEPS_PER_CALL) {
            server.apply(clears).await.map_err(Failure::into_cause)?;
        }
        // A clear is a write too, so one that went to a replaced primary will be repeated.
        let mut all = self.written.lock();
        all.retain(|address, written| replaced.get(address) != Some(written));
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
