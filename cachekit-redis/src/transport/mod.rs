//! Carries calls over one socket. Callers write into shared groups, and one [`Driver`] owns the socket.
//!
//! The driver turns all the groups that are waiting into one write. A call never joins a group that
//! has been sent, so no answer is older than its call.

mod alarm;
mod answers;
mod ask;
mod batch;
mod clock;
mod driver;
mod fills;
mod group;
mod key_list;
mod leases;
mod pace;
mod plain;
mod queue;
mod reads;
mod route;
mod steps;
mod traffic;

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use bytes::Bytes;
use cachekit::backend::{Batch, Progress, Reading, Reply, Request, Step, Ticket, Waiter};
use tokio::sync::Semaphore;

use self::answers::Outcome;
use self::ask::Ask;
use self::batch::BYTES_IN_FLIGHT;
#[cfg(test)]
pub(crate) use self::batch::KEYS_IN_FLIGHT;
use self::clock::Clock;
pub(crate) use self::clock::{ServerTime, server_time};
pub(crate) use self::driver::{Driver, Stream};
use self::fills::PlainFill;
pub(crate) use self::group::BATCH_BYTES;
#[cfg(test)]
pub(crate) use self::group::BATCH_KEYS;
use self::group::{Call, Room};
use self::leases::PlainLease;
use self::plain::Plain;
use self::queue::{Joined, NotJoined, Queue};
pub(crate) use self::route::Route;
pub(crate) use self::traffic::Traffic;
use crate::config::Address;
use crate::error::{Failure, closed};
use crate::resp::{Value, put_command};
use crate::script::{Proof, SMALL, payload_len};

/// How much of each key's bytes a read fetches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    Whole,
    Head,
}

/// The callers' end of a socket.
pub(crate) struct Transport {
    pub address: Address,
    pub traffic: Traffic,
    pub clock: Clock,
    /// What readings and replies give as the server's era.
    era: AtomicU64,
    /// False for a cluster's node.
    mixes_keys: bool,
    route: OnceLock<Route>,
    /// The bytes that a key is expected to bring back.
    value_size: AtomicUsize,
    /// The next script is to be sent with its source.
    lacks_script: AtomicBool,
    pub plain: Plain,
    queue: Queue,
    /// One permit for each byte of the large values that are queued or in flight.
    room: Arc<Semaphore>,
}

impl Transport {
    pub fn new(address: Address, mixes_keys: bool) -> Self {
        Self {
            address,
            traffic: Traffic::new(),
            clock: Clock::new(),
            era: AtomicU64::new(0),
            mixes_keys,
            route: OnceLock::new(),
            value_size: AtomicUsize::new(0),
            lacks_script: AtomicBool::new(false),
            plain: Plain::new(),
            queue: Queue::new(),
            room: Arc::new(Semaphore::new(BYTES_IN_FLIGHT)),
        }
    }

    pub fn route(&self) -> &Route {
        self.route.get().unwrap_or(&Route::Direct)
    }

    /// Call it once, while no call is waiting.
    pub fn set_route(&self, route: Route) {
        _ = self.route.set(route);
    }

    pub fn is_sharded(&self) -> bool {
        matches!(self.route(), Route::Sharded(_))
    }

    /// How each reply shows its era, if it does.
    pub fn proof(&self) -> Option<Proof> {
        match self.route() {
            Route::Sharded(proof) => *proof,
            _ => None,
        }
    }

    /// Whether one command may name several keys. If not, the steps of a call must share their key.
    fn mixes_keys(&self) -> bool {
        self.mixes_keys && !self.is_sharded()
    }

    pub fn era(&self) -> u64 {
        self.era.load(SeqCst)
    }

