//! `cachekit cdc`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cachekit::Cache;
use cachekit_cdc::Config;
use clap::{Args, Subcommand};
use serde::Serialize;

use crate::failure::Failure;
use crate::options::Options;
use crate::output::Report;
use crate::safe_text::one_line;
use crate::{daemon, namespace};

const DEFAULT_CONFIG: &str = "cachekit.toml";

#[derive(Args)]
pub struct Cdc {
    /// The tables to follow, and their keys [default: cachekit.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Check the config, the server, the privileges and the tables, and change nothing
    Check,
    /// Drop the Postgres replication slot and publication
    Remove,
}

impl Cdc {
    pub fn keeps_running(&self) -> bool {
        self.action.is_none()
    }

    pub async fn run(self, options: &Options) -> Result<ExitCode, Failure> {
        let path = self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG));
        match self.action {
            None => follow(options, load(path)?).await,
            Some(Action::Check) => {
                check(options, load(path)?).await?;
                options.output().print(&Checked { ready: true })
            }
            Some(Action::Remove) => {
                // Only the config's `name` is needed, and the file may already be deleted.
                let has_config = self.config.is_some() || path.exists();
                let config = has_config.then(|| load(path)).transpose()?;
                let given = config.as_ref().and_then(Config::name);
                let given = given.or(options.given_namespace());
                let name = given.unwrap_or(options.namespace()).to_owned();
                let dropped = cachekit_cdc::remove(options.database()?, &name).await?;
                if dropped.is_empty() && given.is_none() {
                    namespace::warn(options, "there is no replication slot");
                }
                options.output().print(&Removed { name, dropped })
            }
        }
    }
}

pub fn load(path: &Path) -> Result<Config, Failure> {
    Config::load(path).map_err(Failure::usage)
}

/// Needs no Redis, because the check uses only the cache's namespace.
pub async fn check(options: &Options, config: Config) -> Result<(), Failure> {
    let cache = Cache::builder(cachekit::MemoryBackend::new()).namespace(options.namespace());
    let cdc = cachekit_cdc::Cdc::new(cache.build(), options.database()?, config)?;
    Ok(cdc.check().await?)
}

async fn follow(options: &Options, config: Config) -> Result<ExitCode, Failure> {
    let stop = daemon::stop_signal()?;
    let cache = options.cache()?;
    let cdc = cachekit_cdc::Cdc::new(cache.clone(), options.database()?, config)?;
    daemon::with_progress_log(&cache, |stats| stats.cdc_lag, cdc.run(stop)).await?;
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct Checked {
    ready: bool,
}

impl Report for Checked {}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the database is ready for change data capture")
    }
}

#[derive(Serialize)]
struct Removed {
    name: String,
    dropped: Vec<String>,
}

impl Report for Removed {}

impl fmt::Display for Removed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.dropped.is_empty() {
            let name = one_line(&self.name);
            write!(f, "this database has nothing to drop for the name {name}")?;
        }
        self.dropped
            .iter()
            .try_for_each(|what| writeln!(f, "dropped the {what}"))
    }
}
