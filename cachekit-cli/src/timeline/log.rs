//! Finds the cache's events in tracing-subscriber's JSON logs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::failure::Failure;

/// An event's line is a few hundred bytes. A longer line than this is something else.
const LONGEST_LINE: u64 = 1 << 20;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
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

#[derive(Debug, Serialize)]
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

/// Gives `found` each event in the file, and passes over every other line. Returns how many
/// lines looked like events and were not valid JSON.
pub fn read(path: &Path, mut found: impl FnMut(Event)) -> Result<u64, Failure> {
    let unreadable = |error: io::Error| Failure::usage(format!("{}: {error}", path.display()));
    let mut input: Box<dyn BufRead> = match path.to_str() {
        Some("-") => Box::new(io::stdin().lock()),
        _ => Box::new(BufReader::new(File::open(path).map_err(unreadable)?)),
    };
    let (mut line, mut damaged) = (Vec::new(), 0);
    for number in 1_u64.. {
        line.clear();
        let length = input
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line);
        match length.map_err(unreadable)? as u64 {
            0 => break,
            LONGEST_LINE if !line.ends_with(b"\n") => {
                input.skip_until(b'\n').map_err(unreadable)?;
                continue;
            }
            _ => {}
        }
        let line = String::from_utf8_lossy(&line);
        // Far quicker than parsing the lines that are not ours.
        if !line.contains("duration_us") {
            continue;
        }
        for record in objects_in(&line) {
            let Some(record) = record else {
                damaged += u64::from(line.contains("instance"));
                break;
            };
            let at = |fault| Failure::failed(format!("{}, line {number}: {fault}", path.display()));
            event_of(record)
                .map_err(at)?
                .into_iter()
                .for_each(&mut found);
        }
    }
    Ok(damaged)
}

/// Collectors such as `docker compose logs` and journald put their own words before an object,
/// and some put several on a line. `None` stands for a damaged one.
fn objects_in(mut line: &str) -> impl Iterator<Item = Option<Value>> {
    std::iter::from_fn(move || {
        line = &line[line.find('{')?..];
        let mut values = serde_json::Deserializer::from_str(line).into_iter();
        let object = values.next()?.ok();
        line = if object.is_some() {
            &line[values.byte_offset()..]
        } else {
            ""
        };
        Some(object)
    })
}

fn event_of(mut record: Value) -> Result<Option<Event>, &'static str> {
    // Docker's log files hold each line as a string.
    if let Some(inner) = record["log"]
        .as_str()
        .and_then(|line| objects_in(line).next()?)
    {
        record = inner;
    }
    let fields = record
        .get("fields")
        .filter(|fields| fields.is_object())
        .unwrap_or(&record);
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
        trace_id: trace_id(&record, fields),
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
