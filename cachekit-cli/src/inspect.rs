//! `cachekit inspect`.

use std::fmt;
use std::time::Duration;

use cachekit::{EntryState, Key, Version};
use clap::Args;
use rmpv::ValueRef;
use serde::ser::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use crate::failure::Failure;
use crate::options::Options;
use crate::output::Report;
use crate::safe_text::one_line;

/// The most names in one line of the text. JSON has them all.
const NAMES_SHOWN: usize = 20;

#[derive(Args)]
pub struct Inspect {
    /// The key without the namespace, such as product:42
    key: Key,
}

#[derive(serde::Serialize)]
pub struct Inspected {
    namespace: String,
    key: String,
    state: &'static str,
    value: Option<Box<RawValue>>,
    version: Option<u64>,
    instance: Option<String>,
    age_ms: Option<u64>,
    ttl_ms: Option<u64>,
    size: Option<usize>,
    tags: Vec<String>,
    dependencies: Vec<Dependency>,
    /// Until a lease's or a fence's deadline.
    deadline_ms: Option<u64>,
    floor: Option<Floor>,
    #[serde(skip)]
    meaning: &'static str,
}

#[derive(serde::Serialize)]
struct Dependency {
    name: String,
    is_current: bool,
}

#[derive(serde::Serialize)]
struct Floor {
    version: u64,
    ttl_ms: u64,
}

impl Inspect {
    pub async fn run(self, options: &Options) -> Result<Inspected, Failure> {
        let found = options.cache()?.inspect(&self.key).await?;
        let has_namespace = (self.key.as_str().split_once(':'))
            .is_some_and(|(first, _)| first == options.namespace());
        let stored = found.value.as_ref();
        let dependencies = stored.iter().flat_map(|stored| &stored.dependencies);
        let dependencies = Vec::from_iter(dependencies.map(|used| Dependency {
            name: used.name.clone(),
            is_current: used.is_current,
        }));
        let (state, meaning) = match found.state {
            EntryState::Value => ("value", ""),
            EntryState::Absent if has_namespace => ("absent", "leave the namespace out of the key"),
            EntryState::Absent => ("absent", ""),
            EntryState::Expired => ("expired", "served only if its function fails"),
            EntryState::Invalidated if dependencies.iter().any(|used| !used.is_current) => (
                "invalidated",
                "a miss, since a dependency was evicted, expired or was loaded again",
            ),
            EntryState::Invalidated => (
                "invalidated",
                "a miss, since a tag's eviction, a clear or a failover",
            ),
            EntryState::Lease => ("lease", "a load is under way"),
            EntryState::Fence => ("fence", "a write is under way"),
            EntryState::Mark => (
                "mark",
                "no value here; other entries depend on this key, and evicting it ends them",
            ),
            _ => ("unreadable", "not an entry; the next reader replaces it"),
        };
        Ok(Inspected {
            namespace: options.namespace().to_owned(),
            key: self.key.to_string(),
            state,
            meaning,
            value: stored
                .map(|stored| to_json(stored.message_pack.as_deref()))
                .transpose()?,
            version: stored.and_then(|stored| stored.version).map(Version::get),
            instance: stored.map(|stored| stored.instance.clone()),
            age_ms: stored.map(|stored| millis(stored.age)),
            ttl_ms: stored.map(|stored| millis(stored.ttl)),
            size: stored.map(|stored| stored.size),
            tags: stored.map(|stored| stored.tags.clone()).unwrap_or_default(),
            dependencies,
            deadline_ms: found.deadline_in.map(millis),
            floor: found.floor.map(|(version, left)| Floor {
                version: version.get(),
                ttl_ms: millis(left),
            }),
        })
    }
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// A cached `None` has no payload.
fn to_json(message_pack: Option<&[u8]>) -> Result<Box<RawValue>, Failure> {
    let unreadable =
        |cause: &dyn fmt::Display| Failure::failed(format!("the value cannot be shown: {cause}"));
    let value = match message_pack {
        Some(mut bytes) => rmpv::decode::read_value_ref(&mut bytes).map_err(|e| unreadable(&e))?,
        None => ValueRef::Nil,
    };
    to_raw_value(&Json(&value)).map_err(|e| unreadable(&e))
}

/// MessagePack as JSON, with fields in their own order. A value that JSON has no form for
/// becomes a string.
struct Json<'a>(&'a ValueRef<'a>);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            ValueRef::Nil => out.serialize_unit(),
            ValueRef::Boolean(flag) => out.serialize_bool(*flag),
            ValueRef::Integer(number) => match number.as_u64() {
                Some(unsigned) => out.serialize_u64(unsigned),
                None => number.as_i64().serialize(out),
            },
            ValueRef::F32(number) if number.is_finite() => out.serialize_f32(*number),
            ValueRef::F64(number) if number.is_finite() => out.serialize_f64(*number),
            ValueRef::F32(_) | ValueRef::F64(_) => out.collect_str(self.0),
            ValueRef::String(text) => out.serialize_str(&String::from_utf8_lossy(text.as_bytes())),
            ValueRef::Binary(bytes) | ValueRef::Ext(_, bytes) => {
                match uuid::Uuid::from_slice(bytes) {
                    // The type is not stored, and 16 bytes are nearly always a UUID.
                    Ok(uuid) => out.collect_str(&uuid),
                    Err(_) => out.serialize_bytes(bytes),
                }
            }
            ValueRef::Array(items) => out.collect_seq(items.iter().map(Json)),
            ValueRef::Map(entries) => {
                out.collect_map(entries.iter().map(|(key, value)| (name(key), Json(value))))
            }
        }
    }
}

