//! One of the cache's events, as tracing-subscriber writes it in JSON.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The fields that tie an event to a request, in order of preference.
const TRACE_FIELDS: [&str; 9] = [
    "trace_id",
    "traceId",
    "trace.id",
    "request_id",
    "requestId",
    "request.id",
    "x_request_id",
    "req_id",
    "correlation_id",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    CacheGet,
    DbRead,
    CacheSet,
    FillRefused,
    CacheFence,
    CacheEvict,
    AuditMismatch,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Event {
    /// When it ended.
    #[serde(serialize_with = "as_text")]
    pub time: Timestamp,
    #[serde(rename = "event")]
    pub kind: Kind,
    pub outcome: String,
    pub instance: String,
    #[serde(skip)]
    pub namespace: String,
    pub key: String,
    pub version: Option<u64>,
    pub duration_us: u64,
    pub trace_id: Option<String>,
}

impl Event {
    pub fn began(&self) -> Timestamp {
        let duration = SignedDuration::from_micros(self.duration_us.try_into().unwrap_or(i64::MAX));
        self.time.checked_sub(duration).unwrap_or(self.time)
    }

    pub fn is_a_write(&self) -> bool {
        matches!(self.kind, Kind::CacheFence | Kind::CacheEvict)
    }
}

fn as_text<S: serde::Serializer>(time: &Timestamp, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{time:.6}"))
}

/// The event that a JSON object describes, if it describes one.
pub fn event_of(record: &Value) -> Result<Option<Event>, &'static str> {
    let fields = record
        .get("fields")
        .filter(|fields| fields.is_object())
        .unwrap_or(record);
    let text = |name: &str| fields.get(name).and_then(text_of);
    // A collector that knows only floats writes 7 as 7.0.
    let number = |name: &str| text(name)?.trim_end_matches(".0").parse().ok();
    let kind = Kind::deserialize(&fields["event"]).ok();
    let (Some(kind), Some(key), Some(instance)) = (kind, text("key"), text("instance")) else {
        return Ok(None);
    };
    let times = ["timestamp", "time", "@timestamp"].into_iter();
    let time = times
        .filter_map(|name| record[name].as_str())
        .find_map(|time| time.parse().ok());
    Ok(Some(Event {
        time: time.ok_or("this event has no RFC 3339 timestamp, so it cannot be put in order")?,
        kind,
        outcome: text("outcome").unwrap_or_default(),
        instance,
        namespace: text("namespace").unwrap_or_default(),
        key,
        version: number("version"),
        duration_us: number("duration_us").unwrap_or(0),
        trace_id: trace_id(record, fields),
    }))
}

fn trace_id(record: &Value, fields: &Value) -> Option<String> {
    let spans = record["spans"].as_array().into_iter().flatten().rev();
    let holders: Vec<_> = [fields, record, &record["span"]]
        .into_iter()
        .chain(spans)
        .collect();
    let held = |name: &str| holders.iter().find_map(|holder| text_of(holder.get(name)?));
    let id = TRACE_FIELDS.into_iter().find_map(held)?;
    // A header's value, recorded with `?`, arrives in quotes.
    Some(id.trim_matches('"').to_owned())
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
