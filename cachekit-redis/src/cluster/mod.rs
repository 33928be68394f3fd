//! Redis Cluster. The redis crate routes each command, over links of our own.

mod node;

use std::sync::Arc;

use cachekit::backend::{BackendError, Reading, Reply, Step};
use foldhash::{HashMap, HashMapExt};
use futures_util::future::try_join_all;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{
    MultipleNodeRoutingInfo, ResponsePolicy, Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr,
};
use redis::{Cmd, ConnectionAddr, RedisError, RedisResult, Value, cmd};

use self::node::{Dialler, Node};
use crate::builder::Shared;
use crate::error::{Failure, explain};
use crate::script;
use crate::url::Address;

const RETRIES: u32 = 8;
const RETRY_WAIT_MILLIS: (u64, u64) = (5, 50);

pub(crate) struct Cluster {
    connection: ClusterConnection<Node>,
    dialler: Arc<Dialler>,
}

impl Cluster {
    pub async fn connect(shared: &Arc<Shared>, seeds: &[Address]) -> Result<Self, BackendError> {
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
            }),
            Err(error) => Err(cause(&dialler, &error)),
        }
    }

    /// The nodes that have answered lately. They may outlive those in the URL.
    pub fn nodes(&self) -> Vec<Address> {
        self.dialler.reached()
    }

    /// One command for each key: no `MGET` may span slots, or a slot's two homes while it moves.
    pub async fn read(&self, keys: &[&[u8]]) -> Result<Vec<Reading>, Failure> {
        let reads = keys.iter().map(|&key| async move {
            let mut request = cmd("MGET");
            request.arg(key);
            node::reading(self.send(key, request).await?)
        });
        try_join_all(reads).await.map_err(|e| self.failure(&e))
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
            script::apply(&steps, |request| self.send(&steps[0].key, request)).await
        });
        let answers = try_join_all(calls).await.map_err(|e| self.failure(&e))?;
        let mut replies = vec![Reply::Done; steps.len()];
        for (&index, reply) in groups.iter().flatten().zip(answers.into_iter().flatten()) {
            replies[index] = reply;
        }
        Ok(replies)
    }

    /// Checks that every primary answers. If one does not, the slot map may be out of date, and
    /// the redis crate refreshes it only for keys that it cannot place: so start afresh.
    pub async fn call_the_roll(&self) -> Result<(), Failure> {
        let all = MultipleNodeRoutingInfo::AllMasters;
        let routing = RoutingInfo::MultiNode((all, Some(ResponsePolicy::AllSucceeded)));
        let mut connection = self.connection.clone();
        match connection.route_command(cmd("PING"), routing).await {
            Ok(_) => Ok(()),
            Err(error) => Err(Failure::Reconnect(cause(&self.dialler, &error))),
        }
    }

    async fn send(&self, key: &[u8], request: Cmd) -> RedisResult<Value> {
        let node = SingleNodeRoutingInfo::SpecificNode(Route::with_key(key, SlotAddr::Master));
        let mut connection = self.connection.clone();
        let reply = connection.route_command(request, RoutingInfo::SingleNode(node));
        reply.await
    }

    fn failure(&self, error: &RedisError) -> Failure {
        Failure::Final(cause(&self.dialler, error))
    }
}

/// The redis crate reports any failure to connect as an I/O error. The dialler knows better.
fn cause(dialler: &Dialler, error: &RedisError) -> BackendError {
    let refusal = error.code().is_none().then(|| dialler.last_failure());
    let refusal = refusal.flatten();
    refusal.unwrap_or_else(|| explain("the cluster", error))
}
