//! A primary and a replica under Sentinel.

use std::collections::HashMap;

use futures_util::future::join_all;

use super::{Redis, RedisBuilder};
use crate::{eventually, eventually_some};

/// Two servers, one of them the primary, and the sentinels that watch them.
#[derive(Debug)]
pub struct Sentinel {
    sentinels: Vec<Redis>,
    servers: [Redis; 2],
}

impl Sentinel {
    /// The name under which the sentinels know the primary.
    pub const SERVICE: &str = "cache";

    /// Starts the servers and one sentinel, which fails over soonest: it needs no election.
    pub async fn start() -> Self {
        Self::start_with(Redis::builder(), 1).await
    }

    /// Starts servers with these settings, and `sentinels` sentinels that need no password.
    pub async fn start_with(settings: RedisBuilder, sentinels: usize) -> Self {
        let primary = settings.clone().start().await;
        let replica = primary.replica().await;
        let (service, quorum) = (Self::SERVICE, sentinels / 2 + 1);
        let mut config = format!(
            "sentinel monitor {service} 127.0.0.1 {} {quorum}\n\
             sentinel down-after-milliseconds {service} 2000\n\
             sentinel failover-timeout {service} 4000\n",
            primary.port()
        );
        if let Some(password) = &settings.password {
            config += &format!("sentinel auth-pass {service} {password}\n");
        }
        let sentinels = (0..sentinels).map(|_| settings.sentinel(config.clone()).start());
        let group = Self {
            sentinels: join_all(sentinels).await,
            servers: [primary, replica],
        };
        group.settle().await;
        group
    }

    /// `redis+sentinel://host:port,…/cache`, with the servers' password if they have one.
    pub fn url(&self) -> String {
        let hosts = self.servers[0].settings.url("+sentinel", &self.sentinels);
        format!("{hosts}/{}", Self::SERVICE)
    }

    /// The sentinels.
    pub fn sentinels(&self) -> &[Redis] {
        &self.sentinels
    }

    /// Both servers, whatever their roles.
    pub fn servers(&self) -> &[Redis] {
        &self.servers
    }

    /// The server that the sentinels call the primary.
    pub async fn primary(&self) -> &Redis {
        eventually_some("the sentinels agree on a primary", || self.agreed_primary()).await
    }

    /// The other server.
    pub async fn replica(&self) -> &Redis {
        self.other_than(self.primary().await)
    }

    /// Has a sentinel promote the replica, and waits until it is announced. As in production,
    /// the old primary goes on accepting writes until a sentinel demotes it, seconds later.
    pub async fn fail_over(&self) {
        let successor = self.replica().await;
        let sentinel = self
            .running_sentinels()
            .next()
            .expect("a sentinel is running");
        eventually("a sentinel starts the failover", || async {
            sentinel
                .try_query::<()>(&["SENTINEL", "FAILOVER", Self::SERVICE])
                .await
                .is_ok()
        })
        .await;
        self.wait_for_primary(successor).await;
    }

    /// Kills the primary and waits until the sentinels have replaced it. Returns the dead server.
    pub async fn kill_primary(&self) -> &Redis {
        let primary = self.primary().await;
        primary.kill();
        self.wait_for_primary(self.other_than(primary)).await;
        primary
    }

    /// Waits until the sentinels call `server` the primary.
    pub async fn wait_for_primary(&self, server: &Redis) {
        eventually("the failover ends", || async {
            self.agreed_primary()
                .await
                .is_some_and(|primary| primary.port() == server.port())
        })
        .await;
    }

    /// Makes the other server a replica, restarting it if it is dead, and waits until the next
    /// failover is possible.
    pub async fn settle(&self) {
        let primary = self.primary().await;
        let replica = self.other_than(primary);
        if !replica.is_running() {
            replica.restart().await;
        }
        replica.resume_replication().await;
        replica.follow(primary).await;
        for sentinel in self.running_sentinels() {
            eventually("a sentinel is ready to fail over", || {
                self.is_ready(sentinel)
            })
            .await;
        }
    }

    async fn is_ready(&self, sentinel: &Redis) -> bool {
        let list = |what| async move {
            let command = ["SENTINEL", what, Self::SERVICE];
            sentinel
                .query::<Vec<HashMap<String, String>>>(&command)
                .await
        };
        let is_healthy = |replica: &HashMap<String, String>| {
            replica["flags"] == "slave" && replica["master-link-status"] == "ok"
        };
        list("SENTINELS").await.len() + 1 == self.sentinels.len()
            && list("REPLICAS").await.iter().any(is_healthy)
    }

    async fn agreed_primary(&self) -> Option<&Redis> {
        let mut ports = Vec::new();
        for sentinel in self.running_sentinels() {
            let command = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::SERVICE];
            ports.push(sentinel.try_query::<(String, u16)>(&command).await.ok()?.1);
        }
        self.servers
            .iter()
            .find(|server| ports.iter().all(|&port| port == server.port()))
    }

    fn running_sentinels(&self) -> impl Iterator<Item = &Redis> {
        self.sentinels
            .iter()
            .filter(|sentinel| sentinel.is_running())
    }

    fn other_than(&self, server: &Redis) -> &Redis {
        &self.servers[usize::from(self.servers[0].port() == server.port())]
    }
}
