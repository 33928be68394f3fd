//! A fresh key on the backend under test, and short ways to say each step.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::queued::answers;
use crate::backend::{
    Action, Backend, Batch, Floor, Generation, Lease, NewValue, Rank, Reading, Reply, Request,
    Stamp, Step, WriteThrough,
};
use crate::protocol::record::{Record, State, StoredValue};

/// Outlasts any case.
pub const LONG: Duration = Duration::from_secs(300);
/// For what a case waits to see end.
pub const BRIEF: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Subject<'a> {
    pub backend: &'a dyn Backend,
    pub key: Bytes,
    /// Whether its calls try [`Backend::queue`] first.
    is_queued: bool,
}

impl<'a> Subject<'a> {
    pub fn new(backend: &'a dyn Backend) -> Self {
        let key = format!("conformance:{:x}", fastrand::u64(..)).into();
        Self {
            backend,
            key,
            is_queued: false,
        }
    }

    pub fn queued(self, is_queued: bool) -> Self {
        Self { is_queued, ..self }
    }

    pub fn another(&self) -> Self {
        Self::new(self.backend).queued(self.is_queued)
    }

    pub fn step(&self, action: Action) -> Step {
        let key = self.key.clone();
        Step { key, action }
    }

    pub async fn apply(&self, action: Action) -> Reply {
        only(self.apply_all(vec![self.step(action)]).await)
    }

    pub async fn apply_all(&self, steps: Vec<Step>) -> Vec<Reply> {
        let (request, reply) = (Request::Apply(&steps), |it: &dyn Batch, place| {
            it.reply(place)
        });
        if self.is_queued
            && let Some(replies) = answers(self.backend, request, reply).await
        {
            return replies;
        }
        self.backend.apply(steps).await.expect("a step failed")
    }

    pub async fn read(&self) -> Reading {
        only(self.read_all(vec![self.key.clone()]).await)
    }

    pub async fn read_all(&self, keys: Vec<Bytes>) -> Vec<Reading> {
        let names = Vec::from_iter(keys.iter().map(|key| &key[..]));
        let reading = |it: &dyn Batch, place| it.reading(place).cloned();
        if self.is_queued
            && let Some(readings) = answers(self.backend, Request::Read(&names), reading).await
        {
            return readings;
        }
        self.backend.read(keys).await.expect("a read failed")
    }

    pub async fn is_empty(&self) -> bool {
        self.read().await.bytes.is_none()
    }

    pub async fn stored(&self) -> Option<StoredValue> {
        stored_in(self.read().await)
    }

    pub async fn generation(&self) -> Option<Generation> {
        generation_in(self.read().await)
    }

    pub async fn holds(&self, value: &NewValue) -> bool {
        let stored = self.stored().await;
        stored.is_some_and(|stored| stored.body() == value.body)
    }

    /// Takes a lease, which must be granted.
    pub async fn leased(&self, request: Action) -> Lease {
        match self.apply(request).await {
            Reply::Leased(lease) => lease,
            other => panic!("expected a lease, got {other:?}"),
        }
    }

    /// Takes a lease and fills it.
    pub async fn load(&self, value: &NewValue) -> Reply {
        let lease = self.leased(lease(LONG)).await;
        self.apply(fill(lease, value)).await
    }

    /// Raises a fence and returns its seal.
    pub async fn fenced(&self, writer: u64) -> u64 {
        match self.apply(fence(writer, LONG)).await {
            Reply::Raised { seal } => seal,
            other => panic!("expected a fence, got {other:?}"),
        }
    }

    pub async fn stamped(&self, life: Duration) -> Stamp {
        match self.apply(stamp(life)).await {
            Reply::Stamp(stamp) => stamp,
            other => panic!("expected a stamp, got {other:?}"),
        }
    }
}

fn only<T>(mut answers: Vec<T>) -> T {
    assert_eq!(answers.len(), 1, "one request needs one answer");
    answers.remove(0)
}

pub fn stored_in(reading: Reading) -> Option<StoredValue> {
    match Record::at(reading.bytes, reading.now).state {
        State::Entry { value, .. } => value,
        _ => None,
    }
}

pub fn generation_in(reading: Reading) -> Option<Generation> {
    Record::at(reading.bytes, reading.now).generation()
}

pub async fn eventually<T, Attempt>(what: &str, attempt: impl Fn() -> Attempt) -> T
where
    Attempt: Future<Output = Option<T>>,
{
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt().await {
            return found;
        }
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// A value that differs from every other.
pub fn value(rank: Rank) -> NewValue {
    let body = std::iter::repeat_with(|| fastrand::u8(..)).take(40);
    NewValue {
        rank,
        life: LONG,
        body: body.collect(),
    }
}

pub fn row(version: u64) -> NewValue {
    value(Rank::At(version.into()))
}

pub fn floor(version: u64) -> Floor {
    Floor {
        version: version.into(),
        life: LONG,
    }
}

pub fn lease(term: Duration) -> Action {
    lease_over(None, false, term)
}

pub fn lease_over(seen: Option<&StoredValue>, keep_value: bool, term: Duration) -> Action {
    Action::Lease {
        nonce: fastrand::u64(..),
        term,
        life: LONG,
        replaces: seen.map(StoredValue::head),
        keep_value,
    }
}

pub fn fill(lease: Lease, value: &NewValue) -> Action {
    Action::Fill {
        token: lease.token,
        value: value.clone(),
    }
}

pub fn put(value: &NewValue) -> Action {
    let Rank::At(version) = value.rank else {
        panic!("a put needs a version");
    };
    Action::Put {
        floor: floor(version.get()),
        value: value.clone(),
    }
}

pub fn fence(writer: u64, term: Duration) -> Action {
    Action::Fence {
        writer,
        term,
        floor: None,
    }
}

pub fn evict(floor: Option<Floor>) -> Action {
    Action::Evict {
        writer: None,
        floor,
        write_through: None,
    }
}

pub fn release(writer: u64, through: Option<(u64, &NewValue)>) -> Action {
    Action::Evict {
        writer: Some(writer),
        floor: None,
        write_through: through.map(|(seal, value)| WriteThrough {
            seal,
            value: value.clone(),
        }),
    }
}

pub fn mark(life: Duration) -> Action {
    let nonce = fastrand::u64(..);
    Action::Mark { nonce, life }
}

pub fn stamp(life: Duration) -> Action {
    let nonce = fastrand::u64(..);
    Action::Stamp { nonce, life }
}
