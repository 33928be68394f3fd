//! One supervised connection to one server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use cachekit::backend::{BackendError, BackendErrorKind as Kind, Millis, Reply, Step};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, RedisResult, Value, cmd, pipe};
use tokio::sync::{Notify, OnceCell};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::builder::Shared;
use crate::clock::{Clock, ServerTime};
use crate::error::{explain, unexpected_reply, within};
use crate::info::Info;
use crate::script;
use crate::tracking::LinkId;
use crate::url::{Address, Topology};
use crate::wire::{Wire, closed, query};

/// The pause between two checks that a server is still what it was.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(250);

/// Keeps a connection working while it is polled, and ends with the reason that it no longer does.
pub(crate) type Supervisor = BoxFuture<'static, BackendError>;

pub(crate) struct Link {
    pub address: Address,
    shared: Arc<Shared>,
    connection: MultiplexedConnection,
    id: LinkId,
    run_id: String,
    is_replica: bool,
    history: AtomicU64,
    clock: Clock,
    /// Set before the first read that a near cache may keep: whether the server reports changes.
    tracked: OnceCell<bool>,
    tracking_began: Notify,
}

impl Link {
    pub async fn open(
        shared: &Arc<Shared>,
        address: &Address,
    ) -> Result<(Arc<Self>, Supervisor), BackendError> {
        let mut wire = Wire::to_server(shared, address).await?;
        let mut request = pipe();
        request.cmd("INFO").arg("server");
        request.cmd("INFO").arg("replication").cmd("TIME");
        let asked = std::time::Instant::now();
        let (server, replication, time): (Info, Info, ServerTime) = wire.ask(&request).await?;
        check_fitness(shared, address, &server, &replication)?;

        let run_id = server.get("run_id").unwrap_or_default().to_owned();
        let link = Arc::new(Self {
            address: wire.address,
            shared: Arc::clone(shared),
            connection: wire.connection,
            id: shared.tracking.add_link(),
            is_replica: replication.is_replica(),
            history: history(&run_id, &replication).into(),
            run_id,
            clock: Clock::new(asked, time),
            tracked: OnceCell::new(),
            tracking_began: Notify::new(),
        });
        let supervised = Supervised(Arc::clone(&link));
        Ok((link, supervised.run(wire.driver).boxed()))
    }

    pub fn era(&self) -> u64 {
        if self.shared.keep_warm {
            0
        } else {
            self.history.load(SeqCst)
        }
    }

    pub fn now(&self) -> Millis {
        self.clock.now()
    }

    /// Sends `command`, right after `ASKING` if a cluster node redirected it here. A server's
    /// refusal comes back as a value.
    pub async fn send(&self, command: &Cmd, asking: bool) -> RedisResult<Value> {
        let mut connection = self.connection.clone();
        if !asking {
            return connection.send_packed_command(command).await;
        }
        let mut both = pipe();
        both.cmd("ASKING").add_command(command.clone());
        let replies = connection.send_packed_commands(&both, 0, 2).await?;
        match <[Value; 2]>::try_from(replies) {
            Ok([refusal @ Value::ServerError(_), _]) => Ok(refusal),
            Ok([_, reply]) => Ok(reply),
            Err(_) => Err(unexpected_reply()),
        }
    }

    pub async fn apply(&self, steps: &[&Step]) -> RedisResult<Vec<Reply>> {
        let send = |request| async move { self.send(&request, false).await };
        script::apply(steps, send).await
    }

    /// Sends a read, whose keys the server will then report to any near cache.
    pub async fn read(&self, command: &Cmd, asking: bool) -> RedisResult<Value> {
        let tracking = &self.shared.tracking;
        if !tracking.is_wanted() || !*self.tracked.get_or_try_init(|| self.track()).await? {
            return self.send(command, asking).await;
        }
        let sent = Instant::now();
        let reply = self.send(command, asking).await?;
        if matches!(reply, Value::Array(_)) {
            tracking.answered(self.id, sent);
        }
        Ok(reply)
    }

    async fn track(&self) -> RedisResult<bool> {
        let mut request = cmd("CLIENT");
        request.arg("TRACKING").arg("ON");
        let refusal = self.send(&request, false).await?.extract_error().err();
        if let Some(refusal) = &refusal {
            // A busy server will agree later.
            if matches!(refusal.code(), Some("BUSY" | "LOADING")) {
                return Err(refusal.clone());
            }
            let error = explain(&self.address, refusal);
            tracing::warn!(target: "cachekit", %error, "no near cache: CLIENT TRACKING was refused");
        } else {
            self.tracking_began.notify_one();
        }
        self.shared.tracking.begin_reads(self.id, refusal.is_none());
        Ok(refusal.is_none())
    }