fn name(key: &ValueRef<'_>) -> String {
    match key {
        ValueRef::String(text) => String::from_utf8_lossy(text.as_bytes()).into_owned(),
        other => other.to_string(),
    }
}

impl Inspected {
    /// The names of the dependencies that are current, or of those that are not.
    fn dependency_names(&self, is_current: bool) -> Option<String> {
        let matching = (self.dependencies.iter()).filter(|used| used.is_current == is_current);
        let names = Vec::from_iter(matching.map(|used| used.name.as_str()));
        match names.split_at(names.len().min(NAMES_SHOWN)) {
            ([], _) => None,
            (shown, []) => Some(shown.join(" ")),
            (shown, rest) => Some(format!("{} and {} more", shown.join(" "), rest.len())),
        }
    }
}

impl Report for Inspected {}

impl fmt::Display for Inspected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |millis: u64| {
            format!(
                "{:#}",
                jiff::SignedDuration::from_millis(millis.cast_signed())
            )
        };
        let state = match self.meaning {
            "" => self.state.to_owned(),
            meaning => format!("{} ({meaning})", self.state),
        };
        let floor = |floor: &Floor| format!("version {} for {}", floor.version, time(floor.ttl_ms));
        let fields = [
            ("namespace", Some(self.namespace.clone())),
            ("key", Some(self.key.clone())),
            ("state", Some(state)),
            ("value", self.value.as_ref().map(ToString::to_string)),
            ("version", self.version.map(|version| version.to_string())),
            ("instance", self.instance.clone()),
            ("age", self.age_ms.map(time)),
            ("ttl", self.ttl_ms.map(time)),
            ("size", self.size.map(|size| format!("{size} bytes"))),
            ("tags", (!self.tags.is_empty()).then(|| self.tags.join(" "))),
            ("ended by", self.dependency_names(false)),
            ("depends on", self.dependency_names(true)),
            (
                "deadline",
                self.deadline_ms.map(|left| format!("in {}", time(left))),
            ),
            ("floor", self.floor.as_ref().map(floor)),
        ];
        for (label, text) in fields {
            if let Some(text) = text {
                writeln!(f, "{label:<10} {}", one_line(&text))?;
            }
        }
        Ok(())
    }
}
