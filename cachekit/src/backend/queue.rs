//! Calls that share one batch, and so have no future, timer or allocation of their own.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use tokio::time::Instant;

use super::{Reading, Reply, Step};

/// What [`Backend::queue`](super::Backend::queue) is to send.
#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    /// As for [`Backend::read`](super::Backend::read).
    Read(&'a [&'a [u8]]),
    /// As for [`Backend::apply`](super::Backend::apply).
    Apply(&'a [Step]),
}

/// Who waits for a queued call.
#[derive(Clone, Copy, Debug)]
pub struct Waiter<'a> {
    /// To be woken when the call is answered or [late](Progress::Late).
    pub waker: &'a Waker,
    /// The call is late by then. The backend may say so sooner.
    pub late_at: Instant,
    /// False if the calling task goes on at once, and so may keep its thread for a long time.
    pub is_awaited: bool,
}

/// One call's part of a batch.
pub struct Ticket {
    /// Shared with the batch's other callers.
    pub batch: Arc<dyn Batch>,
    /// Which of the batch's calls it is.
    pub call: usize,
    /// Where the batch has the answers to its keys or steps.
    pub places: Range<usize>,
}

/// Calls that a backend sends and answers together.
pub trait Batch: Send + Sync {
    /// Unless the batch is answered, `waker` replaces that of `call`.
    fn progress(&self, call: usize, waker: &Waker) -> Progress;

    /// `None` until the batch is answered, and if this key could not be read.
    fn reading(&self, place: usize) -> Option<&Reading>;

    /// `None` until the batch is answered, and if this step has no reply.
    fn reply(&self, place: usize) -> Option<Reply>;
}

/// How far a queued call has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Its waker will be woken.
    Waiting,
    /// Its waker will be woken only by the answer, so the caller must now keep the time.
    Late,
    /// Its batch has been answered, or has failed.
    Answered,
}
