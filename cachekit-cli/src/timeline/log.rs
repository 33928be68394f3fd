//! Finds the cache's events in a log, however a collector has wrapped them.
//!
//! Docker, journald, CloudWatch and Loki each put a line into a JSON document of their own, as a
//! string or as an object. So every string and object is searched, whatever its name. The search
//! runs while the document is parsed, because an export may not fit in memory.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::event::{Event, event_of};
use super::text::Text;
use crate::failure::Failure;

/// Every event has this field.
const EVENT_FIELD: &str = "duration_us";
/// How journald starts a line that has a control character: as a list of its bytes.
const JOURNALD_BYTES: &str = r#""MESSAGE":["#;
/// The most strings within strings that are searched.
const MOST_WRAPPINGS: u8 = 4;
const NOT_UTF8: &str = "this is not UTF-8 text; decompress the file, or convert it to UTF-8";

#[derive(Default)]
pub struct Summary {
    pub events: u64,
    /// Values that held part of an event and could not be read.
    pub damaged: u64,
    /// A line that cannot be read, and why.
    pub fault: Option<(u64, &'static str)>,
}

/// Gives `found` each event in the file, and passes over everything else.
pub fn read(path: &Path, found: &mut dyn FnMut(Event)) -> Result<Summary, Failure> {
    let unreadable = |error: io::Error| Failure::usage(format!("{}: {error}", path.display()));
    let input: Box<dyn BufRead> = match path.to_str() {
        Some("-") => Box::new(io::stdin().lock()),
        _ => Box::new(BufReader::new(File::open(path).map_err(unreadable)?)),
    };
    let mut text = Text::new(input);
    let mut search = Search {
        found,
        summary: Summary::default(),
        wrappings: 0,
        line: 0,
    };
    search.in_text(&mut text).map_err(unreadable)?;
    let not_utf8 = text.first_line_not_utf8.map(|line| (line, NOT_UTF8));
    Ok(Summary {
        fault: search.summary.fault.or(not_utf8),
        ..search.summary
    })
}

struct Search<'a> {
    found: &'a mut dyn FnMut(Event),
    summary: Summary,
    /// How many strings the search is inside.
    wrappings: u8,
    /// The line of the file on which the outermost value starts.
    line: u64,
}

impl<'a> Search<'a> {
    fn in_text(&mut self, text: &mut Text<impl BufRead>) -> io::Result<()> {
        while text.next_value(may_hold_an_event)? {
            if self.wrappings == 0 {
                self.line = text.line;
            }
            let mut parser = serde_json::Deserializer::from_reader(&mut *text);
            match self.in_value(true).deserialize(&mut parser) {
                Ok(_) => {}
                Err(error) if error.is_io() => return Err(error.into()),
                Err(_) => {
                    self.summary.damaged += u64::from(text.value_so_far().contains(EVENT_FIELD));
                    text.step_back();
                }
            }
        }
        Ok(())
    }

    fn in_string<E: de::Error>(&mut self, string: &str) -> Result<(), E> {
        if self.wrappings == MOST_WRAPPINGS || !may_hold_an_event(string) {
            return Ok(());
        }
        self.wrappings += 1;
        let searched = self.in_text(&mut Text::new(string.as_bytes()));
        self.wrappings -= 1;
        searched.map_err(E::custom)
    }

    fn in_value(&mut self, may_be_an_event: bool) -> ValueSearch<'_, 'a> {
        ValueSearch {
            search: self,
            may_be_an_event,
        }
    }

    fn report_if_an_event(&mut self, record: &Value) {
        match event_of(record) {
            Ok(Some(event)) => {
                self.summary.events += 1;
                (self.found)(event);
            }
            Ok(None) => {}
            Err(fault) => {
                self.summary.damaged += 1;
                self.summary.fault.get_or_insert((self.line, fault));
            }
        }
    }
}

fn may_hold_an_event(text: &str) -> bool {
    text.contains(EVENT_FIELD) || text.contains(JOURNALD_BYTES)
}

/// Searches one JSON value. Returns the value without its lists, which may be long.
struct ValueSearch<'s, 'a> {
    search: &'s mut Search<'a>,
    may_be_an_event: bool,
}

impl<'de> DeserializeSeed<'de> for ValueSearch<'_, '_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueSearch<'_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let search = self.search;
        let events_before = search.summary.events;
        let mut object = Map::new();
        while let Some(name) = members.next_key::<String>()? {
            let value = match name.as_str() {
                "spans" => members.next_value()?,
                "MESSAGE" => {
                    let line: Value = members.next_value()?;
                    let bytes = Vec::<u8>::deserialize(&line).unwrap_or_default();
                    search.in_string(line.as_str().unwrap_or(&String::from_utf8_lossy(&bytes)))?;
                    line
                }
                // An event's own fields, or the labels that Loki has copied from them.
                "fields" | "labels" | "stream" => {
                    members.next_value_seed(search.in_value(false))?
                }
                _ => members.next_value_seed(search.in_value(true))?,
            };
            object.insert(name, value);
        }
        // After a line that is cut at `"fields":`, the next line is in the place of those fields.
        let may_be_an_event = self.may_be_an_event || object.contains_key("fields");
        let object = Value::Object(object);
        // A wrapping may repeat some fields of the event that it holds.
        let is_a_wrapping = search.summary.events > events_before;
        if may_be_an_event && !is_a_wrapping {
            search.report_if_an_event(&object);
        }
        Ok(object)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        while (items.next_element_seed(self.search.in_value(true))?).is_some() {}
        Ok(Value::Null)
    }

    fn visit_str<E: de::Error>(self, string: &str) -> Result<Value, E> {
        self.search.in_string(string)?;
        Ok(string.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }
}
