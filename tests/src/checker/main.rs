//! The consistency checker. `docs/consistency.md` describes it and gives its results.
//!
//! This process starts the servers and several [instances](instance) of a [service], and runs
//! the nemesis. The instances' [history] streams through the [judge].

mod history;
mod instance;
mod judge;
mod plan;
mod run;
mod service;
mod soak;
mod table;
mod world;

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// Checks cachekit's promises on real Postgres and Redis, under faults.
///
/// Exits with 1 if a promise was broken, and with 2 if the run itself failed.
#[derive(Parser)]
#[command(name = "checker")]
enum Command {
    /// Runs one strategy under some faults, and prints any violation as a timeline
    Run(plan::Plan),
    /// Runs cachekit and the two controls under every fault
    Table(table::Table),
    /// Watches an instance's memory, tasks and connections through a long run
    Soak(soak::Soak),
    #[command(hide = true)]
    Instance { assignment: String },
    #[command(hide = true)]
    Follower { assignment: String },
}

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("off"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();
    match execute(Command::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

async fn execute(command: Command) -> anyhow::Result<bool> {
    match command {
        Command::Run(plan) => {
            let verdict = run::run(&plan).await?;
            print!("{verdict}");
            return Ok(verdict.kept_promises());
        }
        Command::Table(table) => return table.print().await,
        Command::Soak(soak) => return soak.print().await,
        Command::Instance { assignment } => {
            instance::run(serde_json::from_str(&assignment)?).await?
        }
        Command::Follower { assignment } => {
            instance::follower::run(serde_json::from_str(&assignment)?).await?
        }
    }
    Ok(true)
}
