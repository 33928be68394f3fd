//! The threads that carry a proxy's bytes.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::Instant;

use super::link::{Direction, Link, Passage};

const CHUNK_BYTES: usize = 64 * 1024;
const CHUNKS_IN_FLIGHT: usize = 1024;

/// Bytes on their way. None at all mark the end of the stream.
struct Chunk {
    bytes: Vec<u8>,
    due: Instant,
}

pub(super) fn accept(listener: &TcpListener, server_port: u16, link: &Arc<Link>) {
    for client in listener.incoming().flatten() {
        let (id, dropped, refusing) = link.change(|state| {
            state.accepted += 1;
            (state.accepted, state.dropped, state.faults.refusing)
        });
        if dropped {
            return;
        }
        if !refusing {
            let link = Arc::clone(link);
            thread::spawn(move || relay(id, client, server_port, &link));
        }
    }
}

fn relay(id: u64, client: TcpStream, server_port: u16, link: &Link) {
    let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)) else {
        return;
    };
    if link.read(|state| state.faults.bytes_per_second.is_some()) {
        // A real link does not take in megabytes that it has yet to carry.
        let _ = socket2::SockRef::from(&client).set_recv_buffer_size(2 * CHUNK_BYTES);
    }
    let ends = [client, server].map(Arc::new);
    link.change(|state| state.open(id, ends.clone()));
    if !link.read(|state| state.is_open(id)) {
        return;
    }
    let [client, server] = &ends;
    thread::scope(|scope| {
        for (direction, from, to) in [
            (Direction::Request, client, server),
            (Direction::Reply, server, client),
        ] {
            let _ = to.set_nodelay(true);
            let (sender, chunks) = sync_channel(CHUNKS_IN_FLIGHT);
            scope.spawn(move || receive(from, direction, link, &sender));
            scope.spawn(move || deliver(id, to, direction, link, chunks));
        }
    });
    link.change(|state| state.close(id));
}

fn receive(mut from: &TcpStream, direction: Direction, link: &Link, chunks: &SyncSender<Chunk>) {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let length = match from.read(&mut buffer) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
            read => read.unwrap_or(0),
        };
        let mut bytes = buffer[..length].to_vec();
        let delay = link.enter(direction, &mut bytes);
        let due = Instant::now() + delay;
        if chunks.send(Chunk { bytes, due }).is_err() || length == 0 {
            return;
        }
    }
}

fn deliver(
    id: u64,
    mut to: &TcpStream,
    direction: Direction,
    link: &Link,
    chunks: Receiver<Chunk>,
) {
    // By default Linux lets a sleep run 50 µs over.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_timerslack(1);
    for Chunk { bytes, due } in chunks {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let delivered = match link.leave(id, direction) {
            Passage::Closed => return,
            Passage::Discard => Ok(()),
            Passage::Deliver if bytes.is_empty() => to.shutdown(Shutdown::Write),
            Passage::Deliver => to.write_all(&bytes),
        };
        if delivered.is_err() {
            return link.change(|state| state.close(id));
        }
    }
}
