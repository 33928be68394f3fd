//! Change data capture under pgbench at full speed, and under one huge UPDATE.
//!
//! CDC runs in a process of its own, so that its memory is its own. Lag is measured from
//! outside: from a probe row's commit until Redis no longer holds its entry.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use cachekit::{Cache, EntryState, Key, key};
use cachekit_cdc::Cdc;
use cachekit_redis::RedisBackend;
use cachekit_tests::host::{Process, output_of};
use cachekit_tests::{Postgres, Redis, eventually};
use sqlx::PgConnection;

use crate::Options;
use crate::contest::thousands;

const CONFIG: &str = r#"
    table = [
        { name = "pgbench_accounts", keys = ["account:{aid}"] },
        { name = "pgbench_tellers", keys = ["teller:{tid}"] },
        { name = "pgbench_branches", keys = ["branch:{bid}"] },
        { name = "probe", keys = ["probe:{id}"] },
    ]"#;

const ROWS_PER_SCALE: i32 = 100_000;
const CLIENTS: &str = "8";
const BETWEEN_PROBES: Duration = Duration::from_millis(5);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// The process that runs CDC.
pub async fn follow(redis: &str, database: &str) -> anyhow::Result<()> {
    let cdc = Cdc::new(cache_at(redis)?, database, CONFIG.parse()?)?;
    Ok(cdc.run(std::future::pending::<()>()).await?)
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let (scale, seconds) = if options.small { (1, 2) } else { (10, 30) };
    let mut rig = Rig::start(scale).await?;
    println!("\n### Change data capture on Postgres\n");
    let alone = rig.spawn_pgbench(seconds).await??;
    let cdc = rig.start_cdc().await?;
    rig.under_pgbench(seconds, alone).await?;
    rig.under_one_update(scale * ROWS_PER_SCALE, &cdc).await
}

fn cache_at(url: &str) -> anyhow::Result<Cache> {
    let cache = Cache::builder(RedisBackend::open(url)?);
    Ok(cache.timeout(Duration::from_secs(5)).build())
}

struct Rig {
    redis: Redis,
    postgres: Postgres,
    connection: PgConnection,
    cache: Cache,
}

impl Rig {
    async fn start(scale: i32) -> anyhow::Result<Self> {
        let (redis, postgres) = (Redis::start().await, Postgres::start().await);
        output_of(pgbench(&postgres).args(["--initialize", "--scale", &scale.to_string()]));
        let probe = "CREATE TABLE probe (id int PRIMARY KEY); INSERT INTO probe VALUES (1)";
        postgres.execute(probe).await;
        Ok(Self {
            connection: postgres.connection().await,
            cache: cache_at(&redis.url())?,
            redis,
            postgres,
        })
    }

    async fn start_cdc(&self) -> anyhow::Result<Process> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--follow", &self.redis.url(), &self.postgres.url()]);
        let cdc = Process::spawn(&mut command);
        let position = key!("cachekit-cdc:cachekit");
        eventually("it follows", || async {
            self.holds(&position).await.unwrap_or(false)
        })
        .await;
        Ok(cdc)
    }

    async fn under_pgbench(&mut self, seconds: u32, alone: f64) -> anyhow::Result<()> {
        let load = self.spawn_pgbench(seconds);
        let mut lags = Vec::new();
        while !load.is_finished() {
            lags.push(self.probe().await?);
            tokio::time::sleep(BETWEEN_PROBES).await;
        }
        let (followed, at_the_end) = (load.await??, self.probe().await?);
        lags.sort();
        let lag = |percent: usize| lags[(lags.len() - 1) * percent / 100];
        println!("| pgbench, {CLIENTS} clients, {seconds} s | |\n|---|--:|");
        println!("| Transactions/s without CDC | {} |", thousands(alone));
        println!(
            "| Transactions/s while followed, three evictions each | {} |",
            thousands(followed)
        );
        println!(
            "| Lag of {} probes: median, p99, worst | {:.1?}, {:.1?}, {:.1?} |",
            thousands(lags.len() as f64),
            lag(50),
            lag(99),
            lag(100)
        );
        println!("| Lag when the load ends | {at_the_end:.1?} |");
        Ok(())
    }

    async fn under_one_update(&mut self, rows: i32, cdc: &Process) -> anyhow::Result<()> {
        let sample: Vec<_> = (1..=rows)
            .step_by(997)
            .map(|id| key!("account:{id}"))
            .collect();
        for key in &sample {
            self.store(key).await?;
        }
        let before = peak_memory(cdc)?;
        let update = sqlx::query("UPDATE pgbench_accounts SET abalance = abalance + 1");
        update.execute(&mut self.connection).await?;
        // Changes are evicted in the order of their commits.
        let took = self.probe().await?;
        for key in &sample {
            ensure!(!self.holds(key).await?, "{key} was not evicted");
        }
        println!(
            "\n| One UPDATE of {} rows | |\n|---|--:|",
            thousands(rows.into())
        );
        println!("| From its commit to its last eviction | {took:.2?} |");
        println!(
            "| Evictions/s | {} |",
            thousands(f64::from(rows) / took.as_secs_f64())
        );
        let after = peak_memory(cdc)?;
        println!("| CDC's peak memory: before, after | {before:.1} MiB, {after:.1} MiB |");
        Ok(())
    }

    /// Transactions per second.
    fn spawn_pgbench(&self, seconds: u32) -> tokio::task::JoinHandle<anyhow::Result<f64>> {
        let mut command = pgbench(&self.postgres);
        command.args(["--no-vacuum", "--client", CLIENTS, "--jobs", "2"]);
        command.args(["--time", &seconds.to_string()]);
        tokio::task::spawn_blocking(move || {
            let report = output_of(&mut command);
            let rate = report
                .lines()
                .find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
            Ok(rate.context("pgbench printed no rate")?.parse()?)
        })
    }

    /// The time from a commit to its eviction, to within a millisecond.
    async fn probe(&mut self) -> anyhow::Result<Duration> {
        let key = key!("probe:1");
        self.store(&key).await?;
        sqlx::query("UPDATE probe SET id = 1")
            .execute(&mut self.connection)
            .await?;
        let committed = Instant::now();
        while self.holds(&key).await? {
            ensure!(committed.elapsed() < LONGEST_WAIT, "CDC has stalled");
            tokio::time::sleep(Duration::from_micros(500)).await;
        }
        Ok(committed.elapsed())
    }

    async fn store(&self, key: &Key) -> anyhow::Result<()> {
        self.cache
            .entry::<u8>(key.clone())
            .or_load(async { 1 })
            .await;
        ensure!(self.holds(key).await?, "{key} was not stored");
        Ok(())
    }

    async fn holds(&self, key: &Key) -> anyhow::Result<bool> {
        Ok(self.cache.inspect(key).await?.state == EntryState::Value)
    }
}

fn pgbench(postgres: &Postgres) -> Command {
    let mut command = Command::new(Postgres::program("pgbench"));
    command.args([
        "--host",
        "127.0.0.1",
        "--port",
        &postgres.port().to_string(),
    ]);
    command
        .args(["--username", "postgres"])
        .env("PGDATABASE", "postgres");
    command
}

/// In MiB.
fn peak_memory(process: &Process) -> anyhow::Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak
        .context("the kernel reports no VmHWM")?
        .parse::<f64>()?
        / 1024.0)
}
