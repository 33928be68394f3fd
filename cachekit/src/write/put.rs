//! Storing a value that no load produced: by its version, or as a write's result.

use std::pin::{Pin, pin};
use std::time::Duration;

use futures_util::future::join;
use tokio::time::{Instant, timeout};

use super::writer::{Write, run_fenced};
use crate::backend::{NewValue, Reply};
use crate::commit::Scope;
use crate::commit::hidden::evict_at_commit;
use crate::context::Load;
use crate::erased::erase;
use crate::evict::{Eviction, Fences};
use crate::key::Key;
use crate::read::{Call, Row, Stamps, Tracker};
use crate::returned::{Returned, rejoin};
use crate::sources::{Sources, Unfit};
use crate::value::Value;
use crate::version::Version;

/// How [`Cache::put_if_newer`](crate::Cache::put_if_newer) went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Put {
    /// The value is cached.
    Stored,
    /// The key has seen a newer version.
    Older,
    /// A write to the key is under way.
    Fenced,
    /// The value could not be cached, so the key is evicted instead.
    Evicted,
}

pub(crate) async fn put_if_newer(call: Call<'_>, row: Row<'_>, version: Version) -> Put {
    let eviction = Eviction::from(row.key.clone()).version(version);
    let eviction = (
        call.reader.evictor.clone(),
        eviction.origin("(put_if_newer)"),
    );
    // A transaction may yet be rolled back.
    let has_committed = !evict_at_commit(|| eviction.clone());
    if let Some(scope) = Scope::current() {
        scope.fence(eviction).await;
        return Put::Evicted;
    }
    let value = async {
        has_committed.then_some(())?;
        let before = Before::read(&call, row.key).await?;
        // Nothing shows that the tags which the value names have not been evicted since it was read.
        (!call.value_type.has_tags()).then_some(())?;
        let value = before.encode(&call, row, &Sources::default())?;
        before.extend_stamps(&call, value.life).await;
        Some(value)
    };
    let fences = Fences::new([eviction]);
    let Some(reply) = fences.put(value).await else {
        return Put::Evicted;
    };
    call.report_store(row, Some(reply), call.began);
    match reply {
        Reply::Stored => Put::Stored,
        Reply::Older => Put::Older,
        _ => Put::Fenced,
    }
}

pub(crate) async fn write_through<V: Value, R: Returned<V>>(
    call: Call<'_>,
    (key, in_transaction): (&Key, bool),
    mut eviction: Eviction,
    write: Pin<&mut impl Future<Output = R>>,
) -> R {
    (eviction.keys).splice(..0, key.is_usable().then(|| key.clone()));
    let addressed = || (call.reader.evictor.clone(), eviction.clone());
    // A transaction may yet be rolled back.
    if in_transaction || Scope::current().is_some() || evict_at_commit(addressed) {
        let versioned = |eviction: Eviction, value: &V| match call.value_type.version(value) {
            Some(version) => eviction.version(version),
            None => eviction,
        };
        let evict = Write::new(call.reader.evictor.clone(), eviction).amend(versioned);
        return evict.in_transaction(in_transaction).run(write).await;
    }
    let fences = Fences::new([addressed()]);
    // The stamps are read before the write, so that a `clear` during it is not undone.
    let (fences, before) = join(fences.raise(), Before::read(&call, key)).await;
    // The value may be built from other entries, as a reader's may.
    let tracker = Tracker::new(
        &call,
        Default::default(),
        (
            Instant::now(),
            before.as_ref().map_or(0, |before| before.era),
        ),
    );
    let load = before
        .as_ref()
        .map(|_| tracker.load.clone())
        .or_else(Load::current);
    let (fences, value) = match run_fenced(fences, pin!(Load::run(load, write))).await {
        Ok(written) => written,
        Err(failure) => {
            evict_at_commit(addressed);
            return failure;
        }
    };
    // The body may have used a transaction that began in another task.
    let has_committed = !evict_at_commit(addressed);
    let row = call.row(key, erase(value.as_ref()));
    // `None` may mean that the write matched no row, and not that there is none.
    let before = before.filter(|_| has_committed && value.is_some());
    release(&call, fences, eviction, before, (row, tracker)).await;
    rejoin(value)
}

async fn release(
    call: &Call<'_>,
    mut fences: Fences,
    eviction: Eviction,
    before: Option<Before>,
    (row, tracker): (Row<'_>, Tracker),
) {
    let began = Instant::now();
    if let Some(version) = row.version {
        fences.add([(call.reader.evictor.clone(), eviction.version(version))]);
    }
    // The write is over, so a drop from here on leaves the release to the worker.
    let (fences, rows) = (fences.owed(), [row]);
    let finished = timeout(
        call.reader.settings.timeout,
        tracker.finish(call, &rows, before.is_some()),
    )
    .await;
    let used = finished.map_or_else(|_| Sources::unfit(Unfit::MayBeStale), |used| used.of_row(0));
    call.pass_on(&used);
    let value = before
        .as_ref()
        .and_then(|before| before.encode(call, row, &used));
    let life = value.as_ref().map(|value| value.life);
    let stored = fences.release(value).await;
    if let Some((before, life)) = before.zip(life) {
        let reply = if stored { Reply::Stored } else { Reply::Fenced };
        call.report_store(row, Some(reply), began);
        before.extend_stamps(call, life).await;
    }
}

/// The stamps that a value will carry, and the era of its key's server.
struct Before {
    stamps: Stamps,
    era: u64,
}

impl Before {
    /// Creates the stamps that are missing. `None` if the value is not to be stored.
    async fn read(call: &Call<'_>, key: &Key) -> Option<Self> {
        // The read may queue behind large values, which must not hold up the write.
        let limit = call.reader.settings.timeout;
        timeout(limit, Self::read_stamps(call, key)).await.ok()?
    }

    async fn read_stamps(call: &Call<'_>, key: &Key) -> Option<Self> {
        (call.uses_cache() && key.is_usable()).then_some(())?;
        let (reader, mut stamps) = (call.reader, call.stamps());
        let names = stamps.names().chain([reader.namespace.entry(key)]);
        let readings = reader.read(&Vec::from_iter(names)).await?;
        let mut readings = readings.iter();
        stamps.take_in(&mut readings);
        let (tags, steps) = stamps.renewals(call.stamp_life());
        stamps.renewed(tags, &mut reader.apply(&steps).await?.into_iter());
        let era = readings.next()?.era;
        Some(Self { stamps, era })
    }

    fn encode(&self, call: &Call<'_>, row: Row<'_>, used: &Sources) -> Option<NewValue> {
        let own_tags = Default::default();
        let digest = self.stamps.digest(self.era, &own_tags);
        call.encode(
            (row, call.ttl(row)?),
            digest,
            self.stamps.tag_names(&own_tags),
            (used, false),
        )
    }

    async fn extend_stamps(&self, call: &Call<'_>, life: Duration) {
        let steps = call.extend_stamps(&self.stamps, life);
        call.reader.apply(&steps).await;
    }
}
