//! The two connections to one server.
//!
//! A connection carries its bytes in order, so a fence would wait for every value ahead of it in
//! either direction. Fences and evictions therefore have a connection of their own.

use std::sync::Arc;
use std::time::Duration;

use cachekit::backend::{BackendError, BackendErrorKind, Delay};
use futures_util::FutureExt;
use futures_util::future::{select, try_join};

use super::{Connection, Connector, Supervisor};
use crate::config::Address;

#[derive(Clone, Copy)]
pub(crate) enum Channel {
    /// Reads, leases and all large values. Change reports come here too, in order with the reads.
    Values,
    Evictions,
}

#[derive(Clone)]
pub(crate) struct Server {
    values: Arc<Connection>,
    evictions: Arc<Connection>,
}

impl Server {
    /// The supervisor ends both connections when either fails.
    pub async fn connect(
        connector: &Arc<Connector>,
        address: &Address,
    ) -> Result<(Self, Supervisor), BackendError> {
        let open = || Connection::open(connector, address);
        let ((values, first), (evictions, second)) = try_join(open(), open()).await?;
        if values.run_id != evictions.run_id {
            let message = format!("two connections to {address} reached different servers");
            return Err(BackendError::new(BackendErrorKind::Unreachable, message));
        }
        let supervisor = select(second, first).map(|ended| ended.factor_first().0);
        Ok((Self { values, evictions }, supervisor.boxed()))
    }

    pub fn connection(&self, channel: Channel) -> &Arc<Connection> {
        match channel {
            Channel::Values => &self.values,
            Channel::Evictions => &self.evictions,
        }
    }

    pub fn delay(&self, period: Duration) -> Delay {
        let both = [&self.values.traffic, &self.evictions.traffic];
        let has_moved = both
            .iter()
            .any(|traffic| traffic.last_moved().elapsed() < period);
        // One connection's heartbeats are no progress for a call that is stuck on the other. A single
        // period may have passed only because this runtime was blocked.
        let is_stuck = both
            .iter()
            .any(|traffic| traffic.unanswered_for() > period * 2);
        match has_moved && !is_stuck {
            true => Delay::Busy,
            false => Delay::Silent,
        }
    }
}
