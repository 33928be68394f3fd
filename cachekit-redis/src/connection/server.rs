//! The connections to one server.
//!
//! A connection carries its bytes in order, so a fence would wait for every value ahead of it in
//! either direction. Fences and evictions therefore have a connection of their own.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cachekit::backend::{BackendError, Delay, EraChange, Reading};
use futures_util::FutureExt;
use futures_util::future::try_join;

use super::heartbeat::supervise;
use super::tracked::Tracked;
use super::{Connection, Connector, Link, Socket, Supervisor};
use crate::config::Address;
use crate::error::Failure;
use crate::transport::Part;

/// The three kinds of read that a backend offers.
#[derive(Clone, Copy)]
pub(crate) enum Reads {
    Values,
    Heads,
    /// Heads, of keys whose next change the server will report.
    Tracked,
}

pub(crate) struct Server {
    /// Reads, leases and all large values.
    pub(super) values: Arc<Connection>,
    pub evictions: Arc<Connection>,
    /// Opened when the first key is tracked. Its failures leave the other two alone.
    tracked: Link<Tracked>,
}

impl Server {
    /// The supervisor ends every connection when one of the first two fails.
    pub async fn connect(
        connector: &Arc<Connector>,
        address: &Address,
    ) -> Result<(Self, Supervisor), BackendError> {
        let open = async || {
            let mut socket = Socket::to_server(connector, address).await?;
            let connection = Connection::new(connector, &mut socket).await?;
            Ok::<_, BackendError>((Arc::new(connection), socket.driver))
        };
        let ((values, value_driver), (evictions, eviction_driver)) =
            try_join(open(), open()).await?;
        values.check_matches(&evictions)?;
        let (tracked, tracking) = Tracked::link(&values);
        let checks = [
            Arc::clone(&values).heartbeat(false).boxed(),
            Arc::clone(&evictions).heartbeat(false).boxed(),
            tracking.map(|never| match never {}).boxed(),
        ];
        let server = Self {
            values,
            evictions,
            tracked,
        };
        Ok((
            server,
            supervise(checks, [eviction_driver, value_driver]).boxed(),
        ))
    }

    pub fn address(&self) -> &Address {
        &self.values.transport.address
    }

    /// Whether the steps of one call must share their key.
    pub fn is_sharded(&self) -> bool {
        self.values.transport.is_sharded()
    }

    /// An endpoint that has gained shards shows it by a refusal. The heartbeats then end its
    /// connections, and the next ones divide their calls.
    pub fn retry_if_sharded(&self, failure: Failure) -> Failure {
        match failure {
            Failure::Refused(refusal, cause) if refusal.is_about_slots() && !self.is_sharded() => {
                self.values.connector.shards.make_known();
                Failure::Ended(cause)
            }
            other => other,
        }
    }

    /// Returns one reading for each key. With `asking`, a cluster node has redirected them here.
    pub async fn read(
        &self,
        keys: &[Bytes],
        reads: Reads,
        asking: bool,
    ) -> Result<Vec<Reading>, Failure> {
        let part = match reads {
            Reads::Values => Part::Whole,
            Reads::Heads => Part::Head,
            Reads::Tracked => return Box::pin(self.track(keys, asking)).await,
        };
        let readings = self.values.transport.read(keys, part, asking).await?;
        if let Some(proof) = self.values.transport.proof() {
            let Connector { shards, eras, .. } = &*self.values.connector;
            if shards.saw(self.address(), keys, &readings, proof) {
                eras.changed(self.address(), EraChange::BehindProxy);
            }
        }
        Ok(readings)
    }

    /// Whether a caller waits for one of the calls from [`Self::queue`].
    pub fn has_queued_callers(&self) -> bool {
        let both = [&self.values, &self.evictions];
        both.iter().any(|one| one.transport.has_queued_callers())
    }

    async fn track(&self, keys: &[Bytes], asking: bool) -> Result<Vec<Reading>, Failure> {
        let read = |tracked: Arc<super::Connected<Tracked>>| async move {
            tracked.read(keys, asking).await
        };
        self.tracked
            .call(read)
            .await
            .map_err(|failure| match failure {
                Failure::Refused(..) => failure,
                // The other connections are replaced only if they have ended too.
                _ if self.values.transport.has_ended() => Failure::Ended(failure.into()),
                _ => Failure::Final(failure.into()),
            })
    }

    pub fn delay(&self, period: Duration) -> Delay {
        let both = [&self.values, &self.evictions].map(|one| &one.transport.traffic);
        let has_moved = both
            .iter()
            .any(|traffic| traffic.last_moved().elapsed() < period);
        // One connection's heartbeats are no progress for a call that is stuck on the other. A single
        // period may have passed only because this runtime was blocked.
        let is_stuck = both
            .iter()
            .any(|traffic| traffic.unanswered_for() > period * 2);
        match has_moved && !is_stuck {
            true => Delay::Busy,
            false => Delay::Silent,
        }
    }
}
