//! What one key holds, for operators.

use std::time::Duration;

use bytes::BytesMut;

use crate::backend::{BackendError, Millis};
use crate::key::Key;
use crate::observe::Instance;
use crate::protocol::body::Body;
use crate::protocol::found::Found;
use crate::protocol::record::{Record, State, StoredValue};
use crate::read::{Reader, Stamps};
use crate::sources::Dependency;
use crate::version::Version;

/// What one key holds. From [`Cache::inspect`](crate::Cache::inspect).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// What a reader would find.
    pub state: EntryState,
    /// The stored value, whether or not a reader would be served it.
    pub value: Option<InspectedValue>,
    /// The time until the deadline of a load's lease, or of the last writer's fence.
    pub deadline_in: Option<Duration>,
    /// The version below which values are refused, and for how much longer.
    pub floor: Option<(Version, Duration)>,
}

/// What a reader would find at a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryState {
    /// Nothing.
    Absent,
    /// A value that is a hit for readers of its type.
    Value,
    /// A value past its TTL, kept for `stale_if_error`.
    Expired,
    /// A value that the eviction of a tag or a dependency, a clear or a failover has made a miss.
    Invalidated,
    /// A load is under way, and there is no value to serve meanwhile.
    Lease,
    /// A write is under way.
    Fence,
    /// No value, but other entries depend on the key. Its own readers keep their entries beside it,
    /// where this does not look.
    Mark,
    /// Bytes that are not an entry. Readers replace them.
    Unreadable,
}

/// A stored value and its header.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InspectedValue {
    /// The value, decompressed. `None` for a row that does not exist.
    pub message_pack: Option<Vec<u8>>,
    /// The row's version, if its reader gave one.
    pub version: Option<Version>,
    /// The [instance](crate::Cache::instance) that wrote it.
    pub instance: String,
    /// The time since it was written.
    pub age: Duration,
    /// The time until it expires.
    pub ttl: Duration,
    /// Its tags.
    pub tags: Vec<String>,
    /// The keys and tags that its load used.
    pub dependencies: Vec<InspectedDependency>,
    /// The bytes that the entry takes in the backend.
    pub size: usize,
}

/// A key or tag that a value was built from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InspectedDependency {
    /// The key, or `#` and the tag.
    pub name: String,
    /// False if it has been evicted or has expired since, which ends the value.
    pub is_current: bool,
}

pub(crate) async fn inspect(reader: &Reader, key: &Key) -> Result<Inspection, BackendError> {
    let name = reader.namespace.entry(key);
    let own_fill = reader.fills.of(std::iter::once(&name[..]));
    reader.fills.wait(own_fill, reader.settings.timeout).await;
    let reading = reader.client.read(&[name]).await?.swap_remove(0);
    let (bytes, now) = (reading.bytes, reading.now);
    let size = bytes.as_ref().map_or(0, |bytes| bytes.len());
    let is_foreign = bytes
        .clone()
        .is_some_and(|bytes| Record::parse(bytes).is_none());
    let record = Record::at(bytes, now);
    let until = |time: Millis| Duration::from_millis(time.saturating_sub(now));
    let mut found = Inspection {
        state: if is_foreign {
            EntryState::Unreadable
        } else {
            EntryState::Absent
        },
        value: None,
        deadline_in: None,
        floor: record
            .floor(now)
            .map(|floor| (floor, until(record.floor_until))),
    };
    match &record.state {
        State::Stamp(_) => found.state = EntryState::Mark,
        State::Fence { writers, .. } => {
            found.state = EntryState::Fence;
            found.deadline_in = writers.iter().map(|writer| until(writer.deadline)).max();
        }
        State::Entry { value, lease } => {
            if let Some(value) = value {
                let header = (record.version, size);
                (found.state, found.value) =
                    inspect_value(reader, value, header, (reading.era, now)).await?;
            }
            found.deadline_in = lease.map(|lease| until(lease.deadline));
            if lease.is_some() && found.state != EntryState::Value {
                found.state = EntryState::Lease;
            }
        }
    }
    Ok(found)
}

async fn inspect_value(
    reader: &Reader,
    stored: &StoredValue,
    (version, size): (Version, usize),
    (era, now): (u64, Millis),
) -> Result<(EntryState, Option<InspectedValue>), BackendError> {
    let limit = reader.settings.max_value_size;
    let readable = Body::parse(stored.body()).and_then(|body| Some((body.payload(limit)?, body)));
    let Some((payload, body)) = readable else {
        return Ok((EntryState::Unreadable, None));
    };
    let age = now.saturating_sub(stored.written());
    let mut value = InspectedValue {
        message_pack: (!body.head.absent).then(|| crate::value::message_pack(&payload).to_vec()),
        version: body.head.versioned.then_some(version),
        instance: Instance(body.head.instance).to_string(),
        age: Duration::from_millis(age),
        ttl: Duration::from_millis(body.head.fresh_for.saturating_sub(age)),
        tags: body
            .tags()
            .map(|tag| String::from_utf8_lossy(tag).into())
            .collect(),
        dependencies: Vec::new(),
        size,
    };
    let mut stamps = Stamps::new(&reader.namespace, value.tags.iter().map(String::as_str));
    let dependencies = Vec::from_iter(body.dependencies());
    let name = |used: &Dependency| reader.namespace.name_in(&used.name, &mut BytesMut::new());
    let names = dependencies.iter().map(name).chain(stamps.names());
    let readings = reader.client.read_heads(&Vec::from_iter(names)).await?;
    let mut readings = readings.iter();
    for (used, reading) in dependencies.iter().zip(&mut readings) {
        value.dependencies.push(InspectedDependency {
            name: String::from_utf8_lossy(&used.name).into(),
            is_current: Found::borrowing(reading).generation() == used.generation,
        });
    }
    stamps.take_in(&mut readings);
    let state = if stamps.digest(era, &Default::default()) != Some(body.head.stamps)
        || value.dependencies.iter().any(|used| !used.is_current)
    {
        EntryState::Invalidated
    } else if value.ttl.is_zero() {
        EntryState::Expired
    } else {
        EntryState::Value
    };
    Ok((state, Some(value)))
}
