//! What stays the same during one call, and how that call's values are encoded and reported.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::related::Known;
use super::{Options, Reader, Stamps};
use crate::backend::{Millis, NewValue, Rank, Reply, Step};
use crate::commit::Snapshot;
use crate::commit::hidden::has_uncommitted_writes;
use crate::context::Load;
use crate::erased::{Erased, ValueType};
use crate::key::Key;
use crate::observe::{Event, Refusal, Subject, TemplateCounters};
use crate::protocol::body::Variant;
use crate::protocol::body::{BodyWriter, Digest, Head};
use crate::sources::{Sources, Unfit};
use crate::version::Version;

pub(crate) struct Call<'a> {
    pub reader: &'a Arc<Reader>,
    pub options: &'a Options,
    pub value_type: &'a dyn ValueType,
    /// The type's fingerprint and the schema.
    pub shape: u64,
    pub template: &'static str,
    pub began: Instant,
    /// The number of the first load to begin after this call.
    pub arrived: u64,
    pub is_picked_for_audit: bool,
    /// The load that makes this call.
    pub outer: Option<Arc<Load>>,
}

/// One key's part of a result. `value` is `None` for a row that does not exist.
#[derive(Clone, Copy)]
pub(crate) struct Row<'v> {
    pub key: &'v Key,
    pub value: Option<&'v Erased>,
    pub version: Option<Version>,
}

impl<'a> Call<'a> {
    pub fn new(
        reader: &'a Arc<Reader>,
        options: &'a Options,
        value_type: &'a dyn ValueType,
        keys: &[Key],
    ) -> Self {
        Self {
            reader,
            options,
            value_type,
            // An entry from a reader with no tags from its result would miss their evictions.
            shape: (value_type.fingerprint().wrapping_add(options.schema.into()))
                ^ u64::from(value_type.has_tags()) << 63,
            template: keys.first().map_or("(none)", Key::template),
            began: Instant::now(),
            arrived: reader.loads.next_number(),
            is_picked_for_audit: options.auditable
                && options.audited.unwrap_or_else(|| reader.picks_for_audit()),
            outer: Load::current(),
        }
    }

    pub fn uses_cache(&self) -> bool {
        // An entry whose tag could not be built would miss that tag's evictions.
        !self.options.bypass
            && self.reader.settings.enabled
            && self.options.tags.iter().all(Key::is_usable)
    }

    pub(super) fn has_near_cache_to_ask(&self) -> bool {
        self.reader.near.is_some() && self.options.near && !self.options.missed_near
    }

    /// Whether the function may see a write that has not been committed.
    pub fn may_read_uncommitted(&self) -> bool {
        has_uncommitted_writes()
            || self
                .options
                .snapshot
                .as_ref()
                .is_some_and(Snapshot::has_written)
    }

    /// The stamps of the namespace and the call's tags, not yet read.
    pub fn stamps(&self) -> Stamps {
        let tags = self.options.tags.iter().map(Key::as_str);
        Stamps::new(&self.reader.namespace, tags)
    }

    pub fn row<'v>(&self, key: &'v Key, value: Option<&'v Erased>) -> Row<'v> {
        let version = value.and_then(|value| self.value_type.version(value));
        Row {
            key,
            value,
            version,
        }
    }

    /// The row as it is stored. `stamps` is the digest from before it was read or written, and
    /// `tags` are backend keys. Reports why there is nothing to store, unless the options say so.
    pub fn encode<'t>(
        &self,
        (row, ttl): (Row<'_>, Duration),
        stamps: Option<Digest>,
        tags: impl Iterator<Item = &'t [u8]>,
        (used, is_load): (&Sources, bool),
    ) -> Option<NewValue> {
        let (reader, options) = (self.reader, self.options);
        // It must not outlive an entry that it was built from.
        let ttl = used
            .expires
            .map_or(ttl, |expires| ttl.min(expires - Instant::now()));
        let fresh_for = Some(ttl.as_millis() as Millis).filter(|&millis| millis > 0)?;
        let refuse = |why| self.report(Event::Refused(why), row.key, row.version, None);
        let Some(stamps) = stamps else {
            refuse(Refusal::Fenced);
            return None;
        };
        if let Some(why) = used.unfit.filter(|why| *why != Unfit::MayBeStale) {
            self.warn_unstorable(row.key, &why);
        }
        if used.unfit.is_some() || used.dependencies.iter().any(|d| d.generation.is_none()) {
            refuse(Refusal::Dependency);
            return None;
        }
        let head = Head {
            fresh_for,
            shape: self.shape,
            variant: options.variant,
            stamps,
            instance: reader.observer.instance.0,
            absent: row.value.is_none(),
            versioned: row.version.is_some(),
            is_unloaded: !is_load && used.dependencies.is_empty(),
        };
        let mut body = BodyWriter::new(
            head,
            tags.map(|tag| reader.namespace.tag_text(tag)),
            &used.dependencies,
        );
        let limit = reader.settings.max_value_size;
        if let Some(value) = row.value
            && let Err(why) = self.value_type.encode(value, limit, &mut body.bytes)
        {
            self.warn_unstorable(row.key, &why);
            refuse(Refusal::Unstorable);
            return None;
        }
        Some(NewValue {
            rank: match (row.value, row.version) {
                (None, _) => Rank::Absent,
                (Some(_), None) => Rank::Unversioned,
                (Some(_), Some(version)) => Rank::At(version),
            },
            life: ttl + options.stale_if_error,
            body: body.finish(reader.settings.compress_above),
        })
    }

