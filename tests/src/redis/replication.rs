//! Primaries and replicas.

use super::Redis;
use crate::eventually;

impl Redis {
    /// Starts a replica with this server's settings, and waits until it has the data.
    pub async fn replica(&self) -> Redis {
        let replica = self.settings.clone().start().await;
        replica.follow(self).await;
        replica
    }

    /// Becomes a replica of `primary`, and waits until it has the data.
    pub async fn follow(&self, primary: &Redis) {
        self.run(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()])
            .await;
        self.catch_up_with(primary).await;
    }

    /// Stops being a replica.
    pub async fn promote(&self) {
        self.run(&["REPLICAOF", "NO", "ONE"]).await;
    }

    /// Whether it answers, and as a primary.
    pub async fn is_primary(&self) -> bool {
        self.info::<String>("role")
            .await
            .is_some_and(|role| role == "master")
    }

    /// Waits until this replica has all that `primary` has written.
    pub async fn catch_up_with(&self, primary: &Redis) {
        eventually("the replica is linked", || async {
            self.info("master_port").await == Some(primary.port())
                && self
                    .info::<String>("master_link_status")
                    .await
                    .is_some_and(|link| link == "up")
        })
        .await;
        let written: Option<u64> = primary.info("master_repl_offset").await;
        eventually("the replica catches up", || async {
            self.info("slave_repl_offset").await >= written
        })
        .await;
    }

    /// Makes this replica fall behind: it gets no more writes until
    /// [`resume_replication`](Self::resume_replication), and can still be promoted.
    pub async fn stall_replication(&self) {
        self.run(&["CONFIG", "SET", "masterauth", "stalled"]).await;
        self.run(&["CLIENT", "KILL", "TYPE", "master"]).await;
    }

    /// Ends a stall.
    pub async fn resume_replication(&self) {
        let password = self.settings.password.as_deref().unwrap_or_default();
        self.run(&["CONFIG", "SET", "masterauth", password]).await;
    }
}
