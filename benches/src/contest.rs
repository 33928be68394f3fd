//! Times contenders in turns, so that a noisy moment hurts all of them alike.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::{BoxFuture, join_all};
use futures_util::{StreamExt, stream};

use crate::Options;
use crate::values::Ids;

/// A service's tasks yield now and then. One that only ever hit memory would not.
const CALLS_BETWEEN_YIELDS: u64 = 256;

/// One way of doing a case's work.
pub struct Contender {
    name: &'static str,
    work_until: Box<dyn Fn(Rng, Arc<AtomicBool>) -> BoxFuture<'static, u64> + Send + Sync>,
}

impl Contender {
    /// `call` is given a random number, from which it picks what to do.
    pub fn new<F>(
        name: &'static str,
        call: impl Fn(u64) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: Send> + Send,
    {
        let work_until = move |mut rng: Rng, stop: Arc<AtomicBool>| -> BoxFuture<'static, u64> {
            Box::pin(async move {
                let mut calls = 0;
                while !stop.load(Relaxed) {
                    black_box(call(rng.u64(..)).await);
                    calls += 1;
                    if calls % CALLS_BETWEEN_YIELDS == 0 {
                        tokio::task::yield_now().await;
                    }
                }
                calls
            })
        };
        Self {
            name,
            work_until: Box::new(work_until),
        }
    }

    /// Like [`Self::new`], for a `call` that takes an id. Each of `ids` is made warm first.
    pub async fn over<F>(
        name: &'static str,
        ids: Ids,
        call: impl Fn(u64) -> F + Copy + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: Send> + Send,
    {
        let warm = stream::iter(ids.all().chain(ids.all())).map(call);
        warm.buffered(32).count().await;
        Self::new(name, move |random| call(ids.pick(random)))
    }

    /// Calls per second.
    async fn turn(&self, tasks: u64, length: Duration, seed: u64) -> f64 {
        let stop = Arc::new(AtomicBool::new(false));
        let began = Instant::now();
        let start = |task| (self.work_until)(Rng::with_seed(seed * tasks + task), stop.clone());
        let workers: Vec<_> = (0..tasks).map(start).map(tokio::spawn).collect();
        // This is the main thread, and the workers are on the runtime's.
        std::thread::sleep(length);
        stop.store(true, Relaxed);
        let calls = join_all(workers).await.into_iter();
        let calls: u64 = calls.map(|calls| calls.expect("a worker panicked")).sum();
        calls as f64 / began.elapsed().as_secs_f64()
    }
}

/// A Markdown table of cases, printed as they finish.
pub struct Table<'o> {
    options: &'o Options,
    turn: Duration,
}

impl<'o> Table<'o> {
    pub fn begin(options: &'o Options, title: &str) -> Self {
        println!("\n### {title}\n");
        println!("| Case | Tasks | cachekit, calls/s | Against | Calls/s | Ratio |");
        println!("|---|--:|--:|---|--:|--:|");
        let turn = options.turn();
        Self { options, turn }
    }

    pub fn with_turns_of(self, turn: Duration) -> Self {
        Self { turn, ..self }
    }

    pub fn wants(&self, case: &str) -> bool {
        case.contains(&self.options.only)
    }

    /// Prints one row for each of `others`. A ratio is the median of the rounds' own ratios.
    pub async fn contest(&self, case: &str, tasks: u64, ours: &Contender, others: &[Contender]) {
        if !self.wants(case) {
            return;
        }
        let all: Vec<&Contender> = std::iter::once(ours).chain(others).collect();
        let mut rates = vec![Vec::new(); all.len()];
        // Round 0 warms up.
        for round in 0..=self.options.rounds {
            for turn in 0..all.len() {
                let who = (turn + round) % all.len();
                let rate = all[who].turn(tasks, self.turn, round as u64).await;
                rates[who].extend((round > 0).then_some(rate));
            }
        }
        for (other, theirs) in others.iter().zip(&rates[1..]) {
            let ratios = rates[0]
                .iter()
                .zip(theirs)
                .map(|(ours, theirs)| ours / theirs);
            println!(
                "| {case} | {tasks} | {} | {} | {} | {:.2}x |",
                thousands(median(rates[0].iter().copied())),
                other.name,
                thousands(median(theirs.iter().copied())),
                median(ratios),
            );
        }
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// `12,345`.
pub fn thousands(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups = digits.as_bytes().rchunks(3).rev();
    let groups: Vec<_> = groups.map(String::from_utf8_lossy).collect();
    groups.join(",")
}