    /// A value that is a miss for every reader, and gone at once.
    pub fn encode_nothing(&self) -> NewValue {
        let head = Head {
            fresh_for: 0,
            shape: 0,
            variant: Variant::ANY,
            stamps: Digest::of_era(0),
            instance: self.reader.observer.instance.0,
            absent: true,
            versioned: false,
            is_unloaded: false,
        };
        NewValue {
            rank: Rank::Unversioned,
            life: Duration::from_millis(1),
            body: BodyWriter::new(head, std::iter::empty(), &[]).finish(usize::MAX),
        }
    }

    fn warn_unstorable(&self, key: &Key, why: &dyn std::fmt::Display) {
        let observer = &self.reader.observer;
        observer.unstorable(self.template, key.as_str(), self.value_type.name(), why);
    }

    /// Tells the load that makes this call what the call's result was built from.
    pub fn pass_on(&self, sources: &Sources) {
        // A disabled cache has no evictions to miss.
        if let Some(outer) = self.outer.as_ref().filter(|_| self.reader.settings.enabled) {
            outer.add(self.reader.id(), sources);
        }
    }

    /// The same for all readers that accept each other's entries. It names their siblings.
    pub fn variant_id(&self) -> u64 {
        let Variant { database, owner } = self.options.variant;
        xxh3_64(
            [self.shape, database, owner]
                .map(u64::to_be_bytes)
                .as_flattened(),
        )
    }

    pub(super) fn known_dependencies(&self) -> Known {
        match self.options.names_dependencies {
            true => Known::HasSome,
            false => self.reader.hints.of_reader(self.reader_id()),
        }
    }

    pub(super) fn learn_of_dependencies(&self, known: Known) {
        if self.reader.hints.learn_of_reader(self.reader_id(), known) && known == Known::HasSome {
            self.drop_near_values();
        }
    }

    /// Some may not say what they were built from.
    pub(super) fn drop_near_values(&self) {
        (self.reader.near.iter()).for_each(|near| near.drop_values(self.value_type.id()));
    }

    fn reader_id(&self) -> u64 {
        xxh3_64_with_seed(
            self.template.as_bytes(),
            self.shape ^ self.options.variant.owner,
        )
    }

    /// Identifies this variant of `key` among the hints.
    pub fn entry_id(&self, key: &Key) -> u64 {
        xxh3_64_with_seed(key.as_str().as_bytes(), self.variant_id())
    }

    /// The steps that extend `stamps`, if a value asks for a longer `life` than they were given.
    pub fn extend_stamps(&self, stamps: &Stamps, life: Duration) -> Vec<Step> {
        match life > self.stamp_life() {
            true => stamps.renewals(life).1,
            false => Vec::new(),
        }
    }

    pub fn report_store(&self, row: Row<'_>, reply: Option<Reply>, began: Instant) {
        self.report(store_event(reply), row.key, row.version, Some(began));
    }

    pub fn report(
        &self,
        event: Event,
        key: &Key,
        version: Option<Version>,
        began: Option<Instant>,
    ) {
        let subject = Subject::new(key.as_str(), version, began);
        self.reader.observer.read(self.counters(), event, subject);
    }

    pub fn counters(&self) -> &Arc<TemplateCounters> {
        self.reader.observer.counters(self.template)
    }
}

/// `reply` is `None` if the backend failed.
pub(super) fn store_event(reply: Option<Reply>) -> Event {
    match reply {
        Some(Reply::Stored | Reply::Filled(_)) => Event::Set,
        Some(Reply::Lost) => Event::Refused(Refusal::LeaseLost),
        Some(Reply::Older) => Event::Refused(Refusal::Older),
        Some(Reply::Fenced) => Event::Refused(Refusal::Fenced),
        Some(Reply::NoRoom) => Event::Refused(Refusal::NoRoom),
        _ => Event::Refused(Refusal::Unavailable),
    }
}
