//! The future that owns a socket: it writes batches and hands out their replies.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use cachekit::backend::BackendError;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::Transport;
use super::batch::Batches;
use super::group::BATCH_BYTES;
use crate::error::{closed, not_redis, unreachable};
use crate::resp::{Decoder, Malformed, Value};
use crate::tracking::Tracking;

/// The next call waits for others to join it only after a write for more callers than this. With
/// fewer, sending at once is faster than sharing a command.
const MANY_CALLERS: usize = 16;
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
    had_many_callers: bool,
    has_yielded: bool,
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
            had_many_callers: false,
            has_yielded: false,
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

    /// Writes calls until none is left, or the stream or the server has enough.
    fn send(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while self.poll_output(cx)?.is_ready() && self.batches.has_room() {
            if self.batches.unsent.is_empty() && self.poll_calls(cx).is_pending() {
                break;
            }
            while !self.batches.unsent.is_empty()
                && self.batches.has_room()
                && self.output.len() < BATCH_BYTES
            {
                self.batches.write_next(&mut self.output, &self.transport);
            }
        }
        Ok(())
    }

    /// Takes the queue's calls. With other callers about, it first lets those that are ready to run
    /// join in. A lone caller never waits.
    fn poll_calls(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let queue = &self.transport.queue;
        if self.waits_for_replies() {
            self.has_yielded = false;
            return Poll::Pending;
        }
        if !std::mem::take(&mut self.has_yielded) {
            std::task::ready!(queue.poll_has_calls(cx));
            if self.had_many_callers || self.batches.is_waiting_for_replies() {
                self.has_yielded = true;
                // Its first poll has this task woken once the thread has run its other tasks.
                _ = pin!(tokio::task::yield_now()).poll(cx);
                return Poll::Pending;
            }
        }
        self.had_many_callers = queue.take(&mut self.batches.unsent) > MANY_CALLERS;
        Poll::Ready(())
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
        let cause = match self.receive(cx) {
            Err(cause) => cause,
            Ok(()) => match self.send(cx) {
                Err(error) => unreachable(&self.transport.address, &error),
                Ok(()) => return Poll::Pending,
            },
        };
        self.transport.queue.end(cause.clone());
        self.batches = Batches::default();
        Poll::Ready(cause)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.transport.queue.end(closed(&self.transport.address));
    }
}
