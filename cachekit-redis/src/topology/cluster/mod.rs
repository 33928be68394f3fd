//! Redis Cluster: sends each key's command to its primary, and follows redirects.

mod failover;
mod layout;
mod nodes;

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use cachekit::backend::{BackendError, Reading, Reply, Request, Step, Ticket, Waiter};
use futures_util::future::try_join_all;

use self::layout::Layout;
pub(crate) use self::nodes::Nodes;
use super::by_key::apply_by_key;
use super::repairs::Repairs;
use crate::config::Address;
use crate::connection::{Connected, Connector, Reads, Server};
use crate::error::Failure;

const RETRIES: u32 = 8;
/// Multiplied by the number of tries so far.
const RETRY_PAUSE: Duration = Duration::from_millis(5);
/// Refusals that pass within moments. A script meets a "non local key" if the key expires between
/// two steps while its slot is moving.
const TEMPORARY: [&str; 5] = [
    "TRYAGAIN",
    "CLUSTERDOWN",
    "MASTERDOWN",
    "LOADING",
    "non local key",
];

pub(crate) struct Cluster {
    connector: Arc<Connector>,
    seeds: Vec<Address>,
    pub nodes: Nodes,
    layout: ArcSwap<Layout>,
    refreshing: tokio::sync::Mutex<()>,
    repairs: Arc<Repairs>,
}

impl Cluster {
    pub async fn connect(
        connector: &Arc<Connector>,
        seeds: &[Address],
        repairs: &Arc<Repairs>,
    ) -> Result<Self, BackendError> {
        let cluster = Self {
            connector: Arc::clone(connector),
            seeds: seeds.to_vec(),
            nodes: Nodes::new(connector),
            layout: ArcSwap::default(),
            refreshing: tokio::sync::Mutex::default(),
            repairs: Arc::clone(repairs),
        };
        cluster.refresh(&cluster.layout.load_full()).await?;
        Ok(cluster)
    }

    /// One command for each key: an `MGET` may not span slots, or both nodes of a moving slot.
    pub async fn read(&self, keys: &[Bytes], reads: Reads) -> Result<Vec<Reading>, BackendError> {
        let reads = keys.chunks(1).map(|key| async move {
            let read = move |server: Arc<Connected<Server>>, asking| async move {
                server.read(key, reads, asking).await
            };
            self.send(&key[0], read).await
        });
        Ok(try_join_all(reads).await?.into_iter().flatten().collect())
    }

