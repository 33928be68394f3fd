//! What stays the same during one call, and how that call's values are encoded and reported.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Options, Reader, Stamps};
use crate::backend::{Millis, NewValue, Rank, Reply, Step};
use crate::erased::{Erased, ValueType};
use crate::key::Key;
use crate::observe::{Event, Refusal, Subject, TemplateCounters};
use crate::protocol::body::{BodyWriter, Digest, Head};
use crate::version::Version;

pub(crate) struct Call<'a> {
    pub reader: &'a Reader,
    pub options: &'a Options,
    pub value_type: &'a dyn ValueType,
    /// The type's fingerprint and the schema.
    pub shape: u64,
    pub template: &'static str,
    pub began: Instant,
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
        reader: &'a Reader,
        options: &'a Options,
        value_type: &'a dyn ValueType,
        keys: &[Key],
    ) -> Self {
        Self {
            reader,
            options,
            value_type,
            shape: (value_type.fingerprint()).wrapping_add(options.schema.into()),
            template: keys.first().map_or("(none)", Key::template),
            began: Instant::now(),
        }
    }

    pub fn uses_cache(&self) -> bool {
        // An entry whose tag could not be built would miss that tag's evictions.
        !self.options.bypass
            && self.reader.settings.enabled
            && self.options.tags.iter().all(Key::is_usable)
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
        row: Row<'_>,
        stamps: Option<Digest>,
        tags: impl Iterator<Item = &'t [u8]>,
    ) -> Option<NewValue> {
        let (reader, options) = (self.reader, self.options);
        let ttl = match row.value {
            Some(value) if self.value_type.is_unwanted(value) => return None,
            Some(value) => self.value_type.ttl(value).unwrap_or_else(|| options.ttl()),
            None => options.none_ttl(),
        };
        let fresh_for = Some(ttl.as_millis() as Millis).filter(|&millis| millis > 0)?;
        let refuse = |why| self.report(Event::Refused(why), row.key, row.version, None);
        let Some(stamps) = stamps else {
            refuse(Refusal::Fenced);
            return None;
        };
        let head = Head {
            fresh_for,
            shape: self.shape,
            stamps,
            instance: reader.observer.instance.0,
            absent: row.value.is_none(),
            versioned: row.version.is_some(),
        };
        let mut body = BodyWriter::new(head, tags.map(|tag| reader.namespace.tag_text(tag)));
        let limit = reader.settings.max_value_size;
        if let Some(value) = row.value
            && let Err(why) = self.value_type.encode(value, limit, &mut body.bytes)
        {
            let (key, value_type) = (row.key.as_str(), self.value_type.name());
            (reader.observer).unstorable(self.template, key, value_type, &why);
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

    /// The steps that extend `stamps`, if a value asks for a longer `life` than they were given.
    pub fn extend_stamps(&self, stamps: &Stamps, life: Option<Duration>) -> Vec<Step> {
        let longer = life.filter(|life| *life > self.options.stamp_life());
        longer.map_or_else(Vec::new, |life| stamps.renewals(life).1)
    }

    /// `reply` is `None` if the backend failed.
    pub fn report_store(&self, row: Row<'_>, reply: Option<Reply>, began: Instant) {
        let event = match reply {
            Some(Reply::Stored) => Event::Set,
            Some(Reply::Lost) => Event::Refused(Refusal::LeaseLost),
            Some(Reply::Older) => Event::Refused(Refusal::Older),
            Some(Reply::Fenced) => Event::Refused(Refusal::Fenced),
            Some(Reply::NoRoom) => Event::Refused(Refusal::NoRoom),
            _ => Event::Refused(Refusal::Unavailable),
        };
        self.report(event, row.key, row.version, Some(began));
    }

    pub fn report(
        &self,
        event: Event,
        key: &Key,
        version: Option<Version>,
        began: Option<Instant>,
    ) {
        let subject = Subject::new(key.as_str(), version, began);
        self.counters(|counters| self.reader.observer.read(counters, event, subject));
    }

    pub fn counters<T>(&self, with: impl FnOnce(&Arc<TemplateCounters>) -> T) -> T {
        self.reader.observer.counters(self.template, with)
    }
}
