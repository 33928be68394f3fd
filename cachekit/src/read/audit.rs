//! The audit: a hit is loaded again under a lease, and the two values are compared.
//!
//! A writer destroys the lease before it commits. So if a different value can still be stored, the
//! difference comes from a write that the cache was not told of.

use super::slot::{Reloading, Slot};
use super::{Call, Row, Stamps};
use crate::observe::{Got, Subject};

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
/// A write to a tag leaves the lease standing, so the stamps are read once more to rule that out.
pub(super) async fn report_mismatches(
    call: &Call<'_>,
    before: &Stamps,
    replaced: Vec<(&Slot<'_>, Row<'_>, Box<Reloading>)>,
) {
    let Some(readings) = call.reader.read(before.names().collect()).await else {
        return;
    };
    let mut after = before.clone();
    after.take_in(&mut readings.into_iter());
    for (slot, row, old) in replaced {
        if before.digest(slot.era, &slot.tags) == after.digest(slot.era, &slot.tags) {
            let loaded = Subject::new(row.key.as_str(), row.version, Some(call.began));
            let observer = &call.reader.observer;
            observer.audit_mismatch(call.template, loaded, old.hit.version, old.writer);
        }
    }
}