    pub fn set_era(&self, era: u64) {
        self.era.store(era, SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.queue.cause_of_end().is_some()
    }

    /// The bytes of large values that are queued or in flight.
    pub fn backlog(&self) -> usize {
        BYTES_IN_FLIGHT - self.room.available_permits()
    }

    /// Whether a caller waits for one of the calls from [`Self::queue`].
    pub fn has_queued_callers(&self) -> bool {
        self.queue.alarm.has_callers()
    }

    fn size_of(&self, part: Part) -> usize {
        match part {
            Part::Whole => self.value_size.load(Relaxed),
            Part::Head => 0,
        }
    }

    fn saw_values_of(&self, size: usize) {
        // Groups shrink at once when values grow, and grow slowly when values shrink.
        let old = self.value_size.load(Relaxed);
        let new = size.max(old / 2);
        // Every caller reads it, so a small change is not worth a write.
        if new.abs_diff(old) > SMALL / 4 {
            self.value_size.store(new, Relaxed);
        }
    }

    /// Adds `request` to a group, if that needs no waiting.
    pub fn queue(&self, request: Request<'_>, waiter: Waiter<'_>) -> Option<Ticket> {
        let call = match request {
            Request::Read(keys) => Call::Read {
                keys,
                part: Part::Whole,
                asking: false,
            },
            Request::Apply(steps) => {
                let room = match room_for(steps) {
                    Some(bytes) => Some(self.room.clone().try_acquire_many_owned(bytes).ok()?),
                    None => None,
                };
                (self.plain_call(steps, room)).unwrap_or_else(|room| Call::Apply {
                    steps,
                    asking: false,
                    with_source: false,
                    room,
                })
            }
        };
        let joined = self.queue.join(call, Some(waiter), None, self).ok()?;
        Some(Ticket {
            batch: joined.answers,
            call: joined.call,
            places: joined.places,
        })
    }

    /// Reads `keys`. With `asking`, a cluster node has redirected them here.
    pub async fn read(
        &self,
        keys: &[Bytes],
        part: Part,
        asking: bool,
    ) -> Result<Vec<Reading>, Failure> {
        let keys = &Vec::from_iter(keys.iter().map(|key| &key[..]));
        let joined = self.call(Call::Read { keys, part, asking }).await?;
        let Some(Outcome::Readings { distinct, places }) = joined.answers.outcome() else {
            return Err(self.ended());
        };
        let reading = |&place: &u32| distinct[place as usize].clone();
        let readings: Result<_, _> = places[joined.places].iter().map(reading).collect();
        readings.map_err(|refusal| refusal.failure(&self.address))
    }

    pub async fn apply(&self, steps: &[Step], asking: bool) -> Result<Vec<Reply>, Failure> {
        let plain = self.plain_call(steps, None).ok().filter(|_| !asking);
        if let Some(mut call) = plain {
            if let Call::Fill(_, room) = &mut call {
                *room = self.wait_for_room(steps).await;
            }
            let joined = self.call(call).await?;
            if let Some(reply) = joined.answers.reply(joined.places.start) {
                return Ok(vec![reply]);
            }
        }
        match self.run_script(steps, asking, false).await {
            Err(Failure::Refused(refusal, _)) if refusal.is_for_lack_of_script() => {
                self.run_script(steps, asking, true).await
            }
            outcome => outcome,
        }
    }

    /// Gives `room` back if `steps` are for the script.
    fn plain_call<'a>(&self, steps: &'a [Step], room: Room) -> Result<Call<'a>, Room> {
        if let Some(lease) = PlainLease::of(steps, self) {
            return Ok(Call::Lease(lease));
        }
        match PlainFill::of(steps, self) {
            Some(fill) => Ok(Call::Fill(fill, room)),
            None => Err(room),
        }
    }

    async fn wait_for_room(&self, steps: &[Step]) -> Room {
        let bytes = room_for(steps)?;
        self.room.clone().acquire_many_owned(bytes).await.ok()
    }

    async fn run_script(
        &self,
        steps: &[Step],
        asking: bool,
        with_source: bool,
    ) -> Result<Vec<Reply>, Failure> {
        let room = self.wait_for_room(steps).await;
        let call = Call::Apply {
            steps,
            asking,
            with_source,
            room,
        };
        let Joined {
            answers, places, ..
        } = self.call(call).await?;
        let replies: Option<_> = places.map(|place| answers.reply(place)).collect();
        replies.ok_or_else(|| self.ended())
    }

    /// Sends `commands`, and fails if the server refuses any. See [`Self::ask_encoded`].
    pub async fn ask<const N: usize, T: Send + 'static>(
        &self,
        commands: [&[&str]; N],
        decode: impl FnOnce([Value; N]) -> Option<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let mut encoded = Vec::new();
        for command in commands {
            put_command(&mut encoded, command);
        }
        let decode = |replies: Vec<Value>| {
            for reply in &replies {
                if let Value::Error(refusal) = reply {
                    return Some(Err(refusal.clone()));
                }
            }
            decode(replies.try_into().ok()?).map(Ok)
        };
        let answer = self.ask_encoded(encoded, N, decode).await?;
        answer.map_err(|refusal| refusal.failure(&self.address))
    }

    /// Sends `count` commands, and ends the connection if `decode` does not recognize their replies.
    pub async fn ask_encoded<T: Send + 'static>(
        &self,
        commands: Vec<u8>,
        count: usize,
        decode: impl FnOnce(Vec<Value>) -> Option<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let (ask, mut decoded) = Ask::new(commands, count, decode);
        self.call(Call::Ask(ask)).await?;
        decoded.try_recv().map_err(|_| self.ended())
    }

    /// Waits for room, and then for the answer.
    async fn call(&self, mut call: Call<'_>) -> Result<Joined, Failure> {
        let mut turn = None;
        let joined = loop {
            match self.queue.join(call, None, turn, self) {
                Ok(joined) => break joined,
                Err(NotJoined::Full(same)) => call = same,
                Err(NotJoined::Ended) => return Err(self.ended()),
            }
            turn = self.queue.turn().await;
        };
        poll_fn(
            |cx| match joined.answers.progress(joined.call, cx.waker()) {
                Progress::Waiting | Progress::Late => Poll::Pending,
                Progress::Answered => Poll::Ready(()),
            },
        )
        .await;
        match joined.answers.outcome() {
            Some(Outcome::Readings { .. } | Outcome::Replies(_)) => Ok(joined),
            Some(Outcome::Refused(refusal)) => Err(refusal.failure(&self.address)),
            Some(Outcome::Ended) | None => Err(self.ended()),
        }
    }

    fn ended(&self) -> Failure {
        let cause = self.queue.cause_of_end();
        Failure::Ended(cause.unwrap_or_else(|| closed(&self.address)))
    }
}

/// The permits that `steps` need for their values, if those are large.
fn room_for(steps: &[Step]) -> Option<u32> {
    let bytes = payload_len(steps);
    (bytes > SMALL).then(|| bytes.min(BYTES_IN_FLIGHT) as u32)
}
