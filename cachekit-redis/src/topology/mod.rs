//! Finds the primaries that a URL leads to, and sends each request to the right one.

mod by_key;
pub(crate) mod cluster;
pub(crate) mod repairs;
pub(crate) mod sentinel;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cachekit::backend::{BackendError, Delay, Reading, Reply, Request, Step, Ticket, Waiter};
use futures_util::FutureExt;

use self::by_key::apply_by_key;
use self::cluster::Cluster;
use self::repairs::Repairs;
use crate::config::{Address, Topology};
use crate::connection::{Connector, Reads, Server, Supervisor};
use crate::error::Failure;

/// The connected servers.
pub(crate) enum Primaries {
    /// With [`Repairs`] if Sentinel can replace it.
    Single(Server, Option<Arc<Repairs>>),
    Cluster(Arc<Cluster>),
}

impl Primaries {
    pub async fn connect(
        connector: &Arc<Connector>,
        repairs: &Arc<Repairs>,
    ) -> Result<(Self, Supervisor), BackendError> {
        match &connector.config.topology {
            Topology::Standalone(address) => {
                let (server, supervisor) = Server::connect(connector, address).await?;
                Ok((Self::Single(server, None), supervisor))
            }
            Topology::Sentinel(sentinels) => {
                let primary = sentinels.find_primary(connector).await?;
                let (server, mut supervisor) = Server::connect(connector, &primary.address).await?;
                let single = Self::Single(server, Some(Arc::clone(repairs)));
                let is_primary = |address: &Address| *address == primary.address;
                tokio::select! {
                    cause = &mut supervisor => return Err(cause),
                    sent = repairs.send(is_primary, |steps| single.repair(steps)) => sent?,
                }
                let (sentinels, connector) = (sentinels.clone(), Arc::clone(connector));
                let supervisor = async move {
                    tokio::select! {
                        biased;
                        cause = supervisor => cause,
                        cause = sentinels.replaced(&connector, &primary) => cause,
                    }
                };
                Ok((single, supervisor.boxed()))
            }
            Topology::Cluster(seeds) => {
                let cluster = Arc::new(Cluster::connect(connector, seeds, repairs).await?);
                let supervisor = Arc::clone(&cluster).repair_after_failovers().boxed();
                Ok((Self::Cluster(cluster), supervisor))
            }
        }
    }

    /// Adds `request` to its servers' groups, if that needs no waiting.
    pub fn queue(
        &self,
        request: Request<'_>,
        waiter: Waiter<'_>,
        take: &mut dyn FnMut(Ticket),
    ) -> Option<()> {
        match self {
            Self::Single(server, repairs) => {
                if let (Some(repairs), Request::Apply(steps)) = (repairs, request) {
                    repairs.record(steps, server.address());
                }
                server.queue(request, waiter).map(take)
            }
            Self::Cluster(cluster) => cluster.queue(request, waiter, take),
        }
    }

    /// Returns one reading for each key.
    pub async fn read(&self, keys: &[Bytes], reads: Reads) -> Result<Vec<Reading>, Failure> {
        match self {
            Self::Single(server, _) => {
                let readings = server.read(keys, reads, false).await;
                readings.map_err(|failure| server.retry_if_sharded(failure))
            }
            Self::Cluster(cluster) => Box::pin(cluster.read(keys, reads))
                .await
                .map_err(Failure::Final),
        }
    }

    /// Returns one reply for each step.
    pub async fn apply(&self, steps: &[Step]) -> Result<Vec<Reply>, Failure> {
        match self {
            Self::Single(server, repairs) => {
                if let Some(repairs) = repairs {
                    repairs.record(steps, server.address());
                }
                if server.is_sharded() {
                    let apply = |steps: Vec<Step>| async move { server.apply(&steps, false).await };
                    return Box::pin(apply_by_key(steps, apply)).await;
                }
                let replies = server.apply(steps, false).await;
                replies.map_err(|failure| server.retry_if_sharded(failure))
            }
            Self::Cluster(cluster) => Box::pin(cluster.apply(steps)).await.map_err(Failure::Final),
        }
    }

    /// Checks the primaries that a request for one key does not reach.
    pub async fn ping_all(&self) -> Result<(), BackendError> {
        match self {
            Self::Single(..) => Ok(()),
            Self::Cluster(cluster) => cluster.ping_all_primaries().await,
        }
    }

    /// A proxy needs a key to route it by. On a cluster, [`Self::ping_all`] tries each primary.
    pub async fn try_eval(&self, key: &str) -> Result<(), BackendError> {
        let Self::Single(server, _) = self else {
            return Ok(());
        };
        server.evictions.try_eval(&[key]).await
    }

    pub fn delay(&self, period: Duration) -> Delay {
        match self {
            Self::Single(server, _) => server.delay(period),
            Self::Cluster(cluster) => cluster.nodes.delay(period),
        }
    }

    async fn repair(&self, steps: Vec<Step>) -> Result<(), BackendError> {
        self.apply(&steps).await?;
        Ok(())
    }
}
