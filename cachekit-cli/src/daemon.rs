//! What the commands that keep running share: signals, and a regular word on their lag.

use std::convert::Infallible;
use std::time::Duration;

use cachekit::{Cache, Stats};

use crate::failure::Failure;

const FIRST_REPORT: Duration = Duration::from_secs(1);
const REPORT_EVERY: Duration = Duration::from_secs(10);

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

/// Runs `work`, and logs the `lag` that it reports to `cache` meanwhile.
pub async fn supervise<T>(
    cache: &Cache,
    lag: fn(&Stats) -> Option<Duration>,
    work: impl Future<Output = T>,
) -> T {
    tokio::select! {
        result = work => result,
        never = report(cache, lag) => match never {},
    }
}

async fn report(cache: &Cache, lag: fn(&Stats) -> Option<Duration>) -> Infallible {
    tokio::time::sleep(FIRST_REPORT).await;
    loop {
        let stats = cache.stats();
        let lag_ms = lag(&stats).map(|lag| lag.as_millis() as u64);
        let evictions: u64 = stats.evictions.values().sum();
        tracing::info!(lag_ms, evictions, "progress");
        tokio::time::sleep(REPORT_EVERY).await;
    }
}
