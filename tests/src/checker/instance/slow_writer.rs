//! Statements that wait for a row lock, and land after their writer has been dropped.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};

use super::workload::Workload;
use crate::history::{Actor, Id, Outcome, Promise, What};
use crate::plan::{Fault, Plan};
use crate::service::database::ROWS;
use crate::service::{Service, Write};

/// For how many milliseconds each slow writer's statement outlives it: less than a fence's term,
/// and more.
pub const OVERRUNS: [Range<u64>; 2] = [200..4_000, 5_200..6_000];
/// When the writer's request times out.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(300);
/// For how long a row is left alone once it must be fresh.
const OBSERVATION: Duration = Duration::from_secs(4);

/// The rows from this one up belong to slow writers, so that no other write mends them.
pub fn first_reserved_row(plan: &Plan) -> Id {
    match plan.has(Fault::SlowStatements) {
        true => ROWS - Id::from(plan.instances) * OVERRUNS.len() as Id,
        false => ROWS,
    }
}

impl<S: Service> Workload<S> {
    pub(super) async fn keep_writing_slowly(self: Arc<Self>, actor: Actor, n: u8, mut random: Rng) {
        let id = ROWS - actor as Id * OVERRUNS.len() as Id + Id::from(n);
        let mut next = Instant::now();
        while self.is_running.load(Relaxed) {
            sleep(Duration::from_millis(50)).await;
            if Instant::now() < next || !self.is_writing.load(Relaxed) {
                continue;
            }
            let overrun = Duration::from_millis(random.u64(OVERRUNS[usize::from(n)].clone()));
            if let Err(error) = self.write_slowly(u8::MAX - n, id, overrun).await {
                self.broke(Promise::NeverInTheWay, format!("a slow write: {error}"));
            }
            next = Instant::now() + overrun + OBSERVATION;
        }
    }

    async fn write_slowly(&self, task: u8, id: Id, overrun: Duration) -> sqlx::Result<()> {
        let lock = self.service.database().lock(id).await?;
        self.recorder.publish(What::WriteBegan { task, id });
        if let Ok(early) = timeout(REQUEST_TIMEOUT, self.service.write(Write::Slow(id))).await {
            early?;
        }
        let outcome = Outcome::StillRunning;
        self.recorder
            .publish(What::WriteEnded { task, id, outcome });
        sleep(overrun).await;
        lock.rollback().await
    }
}
