//! The state that a proxy's handle shares with its threads.

use std::collections::HashMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy, Debug)]
pub(super) enum Direction {
    Request,
    Reply,
}

/// What becomes of bytes that have crossed the link.
pub(super) enum Passage {
    Deliver,
    Discard,
    Closed,
}

#[derive(Debug, Default)]
pub(super) struct Faults {
    pub one_way_delay: Duration,
    pub held: [bool; 2],
    pub refusing: bool,
    pub bytes_per_second: Option<u64>,
}

#[derive(Debug)]
struct Connection {
    ends: [Arc<TcpStream>; 2],
    forgotten: bool,
}

impl Drop for Connection {
    fn drop(&mut self) {
        for end in &self.ends {
            let _ = end.shutdown(Shutdown::Both);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub faults: Faults,
    pub reply_rewrites: Vec<(String, String)>,
    pub dropped: bool,
    pub accepted: u64,
    pub received: [u64; 2],
    /// When each direction will have carried all the bytes that have entered it.
    free_at: [Option<Instant>; 2],
    connections: HashMap<u64, Connection>,
}

impl State {
    pub fn open(&mut self, id: u64, ends: [Arc<TcpStream>; 2]) {
        if !self.faults.refusing && !self.dropped {
            self.connections.insert(
                id,
                Connection {
                    ends,
                    forgotten: false,
                },
            );
        }
    }

    pub fn is_open(&self, id: u64) -> bool {
        self.connections.contains_key(&id)
    }

    pub fn close(&mut self, id: u64) {
        self.connections.remove(&id);
    }

    pub fn close_connections(&mut self) {
        self.connections.clear();
    }

    pub fn forget_connections(&mut self) {
        for connection in self.connections.values_mut() {
            connection.forgotten = true;
        }
    }

    pub fn open_connections(&self) -> usize {
        self.connections.len()
    }
}

#[derive(Debug, Default)]
pub(super) struct Link {
    state: Mutex<State>,
    changed: Condvar,
}

impl Link {
    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.lock())
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_all();
        result
    }

    /// Counts `bytes`, waits until there is bandwidth for them, and returns how long they take to
    /// cross.
    pub fn enter(&self, direction: Direction, bytes: &mut [u8]) -> Duration {
        let mut state = self.state.lock();
        state.received[direction as usize] += bytes.len() as u64;
        for (from, to) in &state.reply_rewrites {
            if let Direction::Reply = direction
                && let Some(at) = bytes.windows(from.len()).position(|w| w == from.as_bytes())
            {
                bytes[at..at + to.len()].copy_from_slice(to.as_bytes());
            }
        }
        let delay = state.faults.one_way_delay;
        if let Some(rate) = state.faults.bytes_per_second {
            let now = Instant::now();
            let free_at = &mut state.free_at[direction as usize];
            let start = free_at.unwrap_or(now).max(now);
            *free_at = Some(start + Duration::from_secs_f64(bytes.len() as f64 / rate as f64));
            drop(state);
            std::thread::sleep(start - now);
        }
        delay
    }

    /// Waits for as long as `direction` is cut.
    pub fn leave(&self, id: u64, direction: Direction) -> Passage {
        let mut state = self.state.lock();
        loop {
            match state.connections.get(&id) {
                None => return Passage::Closed,
                Some(connection) if connection.forgotten => return Passage::Discard,
                Some(_) if !state.faults.held[direction as usize] => return Passage::Deliver,
                Some(_) => self.changed.wait(&mut state),
            }
        }
    }
}
