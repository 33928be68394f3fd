//! `cachekit timeline`: `log` finds the events, `history` finds the races, and `draw` shows them.

mod distinct;
mod draw;
mod event;
mod history;
mod log;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use cachekit::Key;
use clap::Args;

use crate::failure::Failure;
use crate::options::Options;
use crate::safe_text::one_line;
use distinct::DistinctEvents;
use event::{Event, Kind};
use history::History;

/// The key under which a clear is logged. A tag is logged as this and then its text.
const NAMESPACE_KEY: &str = "#";
const KEYS_SUGGESTED: usize = 10;

#[derive(Args)]
pub struct Timeline {
    /// JSON logs of tracing-subscriber, with RUST_LOG=cachekit=debug; - is standard input
    #[arg(value_name = "LOGFILE", required = true)]
    files: Vec<PathBuf>,
    /// The key to draw, such as product:42; not needed if the logs hold only one
    #[arg(long)]
    key: Option<Key>,
    /// Also draw the evictions of this tag; may be repeated
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<Key>,
}

impl Timeline {
    pub fn run(self, options: &Options) -> Result<History, Failure> {
        let tags = self.tags.iter().map(|tag| format!("{NAMESPACE_KEY}{tag}"));
        let shared: BTreeSet<String> = tags.chain([NAMESPACE_KEY.to_owned()]).collect();
        let is_wanted = |event: &Event| {
            let is_the_key = match &self.key {
                Some(key) => key.as_str() == event.key,
                None => !event.key.starts_with(NAMESPACE_KEY),
            };
            (is_the_key || shared.contains(&event.key))
                && options
                    .given_namespace()
                    .is_none_or(|name| name == event.namespace)
        };
        let (mut distinct, mut seen, mut damaged_lines) = (DistinctEvents::default(), 0, 0);
        for file in &self.files {
            distinct.begin_file();
            let summary = log::read(file, &mut |event| {
                if is_wanted(&event) {
                    distinct.add(event);
                }
            })?;
            if let Some((line, fault)) = summary.fault {
                let fault = format!("{}, line {line}: {fault}", file.display());
                if summary.events == 0 {
                    return Err(Failure::failed(fault));
                }
                options.output().warn(fault);
            }
            seen += summary.events;
            damaged_lines += summary.damaged;
        }
        if seen == 0 && damaged_lines > 0 {
            return Err(Failure::failed(format!(
                "no event could be read: {damaged_lines} of the lines are damaged"
            )));
        }
        let mut events = distinct.into_events();
        let (namespace, key) = only_key(&events, seen, options)?;
        events.retain(|event| event.namespace == namespace);
        Ok(History::new(namespace, key, events, damaged_lines))
    }
}

/// The one namespace and key that `events` are about.
fn only_key(events: &[Event], seen: u64, options: &Options) -> Result<(String, String), Failure> {
    let mut keys = BTreeMap::<_, (usize, usize)>::new();
    for event in events
        .iter()
        .filter(|event| !event.key.starts_with(NAMESPACE_KEY))
    {
        let (refused, all) = keys.entry((&event.namespace, &event.key)).or_default();
        *refused += usize::from(event.kind == Kind::FillRefused);
        *all += 1;
    }
    let mut keys: Vec<_> = keys.into_iter().collect();
    keys.sort_by_key(|&(_, counts)| std::cmp::Reverse(counts));
    match keys.as_slice() {
        [((namespace, key), _)] => Ok((namespace.to_string(), key.to_string())),
        [] if seen == 0 => Err(Failure::failed(
            "the logs hold no cachekit events: log with tracing_subscriber::fmt().json() and RUST_LOG=cachekit=debug",
        )),
        [] => {
            let within = options
                .given_namespace()
                .map(|name| format!(" in namespace {name}"));
            let within = within.unwrap_or_default();
            Err(Failure::failed(format!(
                "none of the {seen} cachekit events in the logs is about that key{within}"
            )))
        }
        several => {
            let mut message = format!("the logs hold {} keys; choose one:", several.len());
            for ((namespace, key), (refused, all)) in several.iter().take(KEYS_SUGGESTED) {
                let choice = one_line(&format!("--namespace {namespace} --key {key}"));
                message += &format!("\n  {choice}  (events: {all}, refused fills: {refused})");
            }
            Err(Failure::usage(message))
        }
    }
}
