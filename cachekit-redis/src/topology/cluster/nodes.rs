//! The connections to a cluster's nodes, each opened when it is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use cachekit::backend::{BackendError, BackendErrorKind, Delay};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::Layout;
use crate::config::Address;
use crate::connection::{Connector, HEAD_START, Link, Server};
use crate::resp::Value;

pub(crate) struct Nodes {
    connector: Arc<Connector>,
    all: ArcSwap<BTreeMap<Address, Arc<Node>>>,
    /// Held for each change to `all`.
    changing: Mutex<()>,
    /// Nodes may disagree on a node's address, but not on its id.
    ids: Mutex<BTreeMap<Address, String>>,
}

/// Dropping it closes its connections.
pub(super) type Node = Link<Server>;

impl Nodes {
    pub fn new(connector: &Arc<Connector>) -> Self {
        Self {
            connector: Arc::clone(connector),
            all: ArcSwap::default(),
            changing: Mutex::default(),
            ids: Mutex::default(),
        }
    }

    pub(super) fn get(&self, address: &Address) -> Arc<Node> {
        let known = self.all.load().get(address).cloned();
        known.unwrap_or_else(|| {
            let new = || Arc::new(link(Arc::clone(&self.connector), address.clone()));
            self.change(|all| Arc::clone(all.entry(address.clone()).or_insert_with(new)))
        })
    }

    /// `None` unless the node is connected. It writes to no count that other threads share.
    pub(super) fn with_server<R>(
        &self,
        address: &Address,
        with: impl FnOnce(&Server) -> Option<R>,
    ) -> Option<R> {
        self.all.load().get(address)?.with_current(with)
    }

    fn change<R>(&self, change: impl FnOnce(&mut BTreeMap<Address, Arc<Node>>) -> R) -> R {
        let _one_at_a_time = self.changing.lock();
        let mut all = BTreeMap::clone(&self.all.load());
        let result = change(&mut all);
        self.all.store(Arc::new(all));
        result
    }

    /// The id of the node that any recent layout had at `address`.
    pub(super) fn id_of(&self, address: &Address) -> Option<String> {
        self.ids.lock().get(address).cloned()
    }

    /// Forgets the addresses of the nodes that `layout` does not list.
    pub(super) fn forget_ids_except(&self, layout: &Layout) {
        let listed = BTreeSet::from_iter(layout.nodes.values());
        self.ids.lock().retain(|_, id| listed.contains(id));
    }

    pub(super) fn connected(&self) -> Vec<Address> {
        let mut all = BTreeMap::clone(&self.all.load());
        all.retain(|_, node| node.current().is_some());
        all.into_keys().collect()
    }

    /// The worst delay among the nodes that any request is waiting for.
    pub fn delay(&self, period: Duration) -> Delay {
        let all = self.all.load();
        let in_use = all.iter().filter(|(_, node)| {
            // Any other request holds its node until it is answered.
            node.current()
                .is_some_and(|server| server.has_queued_callers())
                || Arc::strong_count(node) > 1
        });
        let delays = Vec::from_iter(in_use.map(|(address, node)| match node.current() {
            Some(server) => server.delay(period),
            None => self.connector.attempts.delay(Some(address)),
        }));
        let mut worst_first = [Delay::Silent, Delay::Connecting].into_iter();
        (worst_first.find(|delay| delays.contains(delay))).unwrap_or(Delay::Busy)
    }

    /// Connects to the primaries of `layout`, and disconnects from nodes that it does not list.
    pub(super) fn follow(&self, layout: &Layout) {
        self.change(|all| all.retain(|address, _| layout.nodes.contains_key(address)));
        let nodes = layout.nodes.keys().cloned().collect();
        self.connector.attempts.forget_nodes_except(&nodes);
        for primary in layout.primaries() {
            self.get(primary).start();
        }
    }

    /// The layout according to the first of `candidates` to answer. The next is asked as soon as
    /// one fails or is slow.
    pub async fn ask_layout(&self, candidates: &[Address]) -> Result<Layout, BackendError> {
        let (mut unasked, mut answers) = (candidates.iter(), FuturesUnordered::new());
        let mut failures = Vec::new();
        while failures.len() < candidates.len() {
            answers.extend(unasked.next().map(|address| self.layout_of(address)));
            match tokio::time::timeout(HEAD_START, answers.next()).await {
                Ok(Some(Ok(layout))) => return Ok(layout),
                Ok(Some(Err(failure))) => failures.push(failure),
                Ok(None) | Err(_) => {}
            }
        }
        // A wrong password says more than a node that is down.
        let is_unreachable = |error: &BackendError| error.kind() == BackendErrorKind::Unreachable;
        let failure = failures.into_iter().min_by_key(is_unreachable);
        Err(failure.unwrap_or_else(|| unserved("the cluster")))
    }

    async fn layout_of(&self, address: &Address) -> Result<Layout, BackendError> {
        let node = self.get(address);
        let server = node.connected().await?;
        let slots = |[reply]: [Value; 1]| Some(reply.list()?.to_vec());
        let reply = server.evictions.ask([&["CLUSTER", "SLOTS"]], slots).await?;
        let layout = Some(Layout::new(&reply, address)).filter(|layout| !layout.nodes.is_empty());
        let layout = layout.ok_or_else(|| unserved(address))?;
        self.ids.lock().extend(layout.nodes.clone());
        Ok(layout)
    }
}

pub(super) fn unserved(asked: impl std::fmt::Display) -> BackendError {
    let message = format!("{asked} knows of no node that serves a slot");
    BackendError::new(BackendErrorKind::Unreachable, message)
}

fn link(connector: Arc<Connector>, address: Address) -> Node {
    Link::spawn(std::future::pending, move || {
        let (connector, address) = (Arc::clone(&connector), address.clone());
        async move {
            let (attempts, limit) = (&connector.attempts, connector.config.connection_timeout);
            let attempt = Server::connect(&connector, &address);
            attempts.run(Some(&address), limit, attempt).await
        }
    })
}
