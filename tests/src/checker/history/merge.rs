//! Merges the processes' events into one stream, in the order of their times.
//!
//! An event is passed on once every living process has reported a later one. So memory holds
//! what the others do during the longest pause of one process, however long the run is.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufReader, Read, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::{Actor, Event, Recorder};

const BATCHES_IN_FLIGHT: usize = 1024;

enum Message {
    Opened(Actor),
    Events(Actor, Vec<Event>),
    Closed(Actor),
}

/// Where processes join the history. The [`Merge`] ends when this and its streams are gone.
pub struct Streams(SyncSender<Message>);

/// One process's place in the merge, which waits for it until this is dropped.
pub struct Stream(Actor, SyncSender<Message>);

impl Streams {
    pub fn new() -> (Self, Merge) {
        let (sender, messages) = sync_channel(BATCHES_IN_FLIGHT);
        (
            Self(sender),
            Merge {
                messages,
                queues: BTreeMap::new(),
            },
        )
    }

    /// Must come before the process's first event.
    pub fn open(&self, actor: Actor) -> Stream {
        let _ = self.0.send(Message::Opened(actor));
        Stream(actor, self.0.clone())
    }
}

impl Stream {
    /// For events of this process.
    pub fn into_recorder(self) -> Recorder {
        Recorder::new(self.0, move |events| self.send(events))
    }

    /// For events of a child that records [to its standard output](Recorder::to_stdout).
    pub fn read_from(self, pipe: impl Read + Send + 'static) {
        std::thread::spawn(move || {
            let mut pipe = BufReader::new(pipe);
            while let Ok(frame) = read_frame(&mut pipe) {
                self.send(rmp_serde::from_slice(&frame).expect("a frame holds events"));
            }
        });
    }

    fn send(&self, events: Vec<Event>) {
        let _ = self.1.send(Message::Events(self.0, events));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.1.send(Message::Closed(self.0));
    }
}

impl Recorder {
    pub fn to_stdout(actor: Actor) -> Self {
        Self::new(actor, |events| {
            let body = rmp_serde::to_vec(&events).expect("events can be encoded");
            let frame = [&body.len().to_le_bytes()[..], &body].concat();
            let mut stdout = std::io::stdout().lock();
            if stdout
                .write_all(&frame)
                .and_then(|()| stdout.flush())
                .is_err()
            {
                // The coordinator has gone.
                std::process::exit(1);
            }
        })
    }
}

fn read_frame(pipe: &mut impl Read) -> std::io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    pipe.read_exact(&mut length)?;
    let mut frame = vec![0; usize::from_le_bytes(length)];
    pipe.read_exact(&mut frame)?;
    Ok(frame)
}

#[derive(Default)]
struct Queue {
    events: VecDeque<Event>,
    closed: bool,
}

pub struct Merge {
    messages: Receiver<Message>,
    queues: BTreeMap<Actor, Queue>,
}

impl Merge {
    /// `None` while a process might still report an earlier event than any at hand.
    fn take_earliest(&mut self) -> Option<Event> {
        self.queues
            .retain(|_, queue| !(queue.closed && queue.events.is_empty()));
        // An empty queue has no time, which sorts first.
        let next_time = |queue: &&mut Queue| queue.events.front().map(|event| event.at);
        self.queues
            .values_mut()
            .min_by_key(next_time)?
            .events
            .pop_front()
    }
}

impl Iterator for Merge {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.take_earliest() {
                return Some(event);
            }
            match self.messages.recv().ok()? {
                Message::Opened(actor) => drop(self.queues.insert(actor, Queue::default())),
                Message::Events(actor, events) => {
                    self.queues.get_mut(&actor)?.events.extend(events)
                }
                Message::Closed(actor) => self.queues.get_mut(&actor)?.closed = true,
            }
        }
    }
}
