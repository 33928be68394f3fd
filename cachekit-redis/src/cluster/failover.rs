//! Notices that a primary which took this instance's writes has been replaced.
//!
//! The old primary cannot be relied on to say so: it may be cut off from its peers, or dead.

use std::time::Duration;

use cachekit::backend::BackendError;
use tokio::time::sleep;

use super::Cluster;
use super::slots::{Ranges, primaries};
use crate::server::Server;
use crate::url::Address;

/// Longer than a heartbeat, since `CLUSTER SLOTS` makes a server walk every slot.
const PAUSE: Duration = Duration::from_secs(1);
/// One may be a dead replica's. After this many in a row, the connection is to blame.
const MOST_SILENCES: u32 = 3;

impl Cluster {
    /// Ends if only a new connection, with a new slot map, can make up for a failover.
    pub async fn watch_for_failovers(self) -> BackendError {
        let server = Server::Cluster(self.clone());
        let mut before = self.layout().await.unwrap_or_default();
        let mut silences = 0;
        loop {
            sleep(PAUSE).await;
            if !self.overlap.is_possible() {
                continue;
            }
            let now = match self.layout().await {
                Ok(now) => now,
                Err(cause) if silences + 1 == MOST_SILENCES => return cause,
                Err(_) => {
                    silences += 1;
                    continue;
                }
            };
            silences = 0;
            self.overlap.forget(|node| was_drained(node, &before, &now));
            let is_primary = |node: &Address| primaries(&now, node).contains(node);
            if let Err(cause) = self.overlap.make_up(&server, is_primary).await {
                return cause;
            }
            before = now;
        }
    }
}

/// Whether `node` gave its last slot to those that were primaries already, as no failover does.
fn was_drained(node: &Address, before: &Ranges, now: &Ranges) -> bool {
    let (before, now) = (primaries(before, node), primaries(now, node));
    let was_primary = |other| before.binary_search(other).is_ok();
    was_primary(node) && !now.contains(node) && now.iter().all(was_primary)
}

#[cfg(test)]
mod tests {
    use redis::Value;

    use super::*;

    fn layout(ports: &[i64]) -> Ranges {
        let range = |&port| {
            let owner = vec![Value::BulkString(b"host".into()), Value::Int(port)];
            vec![Value::Int(0), Value::Int(0), Value::Array(owner)]
        };
        ports.iter().map(range).collect()
    }

    #[test]
    fn a_primary_that_leaves_was_drained_only_if_no_other_took_its_place() {
        let node = Address::Tcp {
            host: "host".into(),
            port: 1,
        };
        let drained = |before, now| was_drained(&node, &layout(before), &layout(now));
        assert!(drained(&[1, 2, 3], &[2, 2, 3]));
        assert!(!drained(&[1, 2, 3], &[4, 2, 3]));
        assert!(!drained(&[1, 2, 3], &[1, 2, 2]));
        // It was written to although it had been replaced by the last look.
        assert!(!drained(&[4, 2, 3], &[4, 2, 3]));
    }
}
