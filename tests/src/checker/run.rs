//! One run: the world, the nemesis and the judge, from start to verdict.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use sqlx::PgPool;
use tokio::sync::watch;

use crate::history::{Id, Merge, Recorder, Streams, Version, What, now};
use crate::judge::{Judge, Progress, Verdict};
use crate::plan::Plan;
use crate::world::{Nemesis, World};

const POLL: Duration = Duration::from_millis(20);
/// How long past its time a run may go on for the sake of its number of reads.
const OVERTIME: Duration = Duration::from_secs(30 * 60);

pub async fn run(plan: &Plan) -> anyhow::Result<Verdict> {
    plan.check()?;
    let (streams, history) = Streams::new();
    let (reporter, progress) = watch::channel(Progress::default());
    let judge = Judge::new(plan, now());
    let judging = tokio::task::spawn_blocking(move || judge_all(judge, history, &reporter));

    let world = World::start(plan, streams).await?;
    let commits = watch_commits(world.pool.clone(), world.recorder.clone());
    let mut nemesis = Nemesis::new(world, progress.clone());
    let faults = async {
        let began = Instant::now();
        loop {
            nemesis.take_turn().await?;
            let is_enough =
                began.elapsed() >= plan.duration() && progress.borrow().reads >= plan.reads;
            if is_enough && nemesis.is_between_rounds() {
                return Ok(());
            }
            ensure!(
                began.elapsed() < plan.duration() + OVERTIME,
                "too few reads in the time allowed"
            );
        }
    };
    tokio::select! {
        ended = faults => ended?,
        failed = commits => failed.context("watching the database")?,
    }
    nemesis.world.stop().await?;
    Ok(judging.await?)
}

fn judge_all(mut judge: Judge, history: Merge, reporter: &watch::Sender<Progress>) -> Verdict {
    for event in history {
        let is_heartbeat = matches!(event.what, What::Heartbeat);
        judge.observe(event);
        if is_heartbeat {
            reporter.send_replace(judge.progress());
        }
    }
    judge.into_verdict()
}

/// Learns of commits from the database itself, since a killed writer reports nothing.
async fn watch_commits(pool: PgPool, recorder: Recorder) -> sqlx::Result<()> {
    let mut known = HashMap::new();
    loop {
        let rows = sqlx::query_as::<_, (Id, Version)>("SELECT id, version FROM versions");
        for (id, version) in rows.fetch_all(&pool).await? {
            if known.insert(id, version) != Some(version) {
                recorder.record(What::Committed { id, version });
            }
        }
        tokio::time::sleep(POLL).await;
    }
}
