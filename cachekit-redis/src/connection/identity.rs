//! Which server a connection has reached, whether a cache can use it, and its era.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cachekit::backend::{BackendError, BackendErrorKind as Kind};
use xxhash_rust::xxh3::xxh3_64;

use super::Connector;
use super::eras::Sighting;
use super::info::Info;
use super::socket::Socket;
use super::socket::likely_cause_of_close;
use crate::config::{Address, Config, Topology};
use crate::error::Failure;
use crate::resp::Value;
use crate::transport::{ServerTime, Transport, server_time};

/// What stays the same for as long as a connection lives.
pub(super) struct Identity {
    run_id: String,
    pub is_replica: bool,
    started: Option<Instant>,
    /// Why a near cache cannot rely on the server's reports, if it cannot.
    pub obstacle_to_tracking: Option<String>,
}

impl Identity {
    /// Asks the server, and sets the socket's clock and route. Also returns the server's reply to
    /// `INFO replication`.
    pub async fn ask(
        socket: &mut Socket,
        connector: &Connector,
    ) -> Result<(Self, Info), BackendError> {
        let (asked, transport) = (Instant::now(), Arc::clone(&socket.transport));
        let own_address = socket.own_address.clone();
        let both = async {
            let is_direct = is_direct(&transport, own_address, &connector.config);
            let (answers, is_direct) =
                tokio::join!(biased; describe(&transport, &connector.config), is_direct);
            Ok((answers?, is_direct))
        };
        let ((server, replication, time), is_direct) = socket.drive(both).await?;
        transport.clock.correct(asked, time);
        transport.plain.set_has_ifeq(server.has_ifeq());
        check_usable(&connector.config, &transport.address, &server, &replication)?;
        let route = socket.find_route(connector, (&server, &replication), is_direct);
        transport.set_route(route.await?);
        let uptime = server.get("uptime_in_seconds").and_then(|n| n.parse().ok());
        let identity = Self {
            run_id: server.get("run_id").unwrap_or_default().to_owned(),
            is_replica: replication.is_replica(),
            started: uptime.and_then(|uptime| asked.checked_sub(Duration::from_secs(uptime))),
            obstacle_to_tracking: obstacle_to_tracking(&server, &transport),
        };
        Ok((identity, replication))
    }

    /// A restart changes the run id; a promotion, or a copy of another server, the replication id.
    ///
    /// So does a backup by `redis-cli --rdb`. But a server that has copied a lagging replica can
    /// give just the same answers afterwards, so that change must count too.
    pub fn sighting(&self, address: &Address, replication: &Info, asked: Instant) -> Sighting {
        let replication_id = replication.get("master_replid").unwrap_or_default();
        Sighting {
            address: address.clone(),
            run_id: self.run_id.clone(),
            era: xxh3_64(format!("{} {replication_id}", self.run_id).as_bytes()),
            started: self.started,
            was_promoted: replication.was_promoted(),
            asked,
        }
    }

    pub fn is_same_process(&self, other: &Self) -> bool {
        self.run_id == other.run_id
    }
}

fn obstacle_to_tracking(server: &Info, transport: &Transport) -> Option<String> {
    let (product, _) = server.product();
    if transport.is_sharded() {
        Some("may be several shards, and no one reply confirms the reports of all".into())
    } else if !matches!(product, "Redis" | "Valkey") {
        Some(format!(
            "is {product}, whose reports are not known to precede its later replies"
        ))
    } else if !matches!(server.redis_version()[..], [6, 2, (7..)] | [(7..), ..]) {
        // The report of a key that expires during a command can land inside the reply. KeyDB, which
        // calls itself 6.3, has that bug too.
        Some("lacks a fix that tracking needs: upgrade to Redis 6.2.7 or later".into())
    } else {
        None
    }
}

/// `INFO server`, `INFO replication` and `TIME`.
async fn describe(
    transport: &Transport,
    config: &Config,
) -> Result<(Info, Info, ServerTime), Failure> {
    let questions = [&["INFO", "server"][..], &["INFO", "replication"], &["TIME"]];
    let answers = transport.ask(questions, |[server, replication, time]| {
        Some((
            Info::new(&server)?,
            Info::new(&replication)?,
            server_time(&time)?,
        ))
    });
    answers.await.map_err(|failure| match failure {
        Failure::Ended(cause) if cause.kind() == Kind::Unreachable => {
            let message = format!(
                "{cause}, at the command INFO. {}, and so does twemproxy, which a cache cannot use",
                likely_cause_of_close(config)
            );
            Failure::Ended(BackendError::new(Kind::Unreachable, message))
        }
        other => other,
    })
}

/// Whether the server knows its client by this socket's own address, which rules out a proxy.
async fn is_direct(transport: &Transport, own_address: String, config: &Config) -> bool {
    let is_ours = move |[client]: [Value; 1]| {
        let mut fields = client.text().unwrap_or_default().split(' ');
        Some(fields.any(|field| field.strip_prefix("addr=") == Some(&own_address)))
    };
    matches!(config.topology, Topology::Standalone(_))
        && matches!(
            transport.ask([&["CLIENT", "INFO"]], is_ours).await,
            Ok(true)
        )
}

fn check_usable(
    config: &Config,
    address: &Address,
    server: &Info,
    replication: &Info,
) -> Result<(), BackendError> {
    let wants_cluster = matches!(config.topology, Topology::Cluster(_));
    let (product, version) = server.product();
    let mismatch = match server.get("redis_mode").or(server.get("server_mode")) {
        Some("sentinel") => "is a sentinel: use a redis+sentinel:// URL",
        Some("cluster") if !wants_cluster => "is a cluster node: use a redis+cluster:// URL",
        _ if replication.is_replica() && !wants_cluster => return Err(is_a_replica(address)),
        _ if replication.get("role") == Some("active-replica") => {
            "is an active replica, which hears of its peer's evictions late: use a plain primary"
        }
        _ if server.is_too_old() => &format!("is {product} {version}: a cache needs 6.2 or later"),
        _ => return Ok(()),
    };
    let message = format!("{address} {mismatch}");
    Err(BackendError::new(Kind::Other, message))
}

pub(super) fn is_a_replica(address: &Address) -> BackendError {
    let message = format!("{address} is a read-only replica");
    BackendError::new(Kind::ReadOnly, message)
}
