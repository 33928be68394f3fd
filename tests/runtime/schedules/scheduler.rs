//! Runs tasks under shuttle, with a paused tokio runtime for their timers and background work.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use shuttle::future::JoinHandle;
use shuttle::rand::{RngCore, thread_rng};
use shuttle::scheduler::RandomScheduler;
use tokio::runtime::{Builder, Runtime};

const SEED: u64 = 1;
/// Several times what any scenario needs, and far less than a lease that nobody gives back.
const MOST_TICKS: usize = 4000;

thread_local!(static IS_EXPLORING: Cell<bool> = const { Cell::new(false) });

pub struct Scheduler {
    runtime: Runtime,
    tick: Duration,
    tasks: RefCell<Vec<JoinHandle<()>>>,
    on_tick: RefCell<Vec<Box<dyn Fn()>>>,
}

pub fn explore(
    schedules: usize,
    tick: Duration,
    scenario: impl Fn(&Scheduler) + Send + Sync + 'static,
) {
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    let runner = shuttle::Runner::new(RandomScheduler::new_from_seed(SEED, schedules), config);
    runner.run(move || {
        // One background task's poll for each tick, so that those interleave too.
        let mut runtime = Builder::new_current_thread();
        runtime.enable_time().start_paused(true).event_interval(1);
        let scheduler = Scheduler {
            runtime: runtime.build().unwrap(),
            tick,
            tasks: RefCell::default(),
            on_tick: RefCell::default(),
        };
        let _in_runtime = scheduler.runtime.enter();
        scenario(&scheduler);
    });
}

impl Scheduler {
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let task = shuttle::future::spawn_local(task);
        self.tasks.borrow_mut().push(task);
    }

    pub fn on_tick(&self, work: impl Fn() + 'static) {
        self.on_tick.borrow_mut().push(Box::new(work));
    }

    /// Runs `work` to its end with no other task in between.
    pub fn alone<T>(&self, work: impl Future<Output = T>) -> T {
        IS_EXPLORING.set(false);
        let output = self.runtime.block_on(work);
        IS_EXPLORING.set(true);
        output
    }

    /// Moves the clock, as one more task, until the others have finished.
    pub fn run(&self) {
        let tasks = self.tasks.take();
        for _ in 0..MOST_TICKS {
            if tasks.iter().all(JoinHandle::is_finished) {
                return;
            }
            self.runtime.block_on(tokio::time::advance(self.tick));
            self.on_tick.borrow().iter().for_each(|work| work());
            shuttle::thread::yield_now();
        }
        panic!("a task hangs");
    }
}

/// A number below `bound` that is part of the schedule.
pub fn choose(bound: u64) -> u64 {
    match IS_EXPLORING.get() {
        true => thread_rng().next_u64() % bound,
        false => 0,
    }
}

/// Mostly few, and sometimes enough for a whole write to pass.
fn turns() -> u64 {
    match choose(12) {
        11 => choose(60),
        other => other % 2,
    }
}

/// Lets other tasks run, at an await.
pub async fn dawdle() {
    for _ in 0..turns() {
        shuttle::future::yield_now().await;
    }
}

/// Lets other tasks run in the middle of a poll, as other threads would.
pub fn preempt() {
    for _ in 0..turns() {
        shuttle::thread::yield_now();
    }
}
