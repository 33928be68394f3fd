//! Waiting for a condition instead of for a length of time.

use std::time::{Duration, Instant};

/// How long a test waits for something that should happen: long enough for a very busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls `condition` until it holds. Panics, naming `what`, after [`PATIENCE`].
///
/// ```
/// # #[tokio::main] async fn main() {
/// let task = tokio::spawn(async {});
/// cachekit_tests::eventually("the task ends", || async { task.is_finished() }).await;
/// # }
/// ```
pub async fn eventually<F: Future<Output = bool>>(what: &str, condition: impl FnMut() -> F) {
    eventually_within(PATIENCE, what, condition).await;
}

/// [`eventually`] with a deadline of the caller's choosing.
pub async fn eventually_within<F: Future<Output = bool>>(
    limit: Duration,
    what: &str,
    mut condition: impl FnMut() -> F,
) {
    poll(limit, what, || {
        let holds = condition();
        async { holds.await.then_some(()) }
    })
    .await;
}

/// Polls `attempt` until it gives a value. Panics, naming `what`, after [`PATIENCE`].
pub async fn eventually_some<T, F: Future<Output = Option<T>>>(
    what: &str,
    attempt: impl FnMut() -> F,
) -> T {
    poll(PATIENCE, what, attempt).await
}

async fn poll<T, F: Future<Output = Option<T>>>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> F,
) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(1);
    while let Some(left) = limit.checked_sub(start.elapsed()) {
        if let Ok(Some(value)) = tokio::time::timeout(left, attempt()).await {
            return value;
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(25));
    }
    panic!("waited {limit:?} in vain for: {what}");
}
