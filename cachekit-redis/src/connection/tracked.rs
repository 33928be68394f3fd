//! The connection on which a server reports changes to the keys that near caches hold.
//!
//! A report precedes any later reply on it, so each reply proves that earlier changes have been heard.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use cachekit::backend::{BackendError, BackendErrorKind, Reading};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::heartbeat::supervise;
use super::ownership::{Ownership, QUESTIONS};
use super::{Connection, HEARTBEAT, Link, Socket, Supervisor, is_pong};
use crate::config::Topology;
use crate::error::Failure;
use crate::tracking::ConnectionId;
use crate::transport::Part;

#[derive(Clone)]
pub(super) struct Tracked {
    connection: Arc<Connection>,
    id: ConnectionId,
}

impl Tracked {
    /// Leads to the server that `sibling` has reached.
    pub fn link(
        sibling: &Arc<Connection>,
    ) -> (Link<Self>, impl Future<Output = Infallible> + use<>) {
        let (first, second) = (Arc::clone(sibling), Arc::clone(sibling));
        Link::new(
            move || Self::is_needed_as_witness(Arc::clone(&first)),
            move || Self::open(Arc::clone(&second)),
        )
    }

    /// Completes once another runtime tracks keys at this server. Only a second connection can show
    /// that such a runtime is blocked, and let the near cache go on without it.
    async fn is_needed_as_witness(sibling: Arc<Connection>) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if sibling
                .connector
                .tracking
                .has_keys_at(&sibling.transport.address)
            {
                return;
            }
        }
    }

    async fn open(sibling: Arc<Connection>) -> Result<(Self, Supervisor), BackendError> {
        let (connector, address) = (&sibling.connector, &sibling.transport.address);
        let explain = |step: &str, error: BackendError| {
            let message = format_args!("changes cannot be tracked: {step}{error}");
            BackendError::new(error.kind(), message)
        };
        if let Some(why) = &sibling.identity.obstacle_to_tracking {
            let error = BackendError::new(BackendErrorKind::Other, format!("{address} {why}"));
            return Err(explain("", error));
        }
        let mut socket = Socket::to_server(connector, address).await?;
        let connection = Arc::new(Connection::new(connector, &mut socket).await?);
        connection.check_matches(&sibling)?;
        let resp3 = socket.ask([&["HELLO", "3"]], |[hello]| hello.list().map(drop));
        resp3.await.map_err(|error| explain("RESP3: ", error))?;
        let tracking = socket.tell(&["CLIENT", "TRACKING", "ON"]).await;
        tracking.map_err(|error| explain("CLIENT TRACKING: ", error))?;
        // Confirmations need it, and an ACL may forbid it.
        let pong = socket.ask([&["PING"]], is_pong).await;
        pong.map_err(|error| explain("PING: ", error))?;

        let id = connector.tracking.add_connection(address);
        let tracked = Self { connection, id };
        let registration = Registration(tracked.clone());
        let confirmations = match tracked.is_in_cluster() {
            true => {
                let ownership = socket.ask(QUESTIONS, Ownership::new).await?;
                tracked.clone().confirm_ownership(ownership).boxed()
            }
            false => tracked.clone().confirm_on_demand().boxed(),
        };
        let heartbeat = Arc::clone(&tracked.connection).heartbeat(true).boxed();
        let checks = [heartbeat, confirmations];
        let supervisor = async move {
            let _registration = registration;
            supervise(checks, [socket.driver]).await
        };
        Ok((tracked, supervisor.boxed()))
    }

    pub async fn read(&self, keys: &[Bytes], asking: bool) -> Result<Vec<Reading>, Failure> {
        let tracking = &self.connection.connector.tracking;
        let sent = tracking.begin_read(self.id);
        let heads = self
            .connection
            .transport
            .read(keys, Part::Head, asking)
            .await?;
        if !self.is_in_cluster() {
            tracking.answered(self.id, sent);
        }
        Ok(heads)
    }

    fn is_in_cluster(&self) -> bool {
        matches!(
            self.connection.connector.config.topology,
            Topology::Cluster(_)
        )
    }

    /// Pings whenever a near cache asks.
    async fn confirm_on_demand(self) -> Result<Infallible, BackendError> {
        let (connection, tracking) = (&self.connection, &self.connection.connector.tracking);
        let mut demand = tracking.demand();
        loop {
            demand.next().await;
            let sent = Instant::now();
            connection.ping().await?;
            tracking.answered(self.id, sent);
        }
    }

    /// Confirms for a cluster's node, whenever a near cache asks and at each heartbeat.
    async fn confirm_ownership(self, mut known: Ownership) -> Result<Infallible, BackendError> {
        let (connection, tracking) = (&self.connection, &self.connection.connector.tracking);
        let mut demand = tracking.demand();
        loop {
            _ = tokio::time::timeout(HEARTBEAT, demand.next()).await;
            let sent = Instant::now();
            let current = connection.ask(QUESTIONS, Ownership::new).await?;
            if current != known {
                known = current;
                tracking.reset();
            }
            tracking.answered(self.id, sent);
        }
    }
}

/// Tells the near caches when the connection ends, even if its whole runtime is dropped.
struct Registration(Tracked);

impl Drop for Registration {
    fn drop(&mut self) {
        let Tracked { connection, id } = &self.0;
        connection.connector.tracking.remove_connection(*id);
    }
}
