//! The first read of one key, sent before its [`Lookup`](super::Lookup) is made.
//!
//! A task that waits for the backend often resumes on another core, which must then fetch all of its
//! state. So a call keeps little until it has the answer, and a hit never needs more.

use std::iter::once;
use std::task::Waker;

use smallvec::SmallVec;

use super::Call;
use crate::backend::{Reading, Request};
use crate::client::{Caller, Queued, answered_or_late};
use crate::context::Mode;
use crate::key::Key;

/// The readings are those of the call's stamps, and then of its key.
pub(crate) enum EarlyRead {
    /// The call needs something else first, or the backend has no queue.
    Skipped,
    InBatch(Queued),
    Own(Vec<Reading>),
    Failed,
}

impl Call<'_> {
    pub async fn read_early(&self, key: &Key) -> EarlyRead {
        match answered_or_late(|waker| self.queue_read(key, waker)).await {
            None => EarlyRead::Skipped,
            Some(queued) if queued.has_readings() => EarlyRead::InBatch(queued),
            queued => Box::pin(self.finish_read(key, queued)).await,
        }
    }

    fn queue_read(&self, key: &Key, waker: &Waker) -> Option<Queued> {
        let (reader, options) = (self.reader, self.options);
        let is_first_step = self.uses_cache()
            && key.is_usable()
            && Mode::current() == Mode::Normal
            && !(self.is_picked_for_audit || self.has_near_cache_to_ask())
            && options.snapshot.is_none()
            && !reader.streaks.is_long(self.template)
            && reader.hints.get(|| self.entry_id(key)).is_none()
            && reader.evictor.trusts_backend();
        is_first_step.then_some(())?;
        let (namespace, name) = (&reader.namespace, reader.namespace.inline_entry(key));
        (reader.fills.of(once(&name[..])).is_empty()).then_some(())?;
        let queue = |names: &[&[u8]]| {
            (reader.client).queue(Caller::Reader, Request::Read(names), waker, self.began)
        };
        if options.tags.is_empty() {
            return queue(&[&namespace.stamp, &name]);
        }
        let tags = options
            .tags
            .iter()
            .map(|tag| namespace.inline_tag(tag.as_str()));
        let tags = SmallVec::<[_; 4]>::from_iter(tags);
        let stamps = once(&namespace.stamp[..]).chain(tags.iter().map(|tag| &tag[..]));
        let names = SmallVec::<[_; 6]>::from_iter(stamps.chain([&name[..]]));
        queue(&names)
    }

    async fn finish_read(&self, key: &Key, queued: Option<Queued>) -> EarlyRead {
        let reader = self.reader;
        let names = Vec::from_iter(self.stamps().names().chain([reader.namespace.entry(key)]));
        let readings = reader.client.finish_read(queued, &names).await;
        (reader.unless_failed(readings)).map_or(EarlyRead::Failed, EarlyRead::Own)
    }
}
