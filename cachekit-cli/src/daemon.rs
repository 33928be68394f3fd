//! What the commands that keep running share: the stop signal and the progress log.

use std::convert::Infallible;
use std::time::Duration;

use cachekit::{Cache, Stats};

use crate::failure::Failure;

const FIRST_LOG_AFTER: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(10);

/// Completes on SIGTERM or Ctrl-C. Signals are caught from this call on, not from the first poll.
#[cfg(unix)]
pub fn stop_signal() -> Result<impl Future<Output = ()>, Failure> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::failed)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::failed)?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Completes on Ctrl-C.
#[cfg(not(unix))]
pub fn stop_signal() -> Result<impl Future<Output = ()>, Failure> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}

/// Runs `work`, and meanwhile logs the `lag` in the statistics of `cache`.
pub async fn with_progress_log<T>(
    cache: &Cache,
    lag: fn(&Stats) -> Option<Duration>,
    work: impl Future<Output = T>,
) -> T {
    tokio::select! {
        result = work => result,
        never = log_progress(cache, lag) => match never {},
    }
}

async fn log_progress(cache: &Cache, lag: fn(&Stats) -> Option<Duration>) -> Infallible {
    tokio::time::sleep(FIRST_LOG_AFTER).await;
    loop {
        let stats = cache.stats();
        let lag_ms = lag(&stats).map(|lag| lag.as_millis() as u64);
        let evictions: u64 = stats.evictions.values().sum();
        tracing::info!(lag_ms, evictions, "progress");
        tokio::time::sleep(LOG_EVERY).await;
    }
}
