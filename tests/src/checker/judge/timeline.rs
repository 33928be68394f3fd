//! A stale read, drawn among the events that led to it.

use std::fmt::Write;

use super::row::Requirement;
use crate::history::{COORDINATOR, Event, Outcome, Promise, Sighting, Time, What, between};

/// Events shown on each side of the write that was missed, and before the read.
const CONTEXT: usize = 8;

pub fn title(promise: Promise) -> String {
    format!("VIOLATION of promise {} ({promise:?})", promise as u8)
}

/// Times are counted from the moment when the newer version became required.
pub fn draw<'a>(
    stale: &'a Event,
    read: Sighting,
    required: Requirement,
    context: impl Iterator<Item = &'a Event>,
) -> String {
    let mut events: Vec<_> = context.chain([stale]).collect();
    events.sort_by_key(|event| event.at);
    let pivot = events.partition_point(|event| event.at < required.since);
    let last_fault = events
        .iter()
        .rposition(|event| matches!(event.what, What::Injected(..)));
    let mut text = format!(
        "{}: row {} read as {}, {:.1?} after version {} became required\n",
        title(required.promise()),
        read.id,
        seen(read),
        between(required.since, read.began),
        required.version,
    );
    let mut skipping = true;
    for (index, event) in events.iter().enumerate() {
        let is_shown = index.abs_diff(pivot) <= CONTEXT
            || index + CONTEXT >= events.len()
            || (last_fault.is_some_and(|fault| index >= fault) && is_of_nemesis(event));
        if is_shown {
            let actor = match event.actor {
                COORDINATOR => "checker".into(),
                instance => format!("instance {instance}"),
            };
            let (time, what) = (
                offset(required.since, event.at),
                describe(event, required.since),
            );
            let _ = writeln!(text, "  {time:>14}  {actor:<12} {what}");
        } else if !skipping {
            let _ = writeln!(text, "  {:>14}", "...");
        }
        skipping = !is_shown;
    }
    text
}

fn is_of_nemesis(event: &Event) -> bool {
    matches!(
        event.what,
        What::Injected(..) | What::Killed(_) | What::Healed | What::Recovered
    )
}

fn describe(event: &Event, origin: Time) -> String {
    match &event.what {
        What::Read(read, view) => {
            format!(
                "STALE: {view:?} returns {}, called at {}",
                seen(*read),
                offset(origin, read.began)
            )
        }
        What::Load(load) => {
            format!(
                "load returns {}, begun at {}",
                seen(*load),
                offset(origin, load.began)
            )
        }
        What::WriteBegan { task, .. } => format!("writer {task} begins"),
        What::Deleted { version, .. } => format!("deletes the row as version {version}"),
        What::WriteEnded { task, outcome, .. } => match outcome {
            Outcome::Returned(version) => format!("writer {task} returns version {version}"),
            Outcome::RolledBack => format!("writer {task} has rolled back"),
            Outcome::Interrupted => format!("writer {task} is interrupted"),
            Outcome::StillRunning => format!("writer {task} is dropped, and its statement runs on"),
        },
        What::Committed { version, .. } => format!("finds version {version} committed"),
        What::Killed(instance) => format!("has killed instance {instance}"),
        What::Injected(fault, Some(victim @ 1..)) => {
            format!("injects {fault} on instance {victim}")
        }
        What::Injected(fault, _) => format!("injects {fault}"),
        What::Healed => "has ended the fault".into(),
        What::Recovered => "ends the time for repairs".into(),
        other => format!("{other:?}"),
    }
}

fn seen(sighting: Sighting) -> String {
    sighting
        .version
        .map_or("absent".into(), |version| format!("version {version}"))
}

fn offset(origin: Time, time: Time) -> String {
    format!(
        "{:+.3} ms",
        time.wrapping_sub(origin).cast_signed() as f64 / 1e6
    )
}