    /// Adds `request` to its nodes' groups, if each is connected.
    pub fn queue(
        &self,
        request: Request<'_>,
        waiter: Waiter<'_>,
        take: &mut dyn FnMut(Ticket),
    ) -> Option<()> {
        let layout = self.layout.load();
        let mut queue = |key: &[u8], request: Request<'_>| {
            let queue = |server: &Server| server.queue(request, waiter);
            (self.nodes.with_server(layout.owner(key)?, queue)).map(&mut *take)
        };
        match request {
            Request::Read(keys) => {
                (keys.iter()).try_for_each(|key| queue(key, Request::Read(slice::from_ref(key))))
            }
            // A write's repair must be recorded after its reply.
            Request::Apply([step]) if step.repair().is_none() => queue(&step.key, request),
            Request::Apply(_) => None,
        }
    }

    /// One script call for each key, with that key's steps in order.
    pub async fn apply(&self, steps: &[Step]) -> Result<Vec<Reply>, BackendError> {
        let apply = |steps: Vec<Step>| async move {
            let steps = &steps;
            let applied = self.send(&steps[0].key, move |server, asking| async move {
                let replies = server.apply(steps, asking).await?;
                // A node that is still importing its first slot is not listed as a primary yet.
                if !asking {
                    self.repairs.record(steps, server.address());
                }
                Ok(replies)
            });
            applied.await
        };
        apply_by_key(steps, apply).await
    }

    /// Refreshes the layout first: a cache that distrusts Redis sends no keys to be redirected.
    pub async fn ping_all_primaries(&self) -> Result<(), BackendError> {
        self.refresh(&self.layout.load_full()).await?;
        let layout = self.layout.load_full();
        let ping = |address| async move {
            let node = self.nodes.get(address);
            let evictions = &node.connected().await?.evictions;
            tokio::try_join!(evictions.ping(), evictions.try_eval(&[])).map(drop)
        };
        // Twice, since the first may only show that the connection was closed.
        let pings = Vec::from_iter(layout.primaries().into_iter().map(|address| async move {
            match ping(address).await {
                Err(_) => ping(address).await,
                pong => pong,
            }
        }));
        try_join_all(pings).await.map(drop)
    }

    /// Runs `request` on the node that serves `key`, telling it whether to send `ASKING`.
    async fn send<T, Sent: Future<Output = Result<T, Failure>>>(
        &self,
        key: &[u8],
        request: impl Fn(Arc<Connected<Server>>, bool) -> Sent,
    ) -> Result<T, BackendError> {
        let (mut redirect, mut asking) = (None, false);
        let mut cause = None;
        for tries in 0..=RETRIES {
            let layout = self.layout.load_full();
            let target = redirect.take();
            let Some(address) = target.as_ref().or(layout.owner(key)) else {
                Box::pin(self.refresh(&layout)).await?;
                continue;
            };
            let node = self.nodes.get(address);
            let asks = std::mem::take(&mut asking);
            let failure = match node.connected().await {
                Ok(server) => match request(server, asks).await {
                    Ok(answer) => return Ok(answer),
                    Err(failure) => failure,
                },
                Err(refusal) => {
                    _ = Box::pin(self.refresh(&layout)).await;
                    if self.layout.load().owner(key) == Some(address) {
                        return Err(refusal);
                    }
                    cause = Some(refusal);
                    continue;
                }
            };
            cause = Some(failure.clone().into());
            match &failure {
                Failure::Refused(refusal, _)
                    if matches!(refusal.code_and_detail().0, "ASK" | "MOVED") =>
                {
                    let (code, target) = refusal.code_and_detail();
                    redirect = layout::redirect_target(target, address);
                    asking = code == "ASK";
                    if asking {
                        continue;
                    }
                    // The slot's new node will not report changes to what was tracked at the old one.
                    self.connector.tracking.reset();
                }
                Failure::Refused(refusal, _) if !refusal.mentions(&TEMPORARY) => break,
                Failure::Final(_) => break,
                _ => Box::pin(tokio::time::sleep(RETRY_PAUSE * (tries + 1))).await,
            }
            _ = Box::pin(self.refresh(&layout)).await;
        }
        Err(cause.unwrap_or_else(|| nodes::unserved("the cluster")))
    }

    /// Asks for a new layout, unless another request has done so since `outdated` was current.
    async fn refresh(&self, outdated: &Arc<Layout>) -> Result<(), BackendError> {
        let _one_at_a_time = self.refreshing.lock().await;
        if !Arc::ptr_eq(outdated, &self.layout.load()) {
            return Ok(());
        }
        let mut candidates = self.nodes.connected();
        fastrand::shuffle(&mut candidates);
        // Seeds before other known nodes: an old address may belong to another cluster by now.
        for address in self.seeds.iter().chain(outdated.nodes.keys()) {
            if !candidates.contains(address) {
                candidates.push(address.clone());
            }
        }
        let answer = self.nodes.ask_layout(&candidates).await;
        // After a failure, a copy, so that the requests that waited for this one do not each ask.
        let layout = answer.as_ref().unwrap_or(outdated).clone();
        self.nodes.follow(&layout);
        if answer.is_ok() {
            self.connector.eras.saw_owners(&layout.owners);
        }
        self.layout.store(Arc::new(layout));
        answer.map(drop)
    }
}
