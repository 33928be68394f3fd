//! The audit: a hit is loaded again under a lease, and the two values are compared.
//!
//! A writer destroys the lease before it commits. So if a different value can still be stored, the
//! difference comes from a write that the cache was not told of.

use super::slot::{Reloading, Slot};
use super::{Call, Related, Row, Stamps};
use crate::observe::{Got, Subject};
use crate::sources::Dependency;

/// Whether the hit is being audited, and the load agrees with it.
pub(super) fn passes(call: &Call<'_>, reloading: &Reloading, loaded: Row<'_>) -> bool {
    let limit = call.reader.settings.max_value_size;
    let agrees = || match (reloading.hit.value.as_deref(), loaded.value) {
        (Some(cached), Some(loaded)) => call.value_type.is_same(cached, loaded, limit),
        (cached, loaded) => cached.is_none() == loaded.is_none(),
    };
    reloading.reason == Got::Audit && agrees()
}

/// Reports the hits that a different value has replaced.
///
/// A write to a tag or a dependency leaves the lease standing, so those are read once more to rule
/// that out.
pub(super) async fn report_mismatches(
    call: &Call<'_>,
    before: &Stamps,
    replaced: Vec<(&Slot<'_>, Row<'_>, Box<Reloading>)>,
) {
    let mut related = Related::default();
    for (slot, _, old) in &replaced {
        related.want(dependencies(slot, old));
    }
    let Some(readings) = related.read(call.reader, before.names().collect()).await else {
        return;
    };
    let mut after = before.clone();
    after.take_in(&mut readings.iter());
    for (slot, row, old) in replaced {
        if before.digest(slot.era, &slot.tags) == after.digest(slot.era, &slot.tags)
            && dependencies(slot, &old).all(|used| related.is_current(used) == Some(true))
        {
            let loaded = Subject::new(row.key.as_str(), row.version, Some(call.began));
            let observer = &call.reader.observer;
            observer.audit_mismatch(
                (call.template, call.options.origin),
                loaded,
                old.hit.version,
                old.writer,
            );
        }
    }
}

/// All that the old hit depended on, except the record that the audit has itself replaced.
fn dependencies<'r>(slot: &Slot<'_>, old: &'r Reloading) -> impl Iterator<Item = &'r Dependency> {
    let all = old
        .hit
        .sources
        .iter()
        .flat_map(|sources| &sources.dependencies);
    all.skip(usize::from(slot.sibling.is_none()))
}
