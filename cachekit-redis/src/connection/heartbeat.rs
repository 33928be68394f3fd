//! The checks that run for as long as a connection lives.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cachekit::backend::BackendError;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use redis::{Value, pipe};
use tokio::time::Instant;

use super::clock::ServerTime;
use super::socket::closed;
use super::{Connection, HEARTBEAT, Info, era, is_a_replica};
use crate::config::Topology;
use crate::error::{explain, unexpected_reply};

impl Connection {
    fn is_in_cluster(&self) -> bool {
        matches!(self.connector.config.topology, Topology::Cluster(_))
    }

    /// Notices silence, a change of role, a new era and a new cluster layout.
    async fn heartbeat(&self) -> Result<Never, BackendError> {
        let mut request = pipe();
        request.cmd("INFO").arg("replication").cmd("TIME");
        let mut layout = None;
        loop {
            if self.is_in_cluster() && self.tracked.initialized() {
                let (cluster,): (Info,) = self.ask(pipe().cmd("CLUSTER").arg("INFO")).await?;
                let epoch = cluster.get("cluster_current_epoch").map(str::to_owned);
                if layout
                    .replace(epoch.clone())
                    .is_some_and(|old| old != epoch)
                {
                    self.connector.tracking.reset();
                }
            }
            tokio::time::sleep(HEARTBEAT).await;
            let asked = std::time::Instant::now();
            let (replication, time): (Info, ServerTime) = self.ask(&request).await?;
            self.clock.correct(asked, time);
            // A cluster node may have been a replica from the start. Any other is now demoted.
            if replication.is_replica() && (!self.is_replica || self.tracked.initialized()) {
                return Err(is_a_replica(&self.address));
            }
            let era = era(&self.run_id, &replication);
            if self.era.swap(era, SeqCst) != era && self.tracked.initialized() {
                self.connector.tracking.reset();
            }
        }
    }

    /// Pings whenever a near cache asks. The reply proves that all earlier changes were reported.
    async fn confirm_on_demand(&self) -> Result<Never, BackendError> {
        self.tracking_began.notified().await;
        let mut demand = self.connector.tracking.demand();
        loop {
            demand.next().await;
            let sent = Instant::now();
            if self.is_in_cluster() {
                // A node that has been replaced redirects reads at once, but answers a PING.
                let (hello,): (Hello,) = self.ask(pipe().cmd("HELLO")).await?;
                if hello.get("role") != Some(&Value::BulkString(b"master".into())) {
                    return Err(is_a_replica(&self.address));
                }
            } else if self.ask::<(String,)>(pipe().cmd("PING")).await?.0 != "PONG" {
                return Err(explain(&self.address, &unexpected_reply()));
            }
            self.connector.tracking.answered(self.id, sent);
        }
    }
}

type Never = std::convert::Infallible;
type Hello = std::collections::HashMap<String, Value>;

/// Tells the near caches when a connection ends, even if its whole runtime is dropped.
pub(super) struct Supervised(pub Arc<Connection>);

impl Supervised {
    pub async fn run(self, driver: BoxFuture<'static, ()>) -> BackendError {
        let connection = &self.0;
        // In a set, each is polled only when it has been woken.
        let broken = connection.broken.wait();
        let checks = [
            broken
                .map(|()| Err(explain(&connection.address, &unexpected_reply())))
                .boxed(),
            connection.heartbeat().boxed(),
            connection.confirm_on_demand().boxed(),
        ];
        let mut checks = FuturesUnordered::from_iter(checks);
        tokio::select! {
            biased;
            () = driver => closed(&connection.address),
            Some(Err(error)) = checks.next() => error,
        }
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        // A check may have failed on a stray reply, which shifts all later ones.
        _ = self.0.broken.set(());
        self.0.connector.tracking.remove_connection(self.0.id);
    }
}
