//! The checks that run for as long as a connection lives.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;

use super::identity::is_a_replica;
use super::{Connection, HEARTBEAT, Info};
use crate::transport::{Driver, server_time};

/// Ends only when its connection must.
pub(super) type Check = BoxFuture<'static, Result<Infallible, BackendError>>;

/// Runs `checks` and `drivers` until the first of them ends.
pub(super) fn supervise<const N: usize>(
    checks: impl IntoIterator<Item = Check>,
    mut drivers: [Driver; N],
) -> impl Future<Output = BackendError> {
    // In a set, each is polled only when it has been woken.
    let mut checks = FuturesUnordered::from_iter(checks);
    std::future::poll_fn(move |cx| {
        if let Poll::Ready(Some(Err(cause))) = checks.poll_next_unpin(cx) {
            return Poll::Ready(cause);
        }
        Driver::poll_all(&mut drivers, cx)
    })
}

impl Connection {
    /// Notices silence, a change of role or of route, and a new era.
    pub(super) async fn heartbeat(
        self: Arc<Self>,
        is_tracked: bool,
    ) -> Result<Infallible, BackendError> {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if self.connector.shards.are_known() && !self.transport.is_sharded() {
                let message = format!("{} has gained shards", self.transport.address);
                return Err(BackendError::new(BackendErrorKind::Other, message));
            }
            let asked = Instant::now();
            let answers = self.ask([&["INFO", "replication"], &["TIME"]], |[info, time]| {
                Some((Info::new(&info)?, server_time(&time)?))
            });
            let (replication, time) = answers.await?;
            self.transport.clock.correct(asked, time);
            // A cluster node may have been a replica from the start. Any other is now demoted.
            if replication.is_replica() && (!self.identity.is_replica || is_tracked) {
                return Err(is_a_replica(&self.transport.address));
            }
            if self.follow_era(&replication, asked) && is_tracked {
                self.connector.tracking.reset();
            }
        }
    }
}
