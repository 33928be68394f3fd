//! The audit: a hit is loaded again under a lease, and the two values are compared.
//!
//! A writer destroys the lease before it commits. So if a different value can still be stored, the
//! difference comes from a write that the cache was not told of.

use super::slot::{Reloading, Slot};
use super::{Call, Row, Stamps};
use crate::erased::Erased;
use crate::observe::{Got, Subject};
use crate::value::same_payload;

/// Whether the hit is being audited, and the load agrees with it.
pub(super) fn passes(call: &Call<'_>, reloading: &Reloading, loaded: Row<'_>) -> bool {
    let agrees = || match (reloading.hit.value.as_deref(), loaded.value) {
        (Some(cached), Some(loaded)) => is_same(call, cached, loaded),
        (cached, loaded) => cached.is_none() == loaded.is_none(),
    };
    reloading.reason == Got::Audit && agrees()
}

fn is_same(call: &Call<'_>, a: &Erased, b: &Erased) -> bool {
    call.value_type.equal(a, b).unwrap_or_else(|| {
        let payload = |value| {
            let (mut out, limit) = (Vec::new(), call.reader.settings.max_value_size);
            let encoded = call.value_type.encode(value, limit, &mut out);
            encoded.ok().map(|()| out)
        };
        (payload(a).zip(payload(b))).is_some_and(|(a, b)| same_payload(&a, &b))
    })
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
