//! Evictions as the text of a row. This is a stored format: docs/outbox.md describes it.

use std::collections::BTreeMap;

use crate::evict::{Addressed, Eviction, Evictor};
use crate::key::Key;
use crate::version::Version;

/// Bounds what a relay holds for one batch of rows.
const MOST_LINES_PER_ROW: usize = 128;

/// What a relay evicts together, and what one statement can carry on every database with default
/// settings. A commit with more records that its namespaces are to be cleared.
const MOST_ROWS: usize = super::table::BATCH_ROWS;
const MOST_BYTES: usize = 3 << 20;

const ALL: &str = "all";
const ORIGIN: &str = "(outbox)";

#[derive(Debug, PartialEq, Eq)]
pub struct NewRow {
    pub namespace: String,
    pub evictions: String,
    pub again_after_ms: Option<i64>,
}

/// Escaped, so that no database's collation or character set can confuse two namespaces.
pub(super) fn namespace_of(evictor: &Evictor) -> String {
    crate::key::escape(&evictor.namespace.label)
}

/// The rows for the durable ones of `evictions`.
pub(super) fn pack(evictions: &[Addressed]) -> Vec<NewRow> {
    let mut groups = BTreeMap::<_, Vec<&Eviction>>::new();
    for (evictor, eviction) in evictions {
        let settings = &evictor.settings;
        if settings.enabled && (eviction.durable || settings.durable) {
            let delay = eviction.double_delete.map(|delay| delay.as_millis() as i64);
            let group = (namespace_of(evictor), delay);
            groups.entry(group).or_default().push(eviction);
        }
    }

    let (mut rows, mut bytes) = (Vec::new(), 0);
    for ((namespace, delay), evictions) in &groups {
        let mut lines = evictions.iter().copied().flat_map(lines).peekable();
        while lines.peek().is_some() {
            let row: Vec<_> = lines.by_ref().take(MOST_LINES_PER_ROW).collect();
            let evictions = row.join("\n");
            bytes += namespace.len() + evictions.len();
            if bytes > MOST_BYTES || rows.len() == MOST_ROWS {
                return clears(groups.keys().cloned());
            }
            rows.push(NewRow {
                namespace: namespace.clone(),
                evictions,
                again_after_ms: *delay,
            });
        }
    }
    rows
}

/// One clear for each namespace, with the last of its delays.
fn clears(sorted_groups: impl Iterator<Item = (String, Option<i64>)>) -> Vec<NewRow> {
    let longest_delays: BTreeMap<_, _> = sorted_groups.collect();
    let clear = |(namespace, again_after_ms)| NewRow {
        namespace,
        evictions: ALL.to_owned(),
        again_after_ms,
    };
    longest_delays.into_iter().map(clear).collect()
}

fn lines(eviction: &Eviction) -> impl Iterator<Item = String> {
    let keys = eviction.keys.iter().map(|key| match eviction.version {
        Some(version) => format!("key {key} {}", version.get()),
        None => format!("key {key}"),
    });
    let tags = eviction.tags.iter().map(|tag| format!("tag {tag}"));
    keys.chain(tags).chain(eviction.all.then(|| ALL.to_owned()))
}

/// `None` if any line is not in the format.
pub(super) fn unpack(text: &[u8]) -> Option<Vec<Eviction>> {
    str::from_utf8(text).ok()?.lines().map(parse_line).collect()
}

/// What stands in for a row that cannot be read.
pub(super) fn everything() -> Eviction {
    Eviction::new().origin(ORIGIN).all()
}

fn parse_line(line: &str) -> Option<Eviction> {
    let eviction = Eviction::new().origin(ORIGIN);
    let mut words = line.split(' ');
    match std::array::from_fn::<_, 4, _>(|_| words.next()) {
        [Some(ALL), None, ..] => Some(everything()),
        [Some("tag"), Some(tag), None, _] => Some(eviction.tag(Key::parse(tag).ok()?)),
        [Some("key"), Some(key), version, None] => {
            let mut eviction = eviction.key(Key::parse(key).ok()?);
            let version = version.map(str::parse::<u64>).transpose().ok()?;
            eviction.version = version.map(Version::from);
            Some(eviction)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Cache, MemoryBackend, key};

    fn pack(evictions: &[(Cache, Eviction)]) -> Vec<NewRow> {
        let addressed =
            |(cache, eviction): &(Cache, Eviction)| (cache.evictor().clone(), eviction.clone());
        super::pack(&Vec::from_iter(evictions.iter().map(addressed)))
    }

    fn cache(namespace: &str) -> Cache {
        let builder = Cache::builder(MemoryBackend::new());
        builder.namespace(namespace).durable().build()
    }

    fn row(namespace: &str, evictions: &str, again_after_ms: Option<i64>) -> NewRow {
        NewRow {
            namespace: namespace.into(),
            evictions: evictions.into(),
            again_after_ms,
        }
    }

    fn products(count: u32) -> Eviction {
        Eviction::new().keys((0..count).map(|id| key!("product:{id}")))
    }

    #[test]
    fn the_text_of_a_row_never_changes() {
        let (shop, name) = (cache("my shop"), "Ada\nall");
        let delayed = products(1).double_delete(Duration::from_millis(500));
        let rows = pack(&[
            (shop.clone(), products(2).version(u64::MAX).tag(key!("top"))),
            (shop.clone(), delayed),
            (shop, Eviction::from(key!("user:{name}")).all()),
            (cache("blog"), key!("home").into()),
        ]);
        let text = "key product:0 18446744073709551615\nkey product:1 18446744073709551615\n\
            tag top\nkey user:Ada%0Aall\nall";
        let expected = [
            row("blog", "key home", None),
            row("my%20shop", text, None),
            row("my%20shop", "key product:0", Some(500)),
        ];
        assert_eq!(rows, expected);
        let read_back = unpack(text.as_bytes()).unwrap();
        assert_eq!(
            read_back
                .iter()
                .flat_map(lines)
                .collect::<Vec<_>>()
                .join("\n"),
            text
        );
    }

    #[test]
    fn only_durable_evictions_of_enabled_caches_are_written() {
        let rows = pack(&[
            (Cache::memory(), key!("plain").into()),
            (Cache::memory(), Eviction::from(key!("kept")).durable()),
            (Cache::disabled(), Eviction::from(key!("off")).durable()),
        ]);
        assert_eq!(rows, [row("cachekit", "key kept", None)]);
    }

    #[test]
    fn many_keys_are_split_over_rows_and_too_many_become_a_clear() {
        let rows = pack(&[(cache("shop"), products(300))]);
        let lengths = rows.iter().map(|row| row.evictions.lines().count());
        assert_eq!(lengths.collect::<Vec<_>>(), [128, 128, 44]);

        let delayed = products(1).double_delete(Duration::from_secs(2));
        let rows = pack(&[(cache("shop"), delayed), (cache("shop"), products(200_000))]);
        assert_eq!(rows, [row("shop", "all", Some(2000))]);
    }

    #[test]
    fn anything_else_is_unreadable() {
        let texts = [
            "key",
            "key a b",
            "key a 1 2",
            "key a -1",
            "key  a",
            "key #",
            "tag a 1",
            "all of it",
            "KEY a",
            "key a\n\nkey b",
        ];
        for text in texts {
            assert!(unpack(text.as_bytes()).is_none(), "{text:?}");
        }
        assert!(unpack(b"key \xff").is_none());
    }
}
