//! A real link, transport and driver with a fake server, under seeded schedules that shuttle chooses.
//!
//! A task can lose its turn at every await, and the driver also while it writes. Shuttle fails a
//! schedule in which anybody hangs. `SHUTTLE_RANDOM_SEED` tries other schedules.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll};

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use shuttle::future::{block_on, spawn_local, yield_now};
use shuttle::rand::{RngCore, thread_rng};
use shuttle::scheduler::RandomScheduler;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Connected, Link, Supervisor};
use crate::config::Address;
use crate::resp::{Decoder, Value, put_command};
use crate::transport::{BATCH_KEYS, Driver, KEYS_IN_FLIGHT, Part, Transport};

const SEED: u64 = 1;

#[derive(Clone, Copy)]
struct Setup {
    schedules: usize,
    /// More than the queue holds, so that some wait for room.
    callers: usize,
    /// The server answers nothing until it has as many keys as may be in flight.
    stalls: bool,
    callers_give_up: bool,
    lost_connections: usize,
    refusals: bool,
    session_ends: bool,
}

const PLAIN: Setup = Setup {
    schedules: 300,
    callers: 8,
    stalls: false,
    callers_give_up: false,
    lost_connections: 0,
    refusals: false,
    session_ends: false,
};

/// Each key is a number that no other has. Its value is that number and the time of its `MGET`.
struct Fake {
    setup: Setup,
    clock: AtomicUsize,
    losses: AtomicUsize,
    times_sent: Mutex<HashMap<usize, usize>>,
}

impl Fake {
    fn tick(&self) -> usize {
        self.clock.fetch_add(1, SeqCst)
    }

    fn loses_the_connection(&self) -> bool {
        let loses = choose(3) == 0 && self.losses.load(SeqCst) < self.setup.lost_connections;
        self.losses.fetch_add(loses.into(), SeqCst);
        loses
    }

    fn refuses(&self) -> bool {
        self.setup.refusals && choose(4) == 0
    }

    fn is_stalled(&self) -> bool {
        self.setup.stalls && self.times_sent.lock().len() <= KEYS_IN_FLIGHT - BATCH_KEYS
    }

    fn answer(&self, command: &Value) -> Vec<u8> {
        let (keys, sent_at) = (&command.list().unwrap()[1..], self.tick());
        assert!(keys.len() <= BATCH_KEYS);
        let values = Vec::from_iter(keys.iter().map(|key| {
            let key = key.number().unwrap();
            *self.times_sent.lock().entry(key).or_default() += 1;
            format!("{key} {sent_at}")
        }));
        let mut reply = Vec::new();
        match self.refuses() {
            true => reply.extend(b"-ERR a fault\r\n"),
            false => put_command(&mut reply, &values),
        }
        reply
    }
}

/// A connection to the fake, which moves a random number of bytes at a time.
struct FakeStream {
    server: Arc<Fake>,
    commands: Decoder,
    replies: VecDeque<u8>,
    reader: Option<std::task::Waker>,
}

impl AsyncWrite for FakeStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match choose(8) {
            0 | 1 => shuttle::thread::yield_now(),
            2 => return later(cx),
            _ => {}
        }
        let bytes = &bytes[..bytes.len().min(1 + choose(200))];
        self.commands.buffer().extend_from_slice(bytes);
        while let Some(command) = self.commands.next().unwrap() {
            let reply = self.server.answer(&command);
            self.replies.extend(reply);
        }
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for FakeStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.replies.is_empty() || self.server.is_stalled() {
            self.reader = Some(cx.waker().clone());
            return Poll::Pending;
        } else if choose(2) == 0 {
            return later(cx);
        } else if !self.server.loses_the_connection() {
            let count = self.replies.len().min(1 + choose(200));
            buffer.put_slice(&Vec::from_iter(self.replies.drain(..count)));
        }
        Poll::Ready(Ok(()))
    }
}

fn later<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}

fn fault() -> BackendError {
    BackendError::new(BackendErrorKind::Unreachable, "a fault")
}

fn choose(bound: usize) -> usize {
    thread_rng().next_u32() as usize % bound
}

async fn yield_randomly() {
    let most = [1, 3, 20][choose(3)];
    for _ in 0..choose(most) {
        yield_now().await;
    }
}

/// Drops `work` at some await, half of the time if it `may`.
async fn perhaps_dropped<T>(may: bool, work: impl Future<Output = T>) -> Option<T> {
    if !may || choose(2) == 0 {
        return Some(work.await);
    }
    match select(pin!(yield_randomly()), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((output, _)) => Some(output),
    }
}

