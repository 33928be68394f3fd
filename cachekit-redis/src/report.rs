//! What each server is, and which of its settings weaken the cache's promise.

use std::fmt;
use std::sync::Arc;

use cachekit::backend::BackendError;
use futures_util::future::join_all;

use crate::config::{Address, Topology};
use crate::connection::{Connector, Info, Reads, Server, Socket};
use crate::error::{Failure, Refusal};
use crate::topology::cluster::Nodes;

/// One server, as [`RedisBackend::servers`](crate::RedisBackend::servers) found it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerReport {
    /// Its host and port, or its socket's path.
    pub address: String,
    /// `Redis`, `Valkey`, `Dragonfly`, `Kvrocks` or `Garnet`.
    pub product: &'static str,
    /// That product's version, such as `7.2.4`.
    pub version: String,
    /// Whether it is a primary. A cache cannot use a replica.
    pub is_primary: bool,
    /// How many replicas follow it.
    pub replicas: u64,
    /// The bytes that it uses.
    pub used_memory: u64,
    /// The bytes that it may use, if there is a limit.
    pub max_memory: Option<u64>,
    /// Its `maxmemory-policy`.
    pub eviction_policy: String,
    /// Whether it keeps snapshots or an append-only file. `None` if that is unknown: it has no
    /// append-only file, and forbids the `CONFIG` command that shows snapshots.
    pub persists: Option<bool>,
    /// What an operator should know, the gravest first.
    pub concerns: Vec<Concern>,
}

/// Something about a server that stops a cache or weakens its promise. `Display` explains it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Concern {
    /// It is older than Redis 6.2.
    TooOld,
    /// It is a replica.
    Replica,
    /// `keep_warm` is on, and a restart or a failover can bring evicted entries back.
    GoesBackInTime,
    /// When full it drops keys, and a writer's fence may be among them.
    MayEvictFences,
    /// It is full and drops no keys.
    Full,
    /// It has no memory limit.
    NoMemoryLimit,
}

impl Concern {
    /// Whether the cache cannot work on this server at all.
    pub fn is_fatal(self) -> bool {
        matches!(self, Self::TooOld | Self::Replica)
    }
}

impl fmt::Display for Concern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooOld => "it is older than Redis 6.2: upgrade it",
            Self::Replica => "it is a replica: point the URL at the primary, or use Sentinel",
            Self::GoesBackInTime => {
                "with keep_warm, a restart from disk or a failover can bring back evicted entries"
            }
            Self::MayEvictFences => {
                "when full it may drop a writer's fence, and a writer that then dies leaves a \
                 stale entry: leave it headroom, set maxmemory-policy to noeviction, or make \
                 evictions durable"
            }
            Self::Full => "it is full: evictions land, but nothing new is cached",
            Self::NoMemoryLimit => "it has no maxmemory, so only TTLs limit its size",
        })
    }
}

pub(crate) async fn primaries(connector: &Arc<Connector>) -> Result<Vec<Address>, BackendError> {
    Ok(match &connector.config.topology {
        Topology::Standalone(address) => vec![address.clone()],
        Topology::Sentinel(sentinels) => vec![sentinels.find_primary(connector).await?.address],
        Topology::Cluster(seeds) => {
            let layout = Nodes::new(connector).ask_layout(seeds).await?;
            layout.primaries().into_iter().cloned().collect()
        }
    })
}

pub(crate) async fn survey(connector: &Arc<Connector>) -> Result<Vec<ServerReport>, BackendError> {
    let addresses = primaries(connector).await?;
    let reports = addresses.iter().map(|address| report(connector, address));
    join_all(reports).await.into_iter().collect()
}

pub(crate) async fn near_cache_obstacles(
    connector: &Arc<Connector>,
    prefix: &str,
) -> Result<Vec<BackendError>, BackendError> {
    let (addresses, key) = (primaries(connector).await?, format!("{prefix}##ping:near"));
    let trials = (addresses.iter()).map(|address| try_near_cache(connector, address, &key));
    let outcomes = join_all(trials).await.into_iter();
    Ok(outcomes.filter_map(Result::err).collect())
}

async fn try_near_cache(
    connector: &Arc<Connector>,
    address: &Address,
    key: &str,
) -> Result<(), BackendError> {
    // A server checks the command and the user's permission before it sends any of these.
    let is_allowed = |refusal: &Refusal| refusal.mentions(&["MOVED", "ASK", "OOM"]);
    let (server, supervisor) = Server::connect(connector, address).await?;
    let keys = [key.to_owned().into()];
    tokio::select! {
        cause = supervisor => return Err(cause),
        tracked = server.read(&keys, Reads::Tracked, false) => match tracked {
            Err(Failure::Refused(refusal, _)) if is_allowed(&refusal) => {}
            tracked => drop(tracked?),
        }
    }
    // What the script does to the table of holders.
    let commands = [
        &["HGET", key, "field"][..],
        &["HRANDFIELD", key],
        &["HDEL", key, "field"],
        &["PEXPIRE", key, "1"],
        &["HSET", key, "field", "value"],
        &["DEL", key],
    ];
    let mut socket = Socket::to_server(connector, address).await?;
    for command in commands {
        match socket.try_ask([command], |_| Some(())).await? {
            Err(refusal) if !is_allowed(&refusal) => return Err(refusal.explain(address)),
            _ => {}
        }
    }
    Ok(())
}

async fn report(
    connector: &Arc<Connector>,
    address: &Address,
) -> Result<ServerReport, BackendError> {
    let mut socket = Socket::to_server(connector, address).await?;
    let info = socket.ask([&["INFO"]], |[info]| Info::new(&info)).await?;
    let snapshots = socket.ask([&["CONFIG", "GET", "save"]], |[config]| {
        Some(!config.field("save")?.text()?.is_empty())
    });
    let snapshots = snapshots.await.ok();

    let text = |field| info.get(field).unwrap_or_default().to_owned();
    let number = |field| text(field).parse().unwrap_or(0_u64);
    let (product, version) = info.product();
    let mut report = ServerReport {
        address: address.to_string(),
        product,
        version: version.to_owned(),
        is_primary: !info.is_replica(),
        replicas: number("connected_slaves"),
        used_memory: number("used_memory"),
        max_memory: Some(number("maxmemory")).filter(|limit| *limit != 0),
        eviction_policy: text("maxmemory_policy"),
        persists: (number("aof_enabled") == 1).then_some(true).or(snapshots),
        concerns: Vec::new(),
    };
    report.concerns = concerns(&report, &info, connector.config.keep_warm);
    Ok(report)
}

fn concerns(server: &ServerReport, info: &Info, keep_warm: bool) -> Vec<Concern> {
    let has_copies = server.replicas > 0 || server.persists != Some(false);
    let is_limited = server.max_memory.is_some();
    let is_full = server
        .max_memory
        .is_some_and(|max| server.used_memory >= max);
    let evicts = server.eviction_policy != "noeviction";
    let findings = [
        (Concern::TooOld, info.is_too_old()),
        (Concern::Replica, !server.is_primary),
        (Concern::GoesBackInTime, keep_warm && has_copies),
        (Concern::MayEvictFences, is_limited && evicts),
        (Concern::Full, is_full && !evicts),
        (Concern::NoMemoryLimit, !is_limited),
    ];
    let found = findings.into_iter().filter(|(_, applies)| *applies);
    found.map(|(concern, _)| concern).collect()
}
