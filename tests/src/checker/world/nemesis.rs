//! Injects one fault after another, and gives the system time to repair each.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::World;
use crate::history::{Actor, COORDINATOR, Outcome, What, nanos, now};
use crate::instance::workload::pick_row;
use crate::judge::Progress;
use crate::plan::Fault;
use crate::service::database::{self, Change};

/// Longer than an instance's grace after an outage, so that it trusts the cache again.
const REST: Duration = Duration::from_millis(1_500);
/// An admitted window closes after this long without a stale read, or at its limit.
const CONVERGED: Duration = Duration::from_millis(1_000);
const WINDOW_LIMIT: Duration = Duration::from_secs(10);

pub struct Nemesis {
    pub world: World,
    pub(super) random: Rng,
    progress: watch::Receiver<Progress>,
    /// What is left of this round, in which each fault comes once.
    round: Vec<Fault>,
}

impl Nemesis {
    pub fn new(world: World, progress: watch::Receiver<Progress>) -> Self {
        Self {
            random: Rng::with_seed(world.plan.seed),
            world,
            progress,
            round: Vec::new(),
        }
    }

    pub fn is_between_rounds(&self) -> bool {
        self.round.is_empty()
    }

    /// A calm spell, and then the next fault if the plan has any.
    pub async fn take_turn(&mut self) -> anyhow::Result<()> {
        self.wait(500..1_500).await;
        if self.round.is_empty() {
            self.round.extend(
                self.world
                    .plan
                    .faults
                    .iter()
                    .filter(|fault| !Fault::OF_WORKLOAD.contains(fault)),
            );
            self.random.shuffle(&mut self.round);
        }
        if let Some(fault) = self.round.pop() {
            self.inject(fault).await?;
            self.recover(fault).await;
        }
        self.world.check_processes()
    }

    async fn inject(&mut self, fault: Fault) -> anyhow::Result<()> {
        let any = self.random.usize(..self.world.instances.len());
        // The first instance lives through the whole run, to show a leak.
        let mortal = self.random.usize(1..self.world.instances.len());
        match fault {
            Fault::Kill => {
                self.announce_on(fault, mortal);
                self.world.replace_instance(mortal);
            }
            Fault::Pause => {
                self.announce_on(fault, any);
                self.world.instances[any].process.freeze();
                let lengths = [5..50, 50..1_000, 50..1_000, 3_000..7_000];
                let length = self.random.choice(lengths).unwrap_or_default();
                self.wait(length).await;
                self.world.instances[any].process.thaw();
            }
            Fault::CutWriter | Fault::CutReader => {
                if fault == Fault::CutReader {
                    self.world.set_writing_of(any, false);
                    sleep(REST).await;
                }
                self.announce_on(fault, any);
                self.world.links[any].cut();
                self.outage().await;
                self.world.links[any].heal();
            }
            Fault::CutAndKill => {
                self.announce_on(fault, mortal);
                self.world.links[mortal].cut();
                self.wait(600..2_000).await;
                self.kill_a_follower();
                self.wait(0..400).await;
                self.world.replace_instance(mortal);
                self.kill_a_follower();
            }
            Fault::Bypass => self.write_behind_the_service().await?,
            Fault::ReplicaLag => {
                let lag = Duration::from_millis(self.random.u64(100..1_000));
                self.announce(fault, None);
                if let Some(replica) = &self.world.replica {
                    replica.set_lag(lag).await;
                    sleep(2 * REST).await;
                    replica.set_lag(Duration::ZERO).await;
                }
            }
            _ => self.inject_into_redis(fault).await,
        }
        Ok(())
    }

    /// The writers rest meanwhile: a new write would mend a stale entry before it is seen.
    async fn recover(&mut self, fault: Fault) {
        self.world.set_writing(false);
        self.world.recorder.publish(What::Healed);
        let healed = now();
        match fault {
            Fault::Kill | Fault::Pause => sleep(REST / 10).await,
            _ => sleep(REST).await,
        }
        if fault.admits_window() && !self.world.plan.strategy.is_control() {
            let has_converged = |progress: &Progress| {
                progress.checked_until > progress.last_stale_read.max(healed) + nanos(CONVERGED)
            };
            let _ = timeout(WINDOW_LIMIT - REST, self.progress.wait_for(has_converged)).await;
        }
        self.world.recorder.publish(What::Recovered);
        self.world.set_writing(true);
    }

    async fn write_behind_the_service(&mut self) -> anyhow::Result<()> {
        self.announce(Fault::Bypass, Some(COORDINATOR));
        for count in 0..40 {
            if count == 20 {
                self.kill_a_follower();
            }
            let (task, id) = (0, pick_row(&mut self.random));
            self.world.recorder.publish(What::WriteBegan { task, id });
            let outcome =
                Outcome::Returned(database::write(&self.world.pool, id, Change::Update).await?);
            self.world
                .recorder
                .publish(What::WriteEnded { task, id, outcome });
            self.wait(0..20).await;
        }
        Ok(())
    }

    fn kill_a_follower(&mut self) {
        if let Some(index) = self.random.choice(0..self.world.followers.len()) {
            self.world.replace_follower(index);
        }
    }

    /// Waits out a fault, on either side of the cache's timeout. Writers go on until its end.
    pub(super) async fn outage(&mut self) {
        let length = self
            .random
            .choice([50..700, 700..3_000])
            .unwrap_or_default();
        self.wait(length).await;
    }

    pub(super) async fn wait(&mut self, millis: Range<u64>) {
        sleep(Duration::from_millis(self.random.u64(millis))).await;
    }

    pub(super) fn announce(&self, fault: Fault, victim: Option<Actor>) {
        self.world.recorder.publish(What::Injected(fault, victim));
    }

    fn announce_on(&self, fault: Fault, slot: usize) {
        self.announce(fault, Some(self.world.instances[slot].actor));
    }
}
