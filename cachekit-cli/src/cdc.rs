//! `cachekit cdc`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use cachekit::Cache;
use cachekit_cdc::{Config, Sample};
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
    /// Check the config, the server, the privileges and the tables, and show a row's keys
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
                let cdc = without_redis(options, load(path)?)?;
                cdc.check().await?;
                let samples = cdc.samples().await?;
                options.output().print(&Checked {
                    ready: true,
                    samples,
                })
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

pub async fn check(options: &Options, config: Config) -> Result<(), Failure> {
    Ok(without_redis(options, config)?.check().await?)
}

/// The check uses only the cache's namespace.
fn without_redis(options: &Options, config: Config) -> Result<cachekit_cdc::Cdc, Failure> {
    let cache = Cache::builder(cachekit::MemoryBackend::new()).namespace(options.namespace());
    Ok(cachekit_cdc::Cdc::new(
        cache.build(),
        options.database()?,
        config,
    )?)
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
    samples: Vec<Sample>,
}

impl Report for Checked {}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "the database is ready for change data capture")?;
        for sample in &self.samples {
            let table = one_line(&sample.table);
            if !sample.has_row {
                writeln!(
                    f,
                    "\n{table} has no row that this user may read, so no keys can be shown"
                )?;
                continue;
            }
            writeln!(f, "\na change to one row of {table} evicts:")?;
            for (kind, texts) in [("key", &sample.keys), ("tag", &sample.tags)] {
                texts
                    .iter()
                    .try_for_each(|text| writeln!(f, "  {kind} {text}"))?;
            }
            if sample.clears {
                writeln!(
                    f,
                    "  the whole namespace, because some of the row's keys cannot be known"
                )?;
            }
        }
        Ok(())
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