async fn connect(server: Arc<Fake>) -> Result<(Arc<Transport>, Supervisor), BackendError> {
    yield_randomly().await;
    if server.refuses() {
        return Err(fault());
    }
    let transport = Arc::new(Transport::new(Address::Unix("fake".into()), true));
    let stream = Box::new(FakeStream {
        server: Arc::clone(&server),
        commands: Decoder::default(),
        replies: VecDeque::new(),
        reader: None,
    });
    let driver = Driver::new(Arc::clone(&transport), Arc::default(), stream);
    let heartbeat = async move {
        yield_randomly().await;
        if !server.loses_the_connection() {
            std::future::pending::<()>().await;
        }
    };
    Ok((
        transport,
        select(heartbeat.boxed(), driver).map(|_| fault()).boxed(),
    ))
}

async fn caller(link: Arc<Link<Arc<Transport>>>, server: Arc<Fake>) {
    let setup = server.setup;
    for _ in 0..2 {
        yield_randomly().await;
        let questions = Vec::from_iter((0..=choose(3)).map(|_| server.tick()));
        let keys = &Vec::from_iter(questions.iter().map(|key| key.to_string().into()));
        let began_at = server.tick();
        let call = link.call(|transport: Arc<Connected<Arc<Transport>>>| async move {
            transport.read(keys, Part::Whole, false).await
        });
        let outcome = perhaps_dropped(setup.callers_give_up, call).await;
        let times_sent = server.times_sent.lock().get(&questions[0]).copied();
        let losses = server.losses.load(SeqCst);
        assert!(times_sent.unwrap_or(0) <= 1 + losses.min(1));
        match outcome {
            Some(Ok(readings)) => {
                let answers = Vec::from_iter(readings.into_iter().map(|reading| {
                    let text = String::from_utf8(reading.bytes.unwrap().into()).unwrap();
                    Vec::from_iter(text.split(' ').map(|n| n.parse::<usize>().unwrap()))
                }));
                assert!(answers.iter().all(|answer| answer[1] > began_at));
                assert!(answers.iter().map(|answer| answer[0]).eq(questions));
            }
            Some(Err(_)) => assert!(losses > 1 || setup.refusals || setup.session_ends),
            None => {}
        }
    }
}

fn explore(setup: Setup) {
    let scheduler = RandomScheduler::new_from_seed(SEED, setup.schedules);
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 18;
    shuttle::Runner::new(scheduler, config).run(move || {
        let server = Arc::new(Fake {
            setup,
            clock: 0.into(),
            losses: 0.into(),
            times_sent: Mutex::default(),
        });
        let fake = Arc::clone(&server);
        let (link, running) = Link::new(std::future::pending, move || connect(Arc::clone(&fake)));
        let link = Arc::new(link);
        let spawn = |_| spawn_local(caller(Arc::clone(&link), Arc::clone(&server)));
        let callers = Vec::from_iter((0..setup.callers).map(spawn));
        // A task of its own, so that only the link's own wakers wake it.
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let serving = spawn_local(async move {
            let serving = perhaps_dropped(setup.session_ends, running);
            select(stopped, pin!(serving)).await;
        });
        for caller in callers {
            block_on(caller).unwrap();
        }
        drop(stop);
        block_on(serving).unwrap();
    });
}

#[test]
fn each_caller_gets_its_own_answers_from_a_batch_sent_after_it_began() {
    explore(PLAIN);
}

#[test]
fn callers_that_give_up_disturb_no_others() {
    explore(Setup {
        callers_give_up: true,
        ..PLAIN
    });
}

#[test]
fn one_lost_connection_fails_nobody() {
    explore(Setup {
        lost_connections: 1,
        ..PLAIN
    });
}

#[test]
fn callers_behind_the_most_keys_in_flight_get_their_turn() {
    explore(Setup {
        schedules: 10,
        callers: 2 * KEYS_IN_FLIGHT,
        stalls: true,
        ..PLAIN
    });
}

#[test]
fn no_mix_of_faults_hangs_a_caller_or_sends_a_call_three_times() {
    explore(Setup {
        callers_give_up: true,
        lost_connections: 5,
        refusals: true,
        ..PLAIN
    });
}

#[test]
fn a_session_that_ends_leaves_nobody_waiting() {
    explore(Setup {
        lost_connections: 1,
        session_ends: true,
        ..PLAIN
    });
}
