//! Whatever the URL leads to, once connected: one primary, or a cluster of them.

use std::sync::Arc;

use bytes::Bytes;
use cachekit::backend::{BackendError, Reading, Reply, Step};
use futures_util::FutureExt;
use redis::{Cmd, RedisResult, Value};

use crate::builder::Shared;
use crate::cluster::Cluster;
use crate::error::{Failure, unexpected_reply};
use crate::link::{Link, Supervisor};
use crate::overlap::Overlap;
use crate::url::{Address, Topology};

pub(crate) enum Server {
    /// With an [`Overlap`] if Sentinel named it.
    Single(Arc<Link>, Option<Arc<Overlap>>),
    Cluster(Cluster),
}

/// What one connection leaves for the next.
pub(crate) struct Legacy {
    cluster_nodes: Vec<Address>,
    pub overlap: Arc<Overlap>,
}

impl Legacy {
    pub fn new(shared: &Shared) -> Self {
        Self {
            cluster_nodes: Vec::new(),
            overlap: Arc::new(Overlap::new(shared.keep_warm)),
        }
    }
}

impl Server {
    pub async fn connect(
        shared: &Arc<Shared>,
        legacy: &Legacy,
    ) -> Result<(Self, Supervisor), BackendError> {
        match &shared.topology {
            Topology::Standalone(address) => {
                let (link, supervisor) = Link::open(shared, address).await?;
                Ok((Self::Single(link, None), supervisor))
            }
            Topology::Sentinel(sentinels) => {
                let primary = sentinels.find_primary(shared).await?;
                let (link, mut supervisor) = Link::open(shared, &primary.address).await?;
                let server = Self::Single(link, Some(Arc::clone(&legacy.overlap)));
                let is_primary = |address: &Address| *address == primary.address;
                tokio::select! {
                    cause = &mut supervisor => return Err(cause),
                    made_up = legacy.overlap.make_up(&server, is_primary) => made_up?,
                }
                let (sentinels, shared) = (sentinels.clone(), Arc::clone(shared));
                let supervisor = async move {
                    tokio::select! {
                        biased;
                        cause = supervisor => cause,
                        cause = sentinels.replaced(&shared, &primary) => cause,
                    }
                };
                Ok((server, supervisor.boxed()))
            }
            Topology::Cluster(seeds) => {
                let known_nodes = &legacy.cluster_nodes;
                let connect = |nodes| Cluster::connect(shared, nodes, &legacy.overlap);
                // Only as a last resort: an old address may belong to another cluster by now.
                let cluster = match connect(seeds).await {
                    Err(error) if !known_nodes.is_empty() => {
                        connect(known_nodes).await.or(Err(error))?
                    }
                    outcome => outcome?,
                };
                let supervisor = cluster.clone().watch_for_failovers().boxed();
                Ok((Self::Cluster(cluster), supervisor))
            }
        }
    }

    pub fn close(self, legacy: &mut Legacy) {
        if let Self::Cluster(cluster) = self {
            legacy.cluster_nodes = cluster.nodes();
        }
    }

    /// Returns one reading for each key.
    pub async fn read(&self, keys: &[&[u8]]) -> Result<Vec<Reading>, Failure> {
        match self {
            Self::Single(link, _) => {
                let readings = read_all(link, keys).await;
                readings.map_err(|error| Failure::new(&link.address, &error))
            }
            Self::Cluster(cluster) => Box::pin(cluster.read(keys)).await,
        }
    }

    /// Returns one reply for each step.
    pub async fn apply(&self, steps: &[&Step]) -> Result<Vec<Reply>, Failure> {
        match self {
            Self::Single(link, overlap) => {
                if let Some(overlap) = overlap {
                    overlap.note(steps, &link.address);
                }
                let replies = link.apply(steps).await;
                replies.map_err(|error| Failure::new(&link.address, &error))
            }
            Self::Cluster(cluster) => Box::pin(cluster.apply(steps)).await,
        }
    }

    /// Checks the servers that a trial of one key does not reach.
    pub async fn call_the_roll(&self) -> Result<(), Failure> {
        match self {
            Self::Single(..) => Ok(()),
            Self::Cluster(cluster) => cluster.call_the_roll().await,
        }
    }
}

/// `MGET` even for one key: unlike `GET`, it finds nothing at a key of another type.
async fn read_all(link: &Link, keys: &[&[u8]]) -> RedisResult<Vec<Reading>> {
    let size: usize = keys.iter().map(|key| key.len()).sum();
    let mut request = Cmd::with_capacity(1 + keys.len(), 4 + size);
    request.arg("MGET");
    for key in keys {
        request.arg(*key);
    }
    let found = match link.read(&request, false).await? {
        Value::Array(found) if found.len() == keys.len() => found,
        Value::ServerError(refusal) => return Err(refusal.into()),
        _ => return Err(unexpected_reply()),
    };
    let (era, now) = (link.era(), link.now());
    let readings = found.into_iter().map(bytes_of);
    Ok(readings.map(|bytes| Reading { bytes, era, now }).collect())
}

pub(crate) fn bytes_of(found: Value) -> Option<Bytes> {
    match found {
        Value::BulkString(bytes) => Some(bytes.into()),
        _ => None,
    }
}