    async fn ask<T: redis::FromRedisValue>(
        &self,
        request: &redis::Pipeline,
    ) -> Result<T, BackendError> {
        let mut connection = self.connection.clone();
        let answer = query(&mut connection, &self.address, request);
        within(self.shared.connection_timeout, &self.address, answer).await
    }

    fn is_in_cluster(&self) -> bool {
        matches!(self.shared.topology, Topology::Cluster(_))
    }

    /// Notices silence, a change of role, a new history and a new cluster layout.
    async fn keep_beating(&self) -> Result<Never, BackendError> {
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
                    self.shared.tracking.reset();
                }
            }
            tokio::time::sleep(HEARTBEAT).await;
            let asked = std::time::Instant::now();
            let (replication, time): (Info, ServerTime) = self.ask(&request).await?;
            self.clock.correct(asked, time);
            // Only cluster nodes are accepted as replicas, and one may be promoted under us.
            if replication.is_replica() && (!self.is_replica || self.tracked.initialized()) {
                return Err(is_a_replica(&self.address));
            }
            let history = history(&self.run_id, &replication);
            if self.history.swap(history, SeqCst) != history && self.tracked.initialized() {
                self.shared.tracking.reset();
            }
        }
    }

    /// Proves to the near caches, whenever one asks, that no report of a change is on its way.
    async fn keep_confirming(&self) -> Result<Never, BackendError> {
        self.tracking_began.notified().await;
        let mut demand = self.shared.tracking.demand();
        loop {
            demand.next().await;
            let sent = Instant::now();
            if self.is_in_cluster() {
                // A node that has been replaced redirects reads at once, but answers a PING.
                let (hello,): (Hello,) = self.ask(pipe().cmd("HELLO")).await?;
                if hello.get("role") != Some(&Value::BulkString(b"master".into())) {
                    return Err(is_a_replica(&self.address));
                }
            } else {
                self.ask::<()>(pipe().cmd("PING")).await?;
            }
            self.shared.tracking.answered(self.id, sent);
        }
    }
}

type Never = std::convert::Infallible;
type Hello = std::collections::HashMap<String, Value>;

/// Tells the near caches when a link ends, even if it ends with its runtime.
struct Supervised(Arc<Link>);

impl Supervised {
    async fn run(self, driver: BoxFuture<'static, ()>) -> BackendError {
        let link = &self.0;
        // In a set, these are polled only when their own time has come.
        let chores = [link.keep_beating().boxed(), link.keep_confirming().boxed()];
        let mut chores = FuturesUnordered::from_iter(chores);
        tokio::select! {
            biased;
            () = driver => closed(&link.address),
            Some(Err(error)) = chores.next() => error,
        }
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        self.0.shared.tracking.remove_link(self.0.id);
    }
}

/// A restart changes the run id; a promotion, or a copy of another server, the replication id.
fn history(run_id: &str, replication: &Info) -> u64 {
    let replication_id = replication.get("master_replid").unwrap_or_default();
    xxh3_64(format!("{run_id} {replication_id}").as_bytes())
}

fn check_fitness(
    shared: &Shared,
    address: &Address,
    server: &Info,
    replication: &Info,
) -> Result<(), BackendError> {
    let wants_cluster = matches!(shared.topology, Topology::Cluster(_));
    let mismatch = match server.get("redis_mode").or(server.get("server_mode")) {
        Some("sentinel") => "is a sentinel: use a redis+sentinel:// URL",
        Some("cluster") if !wants_cluster => "is a cluster node: use a redis+cluster:// URL",
        _ if replication.is_replica() && !wants_cluster => return Err(is_a_replica(address)),
        _ if server.get("run_id").is_none() && !shared.keep_warm => {
            "reports no run_id, so its restarts would go unseen: `keep_warm` accepts that"
        }
        _ => return Ok(()),
    };
    let message = format!("{address} {mismatch}");
    Err(BackendError::new(Kind::Other, message))
}

fn is_a_replica(address: &Address) -> BackendError {
    let message = format!("{address} is a read-only replica");
    BackendError::new(Kind::ReadOnly, message)
}
