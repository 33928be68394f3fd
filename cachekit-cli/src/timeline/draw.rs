//! A history as text: time runs down, and each instance has a column.

use std::fmt;

use jiff::Timestamp;

use super::NAMESPACE_KEY;
use super::event::{Event, Kind};
use super::history::{History, MarkedEvent, Race, Verdict};
use crate::output::Report;
use crate::safe_text::one_line;

/// With more instances than this, one column holds them all and each row names its own.
const MOST_COLUMNS: usize = 12;
const LONGEST_FIELD: usize = 64;

struct Row<'a> {
    time: Timestamp,
    event: &'a Event,
    text: String,
    /// Whether a load begins (1) or ends (-1) here.
    loads: isize,
    race: Option<&'a Race>,
}

impl Report for History {}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.rows();
        let Some(start) = rows.first().map(|row| row.time) else {
            return Ok(());
        };
        let (key, namespace) = (one_line(&self.key), field(&self.namespace));
        writeln!(f, "{key} in namespace {namespace}, from {start:.6}\n")?;
        self.draw_table(f, &rows, start)?;
        for (row, race) in rows.iter().filter_map(|row| Some((row, row.race?))) {
            writeln!(
                f,
                "\nRACE: the fill at {} ms {}",
                offset(start, row.time),
                self.explain(race, start)
            )?;
        }
        if self.damaged_lines > 0 {
            let count = self.damaged_lines;
            writeln!(
                f,
                "\nEvents may be missing: {count} of the lines are damaged."
            )?;
        }
        Ok(())
    }
}

impl History {
    fn draw_table(
        &self,
        f: &mut fmt::Formatter<'_>,
        rows: &[Row<'_>],
        start: Timestamp,
    ) -> fmt::Result {
        let headings: Vec<_> = match self.uses_one_column() {
            true => vec!["instance".into()],
            false => self
                .instances
                .iter()
                .map(|name| format!("instance {}", field(name)))
                .collect(),
        };
        let column_of = |row: &Row<'_>| {
            let mut named = self.instances.iter().take(headings.len());
            named
                .position(|name| *name == row.event.instance)
                .unwrap_or(0)
        };
        let mut widths: Vec<_> = headings.iter().map(|text| text.chars().count()).collect();
        for row in rows {
            widths[column_of(row)] = widths[column_of(row)].max(row.text.chars().count());
        }
        let time_width = rows.last().map_or(0, |row| offset(start, row.time).len());
        let mut draw = |time: &str, cells: Vec<&str>, trace: &str| {
            let cells = cells.iter().zip(&widths);
            let cells: String = cells
                .map(|(cell, &width)| format!("{cell:<width$}   "))
                .collect();
            let line = format!("{time:>time_width$}   {cells}{trace}");
            writeln!(f, "{}", line.trim_end())
        };

        let has_traces = rows.iter().any(|row| row.event.trace_id.is_some());
        draw(
            "ms",
            headings.iter().map(String::as_str).collect(),
            if has_traces { "trace" } else { "" },
        )?;
        let mut loading = vec![0; headings.len()];
        for row in rows {
            let idle_or_loading = |&loads| if loads == 0 { "" } else { "|" };
            let mut cells: Vec<_> = loading.iter().map(idle_or_loading).collect();
            cells[column_of(row)] = &row.text;
            let trace = field(row.event.trace_id.as_deref().unwrap_or_default());
            draw(&offset(start, row.time), cells, &trace)?;
            loading[column_of(row)] += row.loads;
        }
        Ok(())
    }

    fn explain(&self, race: &Race, start: Timestamp) -> String {
        let write = match race.write.and_then(|index| self.events.get(index)) {
            Some(MarkedEvent { event, .. }) => {
                format!(
                    "the write at {} ms on {}",
                    offset(start, event.time),
                    field(&event.instance)
                )
            }
            None => "a write or another fill that is not in these logs".into(),
        };
        let result = match race.verdict {
            Verdict::Refused => "It was refused, so nothing stale was cached.",
            Verdict::Invalidated => "It was stored already invalid, so it is never served.",
            Verdict::Stored => "It was STORED and may be stale, unless the clocks disagree.",
        };
        format!("raced with {write}.\n      {result}")
    }

    fn uses_one_column(&self) -> bool {
        self.instances.len() > MOST_COLUMNS
    }

    /// One row for each event, and one more for the start of each load.
    fn rows(&self) -> Vec<Row<'_>> {
        let mut rows = Vec::new();
        for MarkedEvent { event, race } in &self.events {
            let is_a_load = event.kind == Kind::DbRead;
            if is_a_load {
                rows.push(Row {
                    time: event.began(),
                    event,
                    text: "load begins".into(),
                    loads: 1,
                    race: None,
                });
            }
            rows.push(Row {
                time: event.time,
                event,
                text: describe(event) + if race.is_some() { "  <- RACE" } else { "" },
                loads: -isize::from(is_a_load),
                race: race.as_ref(),
            });
        }
        if self.uses_one_column() {
            for row in &mut rows {
                row.text = format!("{} {}", field(&row.event.instance), row.text);
            }
        }
        rows.sort_by_key(|row| row.time);
        rows
    }
}

fn offset(start: Timestamp, time: Timestamp) -> String {
    format!("{:.3}", time.duration_since(start).as_secs_f64() * 1e3)
}

fn describe(event: &Event) -> String {
    let (verb, usual_outcome) = match event.kind {
        Kind::CacheGet => ("get", ""),
        Kind::DbRead => ("load ends", "ok"),
        Kind::CacheSet => ("fill", "stored"),
        Kind::FillRefused => ("fill refused", ""),
        Kind::CacheFence => ("fence", "raised"),
        Kind::CacheEvict => ("evict", "evicted"),
        Kind::AuditMismatch => ("audit found it stale", "repaired"),
    };
    let mut text = verb.to_owned();
    match event.key.strip_prefix(NAMESPACE_KEY) {
        Some("") => text += " namespace",
        Some(tag) => text += &format!(" tag {}", field(tag)),
        None => {}
    }
    if event.outcome != usual_outcome {
        text += &format!(": {}", field(&event.outcome.replace('_', " ")));
    }
    if let Some(version) = event.version {
        text += &format!(" (v{version})");
    }
    text
}

/// Text from a log, shortened so that it does not widen every row.
fn field(text: &str) -> String {
    match text.char_indices().nth(LONGEST_FIELD) {
        Some((end, _)) => one_line(&text[..end]) + "...",
        None => one_line(text),
    }
}
