//! The audit: a hit is loaded again under a lease, and the two values are compared.
//!
//! A writer destroys the lease before it commits, so a difference that can still be filled was not
//! made by a write that the cache knows of.

use super::fill::Row;
use super::kind::Erased;
use super::lookup::{Current, Lookup};
use crate::observe::{Got, Subject};
use crate::value::same_payload;

impl Lookup<'_> {
    /// Whether `current` is being audited, and the load agrees with it.
    pub fn passes_audit(&self, current: &Current, loaded: Row<'_>) -> bool {
        let is_same = || match (current.value.as_deref(), loaded.value) {
            (Some(cached), Some(loaded)) => self.is_same(cached, loaded),
            (cached, loaded) => cached.is_none() == loaded.is_none(),
        };
        current.reason == Got::Audit && is_same()
    }

    fn is_same(&self, a: &Erased, b: &Erased) -> bool {
        self.kind.equal(a, b).unwrap_or_else(|| {
            let payload = |value| {
                let (mut out, limit) = (Vec::new(), self.cache.inner.config.max_value_size);
                self.kind.encode(value, limit, &mut out).ok().map(|()| out)
            };
            payload(a)
                .zip(payload(b))
                .is_some_and(|(a, b)| same_payload(&a, &b))
        })
    }

    /// A write to a tag leaves the lease standing, so the stamps are read once more.
    pub async fn report_mismatches(&mut self, repaired: Vec<(Row<'_>, Current)>) {
        let digests = |lookup: &Self| -> Vec<_> {
            let items = repaired.iter().map(|(row, _)| &lookup.items[row.place]);
            items
                .map(|item| lookup.stamps.digest(item.era, &item.tags))
                .collect()
        };
        let before = digests(self);
        let Ok(readings) = self.cache.read(self.stamps.names().collect()).await else {
            return;
        };
        self.stamps.take_in(&mut readings.into_iter());
        let unchanged = before.into_iter().zip(digests(self)).map(|(a, b)| a == b);
        for ((row, current), _) in repaired.iter().zip(unchanged).filter(|(_, same)| *same) {
            let loaded = Subject {
                name: &self.items[row.place].name,
                version: row.version,
                began: self.began,
            };
            let observer = &self.cache.inner.observer;
            observer.audit_mismatch(self.template, loaded, current.version, current.writer);
        }
    }
}
