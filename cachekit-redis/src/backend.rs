//! The backend that a cache is built on.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use cachekit::NearCache;
use cachekit::backend::{
    Backend, BackendError, BackendFuture, Delay, Monitor, Reading, Reply, Request, Step, Ticket,
    Waiter, Watcher,
};

use crate::config::{Config, Topology};
use crate::connection::{Connector, Due, Eras, Reads};
use crate::session::Sessions;
use crate::topology::Primaries;
use crate::{ServerReport, ping, report, scan};

/// Keeps a cache's entries in Redis 6.2 or later, or in Valkey.
///
/// Clones share their connections, so several caches can use one backend. The connections close
/// when the last clone is dropped.
#[derive(Clone)]
pub struct RedisBackend {
    connector: Arc<Connector>,
    sessions: Arc<Sessions>,
}

impl RedisBackend {
    pub(crate) fn new(config: Config) -> Self {
        let connector = Connector {
            eras: Arc::new(Eras::new(&config)),
            shards: Default::default(),
            config,
            tracking: Default::default(),
            attempts: Default::default(),
        };
        Self {
            connector: Arc::new(connector),
            sessions: Arc::default(),
        }
    }

    /// Describes each server that holds entries, over connections of its own. It changes nothing,
    /// and works where `CONFIG` is forbidden.
    ///
    /// ```no_run
    /// # async fn check(backend: cachekit_redis::RedisBackend) -> Result<(), Box<dyn std::error::Error>> {
    /// for server in backend.servers().await? {
    ///     for concern in &server.concerns {
    ///         println!("{}: {concern}", server.address);
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn servers(&self) -> Result<Vec<ServerReport>, BackendError> {
        report::survey(&self.connector).await
    }

    /// Tries on each primary what a near cache needs, and returns the cause for each that lacks it.
    ///
    /// It writes one short-lived key that starts with `prefix`: a namespace and its `:`.
    ///
    /// ```no_run
    /// # async fn check(backend: cachekit_redis::RedisBackend) -> Result<(), Box<dyn std::error::Error>> {
    /// for cause in backend.near_cache_obstacles("shop:").await? {
    ///     println!("no near cache: {cause}");
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn near_cache_obstacles(
        &self,
        prefix: &str,
    ) -> Result<Vec<BackendError>, BackendError> {
        report::near_cache_obstacles(&self.connector, prefix).await
    }

    /// Calls `found` with the name and the value's length of each string key that starts with
    /// `prefix`, on every primary. It needs the ACL permissions `+scan +strlen`.
    ///
    /// As with Redis's `SCAN`, a key may be missed or found twice if keys change meanwhile.
    ///
    /// ```no_run
    /// # async fn count(backend: cachekit_redis::RedisBackend) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut bytes = 0;
    /// backend.scan("shop:product:", |_name, length| bytes += length).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn scan(
        &self,
        prefix: &str,
        found: impl FnMut(&[u8], u64),
    ) -> Result<(), BackendError> {
        scan::scan(&self.connector, prefix, found).await
    }

    async fn read_keys(
        &self,
        keys: Vec<Bytes>,
        reads: Reads,
    ) -> Result<Vec<Reading>, BackendError> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let (session, keys) = (self.sessions.current(&self.connector)?, &keys);
        let read = || session.call(|primaries| async move { primaries.read(keys, reads).await });
        let readings = read().await?;
        let Some(due) = self.connector.shards.due() else {
            return Ok(readings);
        };
        Box::pin(async {
            self.repair(due).await?;
            Ok(read().await?)
        })
        .await
    }

    /// Clears the namespaces that a shard behind the endpoint may bring back.
    async fn repair(&self, due: Due) -> Result<(), BackendError> {
        let steps = due.repairs.iter().map(|repair| repair.step());
        self.apply(steps.collect()).await?;
        if self.connector.shards.repaired(&due) {
            (due.repairs.iter())
                .for_each(|repair| self.connector.eras.repaired(&due.server, repair));
        }
        Ok(())
    }

    async fn ping_all(&self) -> Result<(), BackendError> {
        let session = self.sessions.current(&self.connector)?;
        session.connected().await?.ping_all().await
    }
}

impl Backend for RedisBackend {
    fn read(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        Box::pin(self.read_keys(keys, Reads::Values))
    }

    fn read_heads(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        Box::pin(self.read_keys(keys, Reads::Heads))
    }

    fn track(&self, keys: Vec<Bytes>) -> BackendFuture<'_, Vec<Reading>> {
        Box::pin(self.read_keys(keys, Reads::Tracked))
    }

    fn apply(&self, steps: Vec<Step>) -> BackendFuture<'_, Vec<Reply>> {
        Box::pin(async move {
            if steps.is_empty() {
                return Ok(Vec::new());
            }
            let (session, steps) = (self.sessions.current(&self.connector)?, &steps);
            let applied = session.call(|primaries| async move { primaries.apply(steps).await });
            Ok(applied.await?)
        })
    }

    fn queue(
        &self,
        request: Request<'_>,
        waiter: Waiter<'_>,
        take: &mut dyn FnMut(Ticket),
    ) -> bool {
        let is_empty = matches!(request, Request::Read([]) | Request::Apply([]));
        let queue = |primaries: &Primaries| primaries.queue(request, waiter, take);
        !is_empty
            && !self.connector.shards.are_known()
            && self.sessions.with_primaries(queue).is_some()
    }

    fn applies_in_order(&self) -> bool {
        !matches!(self.connector.config.topology, Topology::Cluster(_))
            && !self.connector.shards.are_known()
    }

    fn ping(&self, key: Bytes) -> BackendFuture<'_, ()> {
        Box::pin(async move {
            let (tried, pinged) = tokio::join!(ping::try_keys(self, &key), self.ping_all());
            tried.and(pinged)?;
            let session = self.sessions.current(&self.connector)?;
            let key = String::from_utf8_lossy(&key);
            session.connected().await?.try_eval(&key).await
        })
    }

    fn reason_for_delay(&self, period: Duration) -> Delay {
        self.sessions.delay(&self.connector, period)
    }

    fn watch(&self, watcher: Arc<dyn Watcher>) {
        self.connector.tracking.add_watcher(watcher);
    }

    fn report_to(&self, monitor: Weak<dyn Monitor>) {
        self.connector.eras.add_monitor(monitor);
    }

    fn default_near_cache(&self) -> Option<NearCache> {
        Some(NearCache::strict())
    }
}

impl fmt::Debug for RedisBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBackend")
            .field("topology", &self.connector.config.topology)
            .field("tls", &self.connector.config.tls.is_some())
            .finish_non_exhaustive()
    }
}
