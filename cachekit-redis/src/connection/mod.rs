//! A connection to one server, and the heartbeat that checks it.

mod clock;
mod info;
mod socket;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use cachekit::backend::{BackendError, BackendErrorKind as Kind, Reading, Reply, Step};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, RedisResult, Value, cmd, pipe};
use tokio::sync::{Notify, OnceCell};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use self::clock::{Clock, ServerTime};
pub(crate) use self::info::Info;
pub(crate) use self::socket::{HEAD_START, Socket, after};
use self::socket::{closed, query};
use crate::config::{Address, Config, Topology};
use crate::error::{explain, unexpected_reply, within};
use crate::script;
use crate::tracking::{ConnectionId, Tracking};

/// The pause between two checks that a server still answers, in the same role and era.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(250);
/// Spares a server that refuses the login a stream of handshakes.
pub(crate) const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(50);

/// Must be polled for a connection to work. It ends, with the cause, when the connection fails.
pub(crate) type Supervisor = BoxFuture<'static, BackendError>;

/// What is needed to open a connection.
pub(crate) struct Connector {
    pub config: Config,
    pub tracking: Tracking,
}

pub(crate) struct Connection {
    pub address: Address,
    connector: Arc<Connector>,
    socket: MultiplexedConnection,
    id: ConnectionId,
    run_id: String,
    is_replica: bool,
    era: AtomicU64,
    clock: Clock,
    /// Whether the server reports changes. Set before the first read that a near cache may keep.
    tracked: OnceCell<bool>,
    tracking_began: Notify,
}

impl Connection {
    pub async fn open(
        connector: &Arc<Connector>,
        address: &Address,
    ) -> Result<(Arc<Self>, Supervisor), BackendError> {
        let mut socket = Socket::to_server(connector, address).await?;
        let mut request = pipe();
        request.cmd("INFO").arg("server");
        request.cmd("INFO").arg("replication").cmd("TIME");
        let asked = std::time::Instant::now();
        let (server, replication, time): (Info, Info, ServerTime) = socket.ask(&request).await?;
        check_usable(&connector.config, address, &server, &replication)?;

        let run_id = server.get("run_id").unwrap_or_default().to_owned();
        let connection = Arc::new(Self {
            address: socket.address,
            connector: Arc::clone(connector),
            socket: socket.connection,
            id: connector.tracking.add_connection(),
            is_replica: replication.is_replica(),
            era: era(&run_id, &replication).into(),
            run_id,
            clock: Clock::new(asked, time),
            tracked: OnceCell::new(),
            tracking_began: Notify::new(),
        });
        let supervised = Supervised(Arc::clone(&connection));
        Ok((connection, supervised.run(socket.driver).boxed()))
    }

    /// Sends `command`, right after `ASKING` if a cluster node redirected it here. A server's
    /// refusal comes back as a value.
    async fn send(&self, command: &Cmd, asking: bool) -> RedisResult<Value> {
        let mut connection = self.socket.clone();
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

    pub async fn apply(&self, steps: &[&Step], asking: bool) -> RedisResult<Vec<Reply>> {
        let send = |request| async move { self.send(&request, asking).await };
        script::apply(steps, send).await
    }

    /// Reads `keys`. If there is a near cache, the server will report their next change.
    pub async fn read(&self, keys: &[&[u8]], asking: bool) -> RedisResult<Vec<Reading>> {
        let size: usize = keys.iter().map(|key| key.len()).sum();
        let mut request = Cmd::with_capacity(1 + keys.len(), 4 + size);
        // Even for one key: unlike `GET`, it finds nothing at a key of another type.
        request.arg("MGET");
        for key in keys {
            request.arg(*key);
        }
        let tracking = &self.connector.tracking;
        let is_tracked =
            tracking.is_wanted() && *self.tracked.get_or_try_init(|| self.track()).await?;
        let sent = is_tracked.then(Instant::now);
        let found = match self.send(&request, asking).await? {
            Value::Array(found) if found.len() == keys.len() => found,
            Value::ServerError(refusal) => return Err(refusal.into()),
            _ => return Err(unexpected_reply()),
        };
        if let Some(sent) = sent {
            tracking.answered(self.id, sent);
        }
        let keep_warm = self.connector.config.keep_warm;
        let era = if keep_warm { 0 } else { self.era.load(SeqCst) };
        let now = self.clock.now();
        let readings = found.into_iter().map(|found| match found {
            Value::BulkString(bytes) => Some(bytes.into()),
            _ => None,
        });
        Ok(readings.map(|bytes| Reading { bytes, era, now }).collect())
    }

    async fn track(&self) -> RedisResult<bool> {
        let mut request = cmd("CLIENT");
        request.arg("TRACKING").arg("ON");
        let refusal = self.send(&request, false).await?.extract_error().err();
        if let Some(refusal) = &refusal {
            // Not a lasting refusal, so the next read asks again.
            if matches!(refusal.code(), Some("BUSY" | "LOADING")) {
                return Err(refusal.clone());
            }
            let error = explain(&self.address, refusal);
            tracing::warn!(target: "cachekit", %error, "no near cache: CLIENT TRACKING was refused");
        } else {
            self.tracking_began.notify_one();
        }
        self.connector
            .tracking
            .begin_reads(self.id, refusal.is_none());
        Ok(refusal.is_none())
    }

    pub async fn ask<T: redis::FromRedisValue>(
        &self,
        request: &redis::Pipeline,
    ) -> Result<T, BackendError> {
        let mut connection = self.socket.clone();
        let answer = query(&mut connection, &self.address, request);
        within(
            self.connector.config.connection_timeout,
            &self.address,
            answer,
        )
        .await
    }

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
            } else {
                self.ask::<()>(pipe().cmd("PING")).await?;
            }
            self.connector.tracking.answered(self.id, sent);
        }
    }
}

type Never = std::convert::Infallible;
type Hello = std::collections::HashMap<String, Value>;

/// Tells the near caches when a connection ends, even if its whole runtime is dropped.
struct Supervised(Arc<Connection>);

impl Supervised {
    async fn run(self, driver: BoxFuture<'static, ()>) -> BackendError {
        let connection = &self.0;
        // In a set, each is polled only when it has been woken.
        let checks = [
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
        self.0.connector.tracking.remove_connection(self.0.id);
    }
}

/// A restart changes the run id; a promotion, or a copy of another server, the replication id.
fn era(run_id: &str, replication: &Info) -> u64 {
    let replication_id = replication.get("master_replid").unwrap_or_default();
    xxh3_64(format!("{run_id} {replication_id}").as_bytes())
}

fn check_usable(
    config: &Config,
    address: &Address,
    server: &Info,
    replication: &Info,
) -> Result<(), BackendError> {
    let wants_cluster = matches!(config.topology, Topology::Cluster(_));
    let mismatch = match server.get("redis_mode").or(server.get("server_mode")) {
        Some("sentinel") => "is a sentinel: use a redis+sentinel:// URL",
        Some("cluster") if !wants_cluster => "is a cluster node: use a redis+cluster:// URL",
        _ if replication.is_replica() && !wants_cluster => return Err(is_a_replica(address)),
        _ if server.get("run_id").is_none() && !config.keep_warm => {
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
