//! A real batcher and a fake server, under seeded schedules that shuttle chooses.
//!
//! A task can lose its turn at every await, and the batcher also while it gathers a batch. Shuttle
//! fails a schedule in which anybody hangs. `SHUTTLE_RANDOM_SEED` tries other schedules.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cachekit::backend::{BackendError, BackendErrorKind};
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use shuttle::future::{block_on, spawn_local, yield_now};
use shuttle::rand::{RngCore, thread_rng};
use shuttle::scheduler::RandomScheduler;
use tokio::sync::watch;

use super::{BATCHES_IN_FLIGHT, Batcher, Sender, batcher_with_room};
use crate::error::Failure;
use crate::session::Request;

const SEED: u64 = 1;
/// Fewer than there are callers, so that some wait for room.
const ROOM: usize = 3;

#[derive(Clone, Copy)]
struct Setup {
    schedules: usize,
    callers: usize,
    /// The server answers nothing until it has as many batches as may be in flight.
    stalls: bool,
    callers_give_up: bool,
    lost_connections: usize,
    refusals: bool,
    session_ends: bool,
}

const PLAIN: Setup = Setup {
    schedules: 300,
    callers: 6,
    stalls: false,
    callers_give_up: false,
    lost_connections: 0,
    refusals: false,
    session_ends: false,
};

/// A request, by a number that no other has.
struct Question(usize);

struct Answer {
    question: usize,
    sent_at: usize,
}

struct Fake {
    setup: Setup,
    clock: AtomicUsize,
    losses: AtomicUsize,
    batches: watch::Sender<usize>,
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
}

impl Request for Question {
    type Server = Fake;
    type Answer = Answer;

    const BATCH_LEN: usize = 4;

    fn size(&self) -> usize {
        if choose(4) == 0 {
            shuttle::thread::yield_now();
        }
        0
    }

    async fn send(server: &Fake, batch: Vec<&Self>) -> Result<Vec<Answer>, Failure> {
        let sent_at = server.tick();
        assert!(batch.len() <= Self::BATCH_LEN);
        for question in &batch {
            *server.times_sent.lock().entry(question.0).or_default() += 1;
        }
        if server.setup.stalls {
            server.batches.send_modify(|batches| *batches += 1);
            let mut batches = server.batches.subscribe();
            drop(batches.wait_for(|n| *n >= BATCHES_IN_FLIGHT).await);
        }
        yield_randomly().await;
        if server.loses_the_connection() {
            return Err(Failure::Reconnect(fault()));
        } else if server.refuses() {
            return Err(Failure::Final(fault()));
        }
        let questions = batch.iter().map(|question| question.0);
        Ok(Vec::from_iter(
            questions.map(|question| Answer { question, sent_at }),
        ))
    }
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

/// Uses the batcher as a session does.
async fn session(mut batcher: Batcher<Question>, server: &Fake) {
    loop {
        batcher.has_calls().await;
        yield_randomly().await;
        if server.refuses() {
            batcher.fail_waiting(&fault());
            continue;
        }
        let supervisor = async {
            yield_randomly().await;
            if !server.loses_the_connection() {
                std::future::pending::<()>().await;
            }
        };
        select(pin!(supervisor), pin!(batcher.serve(server))).await;
        batcher.retry(&fault());
    }
}

async fn caller(sender: Arc<Sender<Question>>, server: Arc<Fake>) {
    let setup = server.setup;
    for _ in 0..2 {
        yield_randomly().await;
        let questions = Vec::from_iter((0..=choose(3)).map(|_| server.tick()));
        let began_at = server.tick();
        let call = sender.call(questions.iter().copied().map(Question).collect(), None);
        let outcome = perhaps_dropped(setup.callers_give_up, call).await;
        let times_sent = server.times_sent.lock().get(&questions[0]).copied();
        let losses = server.losses.load(SeqCst);
        assert!(times_sent.unwrap_or(0) <= 1 + losses.min(1));
        match outcome {
            Some(Ok(answers)) => {
                assert!(answers.iter().all(|answer| answer.sent_at > began_at));
                assert!(answers.iter().map(|answer| answer.question).eq(questions));
            }
            Some(Err(_)) => assert!(losses > 1 || setup.refusals || setup.session_ends),
            None => {}
        }
    }
}

fn explore(setup: Setup) {
    let scheduler = RandomScheduler::new_from_seed(SEED, setup.schedules);
    shuttle::Runner::new(scheduler, shuttle::Config::new()).run(move || {
        let server = Arc::new(Fake {
            setup,
            clock: 0.into(),
            losses: 0.into(),
            batches: watch::Sender::new(0),
            times_sent: Mutex::default(),
        });
        let (sender, batcher) = batcher_with_room(ROOM);
        let sender = Arc::new(sender);
        let spawn = |_| spawn_local(caller(Arc::clone(&sender), Arc::clone(&server)));
        let callers = Vec::from_iter((0..setup.callers).map(spawn));
        // A task of its own, so that only the batcher's own wakers wake it.
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let serving = spawn_local(async move {
            let serving = perhaps_dropped(setup.session_ends, session(batcher, &server));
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
fn callers_behind_the_most_batches_in_flight_get_their_turn() {
    explore(Setup {
        schedules: 10,
        callers: 5 * BATCHES_IN_FLIGHT,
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
