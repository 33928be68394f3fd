//! A call that the backend has added to its batches.

use std::future::poll_fn;
use std::task::{Poll, Waker};

use smallvec::SmallVec;
use tokio::time::Instant;

use super::Replies;
use crate::backend::{Progress, Reading, Ticket};

pub(crate) struct Queued {
    pub(super) tickets: SmallVec<[Ticket; 2]>,
    pub(super) since: Instant,
}

impl Queued {
    /// Ready once it is answered or late.
    #[inline]
    pub(super) fn poll(&self, waker: &Waker) -> Poll<()> {
        match self.progress(waker) {
            Progress::Waiting => Poll::Pending,
            Progress::Late | Progress::Answered => Poll::Ready(()),
        }
    }

    /// Waits for as long as the answer takes.
    pub(super) fn answered(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| match self.progress(cx.waker()) {
            Progress::Waiting | Progress::Late => Poll::Pending,
            Progress::Answered => Poll::Ready(()),
        })
    }

    #[inline]
    fn progress(&self, waker: &Waker) -> Progress {
        let mut all = Progress::Answered;
        for ticket in &self.tickets {
            match ticket.batch.progress(ticket.call, waker) {
                Progress::Late => return Progress::Late,
                Progress::Waiting => all = Progress::Waiting,
                Progress::Answered => {}
            }
        }
        all
    }

    /// Whether every key has been read.
    #[inline]
    pub fn has_readings(&self) -> bool {
        self.each_reading().all(|reading| reading.is_some())
    }

    #[inline]
    pub fn readings(&self) -> impl Iterator<Item = &Reading> {
        self.each_reading().map_while(|reading| reading)
    }

    #[inline]
    fn each_reading(&self) -> impl Iterator<Item = Option<&Reading>> {
        (self.tickets.iter()).flat_map(|it| it.places.clone().map(|place| it.batch.reading(place)))
    }

    /// `None` unless every step has its reply.
    pub fn replies(&self) -> Option<Replies> {
        let mut replies = Replies::new();
        for ticket in &self.tickets {
            for place in ticket.places.clone() {
                replies.push(ticket.batch.reply(place)?);
            }
        }
        Some(replies)
    }
}
