//! Connections: how they are opened, checked and replaced.

mod attempts;
mod dial;
mod eras;
mod heartbeat;
mod identity;
mod info;
mod link;
mod movable;
mod ownership;
mod routes;
#[cfg(test)]
mod schedules;
mod server;
mod shards;
mod socket;
mod steps;
mod timeout;
mod tracked;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::future::BoxFuture;

use self::attempts::Attempts;
pub(crate) use self::dial::HEAD_START;
pub(crate) use self::eras::{Eras, Owner};
use self::identity::Identity;
pub(crate) use self::info::Info;
pub(crate) use self::link::{Connected, Link};
pub(crate) use self::server::{Reads, Server};
pub(crate) use self::shards::Due;
use self::shards::Shards;
pub(crate) use self::socket::Socket;
use self::timeout::within;
use crate::config::Config;
use crate::resp::Value;
use crate::tracking::Tracking;
use crate::transport::Transport;

/// The pause between two checks that a server still answers, in the same role and era.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(250);

/// Must be polled for a connection to work. It ends, with the cause, when the connection fails.
pub(crate) type Supervisor = BoxFuture<'static, BackendError>;

/// What is needed to open a connection.
pub(crate) struct Connector {
    pub config: Config,
    pub tracking: Arc<Tracking>,
    pub attempts: Attempts,
    pub eras: Arc<Eras>,
    pub shards: Shards,
}

/// A socket to a server that a cache can use.
pub(crate) struct Connection {
    connector: Arc<Connector>,
    transport: Arc<Transport>,
    identity: Identity,
    /// The server's era, even if `keep_warm` hides it from the cache.
    era: AtomicU64,
}

impl Connection {
    async fn new(connector: &Arc<Connector>, socket: &mut Socket) -> Result<Self, BackendError> {
        let asked = Instant::now();
        let (identity, replication) = Identity::ask(socket, connector).await?;
        let connection = Self {
            connector: Arc::clone(connector),
            transport: Arc::clone(&socket.transport),
            identity,
            era: AtomicU64::new(0),
        };
        connection.follow_era(&replication, asked);
        Ok(connection)
    }

    /// Fails unless both connections lead the same way to the same server.
    fn check_matches(&self, other: &Self) -> Result<(), BackendError> {
        let are_sharded = [self, other].map(|one| one.transport.is_sharded());
        if are_sharded == [true; 2]
            || (are_sharded == [false; 2] && self.identity.is_same_process(&other.identity))
        {
            return Ok(());
        }
        let address = &self.transport.address;
        let message = format!("two connections to {address} reached different servers");
        Err(BackendError::new(BackendErrorKind::Unreachable, message))
    }

    /// Takes the reply to `INFO replication`. Returns whether the era is a new one.
    fn follow_era(&self, replication: &Info, asked: Instant) -> bool {
        // What an endpoint says of itself is no guide to its shards, and may differ each time.
        if self.transport.is_sharded() {
            return false;
        }
        let sighting = (self.identity).sighting(&self.transport.address, replication, asked);
        let era = sighting.era;
        if !replication.is_replica() {
            self.connector.eras.saw(sighting);
        }
        if !self.connector.config.keep_warm {
            self.transport.set_era(era);
        }
        self.era.swap(era, std::sync::atomic::Ordering::SeqCst) != era
    }

    /// Like [`Transport::ask`], and waits for only as long as the connection moves bytes.
    pub async fn ask<const N: usize, T: Send + 'static>(
        &self,
        commands: [&[&str]; N],
        decode: impl FnOnce([Value; N]) -> Option<T> + Send + 'static,
    ) -> Result<T, BackendError> {
        let (transport, limit) = (&self.transport, self.connector.config.connection_timeout);
        let answer = async { Ok(transport.ask(commands, decode).await?) };
        within(limit, Some(&transport.traffic), &transport.address, answer).await
    }

    pub async fn ping(&self) -> Result<(), BackendError> {
        self.ask([&["PING"]], is_pong).await
    }

    /// A server that has the script never asks for its source, which hides a refusal of `EVAL`.
    pub async fn try_eval(&self, keys: &[&str]) -> Result<(), BackendError> {
        let count = keys.len().to_string();
        let command = [&["EVAL", "return 1", &count], keys].concat();
        let is_one = |[reply]: [Value; 1]| (reply.number::<u8>()? == 1).then_some(());
        self.ask([&command], is_one).await
    }
}

fn is_pong([reply]: [Value; 1]) -> Option<()> {
    reply.is_status("PONG").then_some(())
}
