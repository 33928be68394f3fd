//! Short ways to drive a backend directly.

use std::time::Duration;

use bytes::Bytes;
use cachekit::backend::{
    Action, Backend, BackendError, Floor, NewValue, Rank, Reading, Reply, Step,
};
use cachekit_redis::RedisBackend;
use cachekit_tests::{Cluster, PATIENCE, Proxy, Redis, RedisBuilder, Release, Sentinel};

pub const LONG: Duration = Duration::from_secs(300);

/// A backend that gives up no connection merely because the machine is busy.
pub fn open(url: &str) -> RedisBackend {
    let builder = RedisBackend::builder(url).connection_timeout(PATIENCE);
    builder.build().unwrap()
}

/// The system's server, and each other release that is installed.
pub fn releases() -> impl Iterator<Item = RedisBuilder> {
    let others = [Release::Redis6_2, Release::Redis8, Release::Valkey];
    let others = others.into_iter().filter_map(Release::builder);
    others.chain([Redis::builder()])
}

#[derive(Clone, Copy, Debug)]
pub enum Topology {
    Standalone,
    Sentinel,
    Cluster,
}

pub const TOPOLOGIES: [Topology; 3] = [Topology::Standalone, Topology::Sentinel, Topology::Cluster];

/// One primary that clients of `url` reach only through `link`.
pub struct Proxied {
    pub url: String,
    pub link: Proxy,
    servers: Servers,
}

enum Servers {
    Standalone(Box<Redis>),
    Sentinel(Box<Sentinel>),
    Cluster(Cluster),
}

impl Servers {
    fn primary(&self) -> &Redis {
        match self {
            Self::Standalone(redis) => redis,
            Self::Sentinel(group) => &group.servers()[0],
            Self::Cluster(cluster) => &cluster.nodes()[0],
        }
    }
}

impl Proxied {
    pub async fn start(topology: Topology, settings: RedisBuilder) -> Self {
        let servers = match topology {
            Topology::Standalone => Servers::Standalone(settings.start().await.into()),
            Topology::Sentinel => Servers::Sentinel(Sentinel::start_with(settings, 1).await.into()),
            Topology::Cluster => Servers::Cluster(Cluster::start_with(settings, 1, false).await),
        };
        let link = Proxy::to(servers.primary().port());
        let port = link.port().to_string();
        let url = match &servers {
            Servers::Standalone(redis) => link.reroute(&redis.url()),
            Servers::Sentinel(group) => {
                // Its quorum cannot be met, so it never fails over.
                let monitor = ["SENTINEL", "MONITOR", "proxied", "127.0.0.1", &port, "9"];
                group.sentinels()[0].run(&monitor).await;
                let url = group.url();
                format!("{}/proxied", url.rsplit_once('/').unwrap().0)
            }
            Servers::Cluster(cluster) => {
                let node = servers.primary();
                for setting in ["cluster-announce-port", "cluster-announce-tls-port"] {
                    node.run(&["CONFIG", "SET", setting, &port]).await;
                }
                link.reroute(&cluster.url())
            }
        };
        Self { url, link, servers }
    }

    pub fn redis(&self) -> &Redis {
        self.servers.primary()
    }
}

/// conda-forge's newest Redis 6.2 is too old for a near cache.
pub async fn can_track(backend: &RedisBackend) -> bool {
    backend.servers().await.unwrap()[0].version != "6.2.6"
}

pub fn step(key: &str, action: Action) -> Step {
    let key = Bytes::copy_from_slice(key.as_bytes());
    Step { key, action }
}

pub async fn apply(backend: &RedisBackend, key: &str, action: Action) -> Reply {
    backend.apply(vec![step(key, action)]).await.unwrap()[0]
}

pub async fn try_read(backend: &RedisBackend, key: &str) -> Result<Reading, BackendError> {
    let readings = backend.read(vec![key.to_owned().into()]).await;
    readings.map(|mut readings| readings.remove(0))
}

pub async fn read(backend: &RedisBackend, key: &str) -> Reading {
    try_read(backend, key).await.unwrap()
}

pub async fn ping(backend: &RedisBackend) -> Result<(), BackendError> {
    backend.ping("shop:##ping".into()).await
}

pub fn value(version: u64) -> NewValue {
    NewValue {
        rank: Rank::At(version.into()),
        life: LONG,
        body: version.to_be_bytes().repeat(8).into(),
    }
}

/// The version of the [`value`] that was read.
pub fn version_in(reading: &Reading) -> Option<u64> {
    let last = reading.bytes.as_ref()?.last_chunk()?;
    Some(u64::from_be_bytes(*last))
}

/// A [`value`] of about `bytes` bytes.
pub fn large_value(version: u64, bytes: usize) -> NewValue {
    NewValue {
        body: version.to_be_bytes().repeat(bytes / 8).into(),
        ..value(version)
    }
}

pub fn put(version: u64) -> Action {
    put_value(version, value(version))
}

pub fn put_value(version: u64, value: NewValue) -> Action {
    let floor = Floor {
        version: version.into(),
        life: Duration::from_millis(1),
    };
    Action::Put { floor, value }
}

pub fn lease() -> Action {
    Action::Lease {
        nonce: fastrand::u64(..),
        term: LONG,
        life: LONG,
        replaces: None,
        keep_value: false,
    }
}

pub fn fence(writer: u64) -> Action {
    Action::Fence {
        writer,
        term: LONG,
        floor: None,
    }
}

pub fn evict(writer: Option<u64>) -> Action {
    Action::Evict {
        writer,
        floor: None,
        write_through: None,
    }
}

/// How often the server has run `command`.
pub async fn calls(redis: &Redis, command: &str) -> u64 {
    let stats: String = redis.query(&["INFO", "commandstats"]).await;
    let prefix = format!("cmdstat_{command}:calls=");
    let line = stats.lines().find_map(|line| line.strip_prefix(&prefix));
    line.map_or(0, |line| line.split(',').next().unwrap().parse().unwrap())
}

pub fn live_tasks() -> usize {
    let runtime = tokio::runtime::Handle::current();
    runtime.metrics().num_alive_tasks()
}
