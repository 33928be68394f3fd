//! A streaming replica of a Postgres server, which lags on demand.

use std::ops::Deref;
use std::time::Duration;

use super::Postgres;
use crate::eventually;
use crate::host::output_of;

/// A hot standby named `replica`. It dereferences to a read-only [`Postgres`].
#[derive(Debug)]
pub struct PostgresReplica(Postgres);

impl Postgres {
    /// Starts a replica of this server.
    pub async fn replica(&self) -> PostgresReplica {
        // With feedback, replay never has to cancel a query.
        let settings = ["cluster_name=replica", "hot_standby_feedback=on"];
        let replica = Self::without_data(self.programs.clone(), super::owned(&settings));
        let mut backup = replica.tool("pg_basebackup");
        backup.args([
            "--pgdata=data",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ]);
        backup.args(["--dbname", &self.url()]);
        let copied = tokio::task::spawn_blocking(move || output_of(&mut backup));
        copied.await.expect("the base backup is taken");
        replica.restart().await;
        PostgresReplica(replica)
    }
}

impl PostgresReplica {
    /// The primary's `url`, changed to name the same database on this replica.
    pub fn reroute(&self, url: &str) -> String {
        let (_, database) = url.rsplit_once('/').expect("the URL names a database");
        self.url_of(database)
    }

    /// Shows each commit no sooner than `lag` after the primary made it.
    pub async fn set_lag(&self, lag: Duration) {
        let millis = lag.as_millis();
        self.execute(&format!(
            "ALTER SYSTEM SET recovery_min_apply_delay = {millis}"
        ))
        .await;
        self.execute("SELECT pg_reload_conf()").await;
    }

    /// Shows no more commits until [`resume`](Self::resume).
    pub async fn pause(&self) {
        self.execute("SELECT pg_wal_replay_pause()").await;
        eventually("replay pauses", || async {
            let paused = sqlx::query_scalar("SELECT pg_get_wal_replay_pause_state() = 'paused'");
            paused
                .fetch_one(&mut self.connection().await)
                .await
                .expect("the replica answers")
        })
        .await;
    }

    /// Ends a pause.
    pub async fn resume(&self) {
        self.execute("SELECT pg_wal_replay_resume()").await;
    }

    /// Waits until the replica shows all that `primary` has committed.
    pub async fn catch_up_with(&self, primary: &Postgres) {
        let position = sqlx::query_scalar("SELECT pg_current_wal_flush_lsn()::text");
        let position = position.fetch_one(&mut primary.connection().await).await;
        let position: String = position.expect("the primary answers");
        eventually("the replica catches up", || async {
            sqlx::query_scalar("SELECT pg_last_wal_replay_lsn() >= $1::pg_lsn")
                .bind(&position)
                .fetch_one(&mut self.connection().await)
                .await
                .expect("the replica answers")
        })
        .await;
    }
}

impl Deref for PostgresReplica {
    type Target = Postgres;

    fn deref(&self) -> &Postgres {
        &self.0
    }
}
