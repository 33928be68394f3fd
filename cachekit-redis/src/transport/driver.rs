//! The future that owns a socket: it writes batches and hands out their replies.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use cachekit::backend::BackendError;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::Transport;
use super::batch::Batches;
use super::group::BATCH_BYTES;
use super::pace::Pace;
use crate::error::{closed, not_redis, unreachable};
use crate::resp::{Decoder, Malformed, Value};
use crate::tracking::Tracking;

/// See [`Driver::waits_for_replies`].
const MANY_KEYS: usize = 8;
const SHORT_ROUND_TRIP: Duration = Duration::from_millis(1);
/// A write buffer that grew past this for one value is not used again.
const LARGEST_KEPT: usize = 4 << 20;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// Nothing is sent or received unless this is polled. It ends, with the cause, when the connection
/// does, and dropping it fails the calls that are left.
pub(crate) struct Driver {
    transport: Arc<Transport>,
    tracking: Arc<Tracking>,
    stream: Box<dyn Stream>,
    batches: Batches,
    decoder: Decoder,
    output: Vec<u8>,
    /// How much of `output` the stream has taken.
    written: usize,
    needs_flush: bool,
    /// The first of several drivers keeps the pace for all.
    pace: Pace,
}

impl Driver {
    pub fn new(
        transport: Arc<Transport>,
        tracking: Arc<Tracking>,
        stream: Box<dyn Stream>,
    ) -> Self {
        Self {
            transport,
            tracking,
            stream,
            batches: Batches::default(),
            decoder: Decoder::default(),
            output: Vec::new(),
            written: 0,
            needs_flush: false,
            pace: Pace::default(),
        }
    }

    /// Handles every reply that has arrived.
    fn receive(&mut self, cx: &mut Context<'_>) -> Result<(), BackendError> {
        let address = &self.transport.address;
        loop {
            match pin!(self.stream.read_buf(self.decoder.buffer())).poll(cx) {
                Poll::Pending => return Ok(()),
                Poll::Ready(Ok(0)) => return Err(closed(address)),
                Poll::Ready(Ok(_)) => {}
                Poll::Ready(Err(error)) => return Err(unreachable(address, &error)),
            }
            while let Some(reply) = self
                .decoder
                .next()
                .map_err(|Malformed| not_redis(address))?
            {
                match reply {
                    Value::Push(push) => self.tracking.deliver(&push),
                    reply => self.batches.receive(reply, &self.transport)?,
                }
            }
        }
    }

    /// Runs `drivers` until the first of them ends. They write at the same moments, so that their
    /// server wakes once for all of them.
    pub fn poll_all<const N: usize>(
        drivers: &mut [Self; N],
        cx: &mut Context<'_>,
    ) -> Poll<BackendError> {
        for driver in drivers.iter_mut() {
            if let Err(cause) = driver.receive(cx) {
                return Poll::Ready(driver.end(cause));
            }
        }
        loop {
            // `None` for a driver that can take no calls now.
            let (mut waiting, mut in_flight) = ([None; N], 0);
            for (driver, waiting) in drivers.iter_mut().zip(&mut waiting) {
                match driver.send(cx) {
                    Ok(is_free) => *waiting = is_free.then(|| driver.transport.queue.calls()),
                    Err(error) => {
                        let cause = unreachable(&driver.transport.address, &error);
                        return Poll::Ready(driver.end(cause));
                    }
                }
                in_flight += driver.batches.calls_in_flight;
            }
            let all_waiting = waiting.iter().flatten().sum();
            let more = drivers[0]
                .pace
                .calls_to_await(all_waiting, in_flight, Instant::now, cx);
            let mut has_work = false;
            for (driver, waiting) in drivers.iter_mut().zip(waiting) {
                let queue = &driver.transport.queue;
                match waiting {
                    Some(1..) if more == 0 => queue.take(&mut driver.batches.unsent),
                    Some(waiting) if more > 0 && queue.poll_has(waiting + more, cx).is_ready() => {
                        queue.take(&mut driver.batches.unsent);
                    }
                    _ => continue,
                }
                has_work = true;
            }
            if !has_work {
                return Poll::Pending;
            }
        }
    }

    /// Writes the groups that it has taken. Returns whether it is ready for more.
    fn send(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        while self.poll_output(cx)?.is_ready() && self.batches.has_room() {
            if self.batches.unsent.is_empty() {
                return Ok(!self.waits_for_replies());
            }
            while !self.batches.unsent.is_empty()
                && self.batches.has_room()
                && self.output.len() < BATCH_BYTES
            {
                self.batches.write_next(&mut self.output, &self.transport);
            }
        }
        Ok(false)
    }

    fn end(&mut self, cause: BackendError) -> BackendError {
        self.transport.queue.end(cause.clone());
        self.batches = Batches::default();
        cause
    }

    /// A cluster divides the callers among its nodes, and so into many small writes. At a node that
    /// is busy and close, it is faster to let calls gather until the last write has been answered.
    fn waits_for_replies(&self) -> bool {
        self.batches.keys_in_flight() >= MANY_KEYS
            && !self.transport.mixes_keys()
            && self.transport.clock.is_within(SHORT_ROUND_TRIP)
    }

    /// Ready once all of `output` has been sent.
    fn poll_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(&mut self.stream);
        while self.written < self.output.len() {
            let rest = &self.output[self.written..];
            match std::task::ready!(stream.as_mut().poll_write(cx, rest))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.written += written,
            }
            self.needs_flush = true;
        }
        if self.needs_flush {
            std::task::ready!(stream.poll_flush(cx))?;
            (self.written, self.needs_flush) = (0, false);
            self.output.clear();
            self.output.shrink_to(LARGEST_KEPT);
        }
        Poll::Ready(Ok(()))
    }
}

impl Future for Driver {
    type Output = BackendError;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<BackendError> {
        Self::poll_all(std::array::from_mut(&mut *self), cx)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.transport.queue.end(closed(&self.transport.address));
    }
}
