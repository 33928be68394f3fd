//! Finds the primaries that a URL leads to, and sends each request to the right one.

pub(crate) mod cluster;
pub(crate) mod repairs;
pub(crate) mod sentinel;

use std::sync::Arc;
use std::time::Duration;

use cachekit::backend::{BackendError, Delay, Reading, Reply, Step};
use futures_util::FutureExt;

use self::cluster::Cluster;
use self::repairs::Repairs;
use crate::config::{Address, Topology};
use crate::connection::{Channel, Connector, Part, Server, Supervisor};
use crate::error::Failure;

/// The connected servers.
#[derive(Clone)]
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

    /// Returns one reading for each key.
    pub async fn read(&self, keys: &[&[u8]], part: Part) -> Result<Vec<Reading>, Failure> {
        match self {
            Self::Single(server, _) => {
                let connection = server.connection(Channel::Values);
                let readings = connection.read(keys, part, false).await;
                readings.map_err(|error| Failure::new(&connection.address, &error))
            }
            Self::Cluster(cluster) => Box::pin(cluster.read(keys, part))
                .await
                .map_err(Failure::Final),
        }
    }

    /// Returns one reply for each step.
    pub async fn apply(&self, channel: Channel, steps: &[&Step]) -> Result<Vec<Reply>, Failure> {
        match self {
            Self::Single(server, repairs) => {
                let connection = server.connection(channel);
                if let Some(repairs) = repairs {
                    repairs.record(steps, &connection.address);
                }
                let replies = connection.apply(steps, false).await;
                replies.map_err(|error| Failure::new(&connection.address, &error))
            }
            Self::Cluster(cluster) => Box::pin(cluster.apply(channel, steps))
                .await
                .map_err(Failure::Final),
        }
    }

    /// Checks the primaries that a request for one key does not reach.
    pub async fn ping_all(&self) -> Result<(), Failure> {
        match self {
            Self::Single(..) => Ok(()),
            Self::Cluster(cluster) => cluster.ping_all_primaries().await.map_err(Failure::Final),
        }
    }

    pub fn delay(&self, period: Duration) -> Delay {
        match self {
            Self::Single(server, _) => server.delay(period),
            Self::Cluster(cluster) => cluster.nodes.delay(period),
        }
    }

    async fn repair(&self, steps: Vec<Step>) -> Result<(), BackendError> {
        let replies = self
            .apply(Channel::Evictions, &Vec::from_iter(&steps))
            .await;
        replies.map(drop).map_err(Failure::into_cause)
    }
}
