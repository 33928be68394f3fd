//! Redis Cluster. The redis crate routes each command, over links of our own.

mod failover;
mod node;
pub(crate) mod slots;

use std::sync::Arc;

use cachekit::backend::{BackendError, BackendErrorKind, Reading, Reply, Step};
use foldhash::{HashMap, HashMapExt};
use futures_util::future::{join_all, try_join_all};
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{Cmd, ConnectionAddr, RedisError, RedisResult, Value, cmd, from_redis_value};

use self::node::{Dialler, Node};
use crate::builder::Shared;
use crate::error::{Failure, explain, mentions};
use crate::overlap::Overlap;
use crate::script;
use crate::url::Address;

const CLUSTER: &str = "the cluster";
const RETRIES: u32 = 8;
const RETRY_WAIT_MILLIS: (u64, u64) = (5, 50);

#[derive(Clone)]
pub(crate) struct Cluster {
    connection: ClusterConnection<Node>,
    dialler: Arc<Dialler>,
    overlap: Arc<Overlap>,
}

impl Cluster {
    pub async fn connect(
        shared: &Arc<Shared>,
        seeds: &[Address],
        overlap: &Arc<Overlap>,
    ) -> Result<Self, BackendError> {
        let dialler = Dialler::register(shared);
        let seeds = seeds.iter().map(|seed| match seed {
            Address::Tcp { host, port } => ConnectionAddr::Tcp(host.clone(), *port),
            Address::Unix(path) => ConnectionAddr::Unix(path.clone()),
        });
        let client = ClusterClientBuilder::new(seeds)
            .username(dialler.name())
            .retries(RETRIES)
            .min_retry_wait(RETRY_WAIT_MILLIS.0)
            .max_retry_wait(RETRY_WAIT_MILLIS.1)
            .overall_response_timeout(Some(shared.connection_timeout * 2))
            .build();
        let connecting = async { client?.get_async_generic_connection().await };
        match connecting.await {
            Ok(connection) => Ok(Self {
                connection,
                dialler,
                overlap: Arc::clone(overlap),
            }),
            // The redis crate reports any failure to connect as an I/O error.
            Err(error) => {
                let failures = dialler.outcomes().into_values().filter_map(Result::err);
                let telling = failures.min_by_key(|e| e.kind() == BackendErrorKind::Unreachable);
                Err(telling.unwrap_or_else(|| explain(CLUSTER, &error)))
            }
        }
    }

    /// The nodes that have answered lately. They may outlive those in the URL.
    pub fn nodes(&self) -> Vec<Address> {
        let outcomes = self.dialler.outcomes().into_iter();
        outcomes
            .filter_map(|(node, outcome)| outcome.is_ok().then_some(node))
            .collect()
    }

    /// One command for each key: no `MGET` may span slots, or a slot's two homes while it moves.
    pub async fn read(&self, keys: &[&[u8]]) -> Result<Vec<Reading>, Failure> {
        let reads = keys.iter().map(|&key| async move {
            let mut request = cmd("MGET");
            request.arg(key);
            node::reading(self.send(key, request).await?)
        });
        try_join_all(reads).await.map_err(failure)
    }

    /// One script call for each key, with that key's steps in order.
    pub async fn apply(&self, steps: &[&Step]) -> Result<Vec<Reply>, Failure> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let mut group_of_key = HashMap::with_capacity(steps.len());
        for (index, step) in steps.iter().enumerate() {
            let group = *group_of_key.entry(&step.key).or_insert(groups.len());
            if group == groups.len() {
                groups.push(Vec::new());
            }
            groups[group].push(index);
        }
        let calls = groups.iter().map(|group| async move {
            let steps: Vec<_> = group.iter().map(|&index| steps[index]).collect();
            let apply = || script::apply(&steps, |request| self.run_script(&steps, request));
            match apply().await {
                // The key expired between two steps while its slot was moving. Sent again, the
                // steps are redirected to its new home.
                Err(error) if mentions(&error, &["non local key"]) => apply().await,
                replies => replies,
            }
        });
        // A shard that fails must not cancel the evictions that are on their way to the others.
        let answers: RedisResult<Vec<_>> = join_all(calls).await.into_iter().collect();
        let answers = answers.map_err(failure)?;
        let mut replies = vec![Reply::Done; steps.len()];
        for (&index, reply) in groups.iter().flatten().zip(answers.into_iter().flatten()) {
            replies[index] = reply;
        }
        Ok(replies)
    }

    async fn run_script(&self, steps: &[&Step], request: Cmd) -> RedisResult<Value> {
        let (reply, primary) = node::signed(self.send(&steps[0].key, request).await?);
        if let Some(primary) = primary {
            self.overlap.note(steps, &primary);
        }
        Ok(reply)
    }

    /// Who serves which slots, according to any one node.
    async fn layout(&self) -> Result<slots::Ranges, BackendError> {
        let mut request = cmd("CLUSTER");
        request.arg("SLOTS");
        let ranges = self.send_to(SingleNodeRoutingInfo::Random, request).await;
        let ranges = ranges.and_then(|reply| Ok(from_redis_value(reply.extract_error()?)?));
        ranges.map_err(|error| explain(CLUSTER, &error))
    }

    /// Checks that every primary answers.
    ///
    /// The redis crate refreshes its slot map only when a key is redirected, and a cache that
    /// distrusts Redis sends no keys. So a map that lacks a primary calls for a new connection.
    pub async fn call_the_roll(&self) -> Result<(), Failure> {
        let ranges = self.layout().await.map_err(Failure::Reconnect)?;
        let primaries = self
            .nodes()
            .first()
            .map(|node| slots::primaries(&ranges, node));
        let pings = primaries.iter().flatten().map(|primary| self.ping(primary));
        try_join_all(pings).await.map(drop)
    }

    async fn ping(&self, node: &Address) -> Result<(), Failure> {
        let Address::Tcp { host, port } = node.clone() else {
            return Ok(());
        };
        let route = SingleNodeRoutingInfo::ByAddress { host, port };
        let answer = self.send_to(route, cmd("PING")).await;
        let Err(error) = answer.and_then(Value::extract_error) else {
            return Ok(());
        };
        Err(match self.dialler.outcomes().remove(node) {
            Some(Err(refusal)) => Failure::Final(refusal),
            _ => Failure::Reconnect(explain(node, &error)),
        })
    }

    async fn send(&self, key: &[u8], request: Cmd) -> RedisResult<Value> {
        let owner = SingleNodeRoutingInfo::SpecificNode(Route::with_key(key, SlotAddr::Master));
        self.send_to(owner, request).await
    }

    async fn send_to(&self, node: SingleNodeRoutingInfo, request: Cmd) -> RedisResult<Value> {
        let mut connection = self.connection.clone();
        let routing = RoutingInfo::SingleNode(node);
        connection.route_command(request, routing).await
    }
}

/// The redis crate has already reconnected and retried.
fn failure(error: RedisError) -> Failure {
    Failure::Final(explain(CLUSTER, &error))
}
