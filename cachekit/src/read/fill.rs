//! After the load: storing its values under their leases, and handing them to waiting callers.

use std::time::Duration;

use futures_util::future::BoxFuture;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::kind::Erased;
use super::lease::abandon;
use super::lookup::{Current, Lookup, Status};
use crate::Version;
use crate::backend::{Action, Lease, Millis, NewValue, Rank, Reply, Step};
use crate::link::Patience;
use crate::observe::{Event, Got, Loaded, Refusal};
use crate::protocol::body::{BodyWriter, Head};

/// One key's part of the load's result. `value` is `None` for a row that does not exist.
#[derive(Clone, Copy)]
pub(super) struct Row<'v> {
    pub place: usize,
    pub value: Option<&'v Erased>,
    pub version: Option<Version>,
}

impl Row<'_> {
    /// Whether a lagging replica gave an older row than the hit that was to be reloaded.
    fn is_older_than(&self, current: &Current) -> bool {
        self.version.is_some() && self.version < current.version
    }
}

impl Lookup<'_> {
    /// Takes one value for each missing key, in order.
    pub fn fill<'f>(&'f mut self, values: &'f [Option<&Erased>]) -> BoxFuture<'f, ()> {
        // Boxed, to keep it out of a hit's future and out of the code made for each function.
        Box::pin(self.fill_and_share(values))
    }

    async fn fill_and_share(&mut self, values: &[Option<&Erased>]) {
        let version = |value: &Option<&Erased>| self.kind.version((*value)?);
        let versions: SmallVec<[_; 1]> = values.iter().map(version).collect();
        self.end_load(Loaded::Ok, &versions);
        let rows = self.missing().zip(values.iter().zip(versions));
        let rows: SmallVec<[Row<'_>; 1]> = rows
            .map(|(place, (&value, version))| Row {
                place,
                value,
                version,
            })
            .collect();

        let began = Instant::now();
        let mut replies = self.store(&rows, began).await.into_iter();
        let mut repaired = Vec::new();
        for row in rows {
            let reply = match self.items[row.place].status {
                Status::Leased(_) => replies.next(),
                _ => Some(Reply::Done),
            };
            if reply != Some(Reply::Done) {
                self.report_store(row, reply, began);
            }
            let extra = self.items[row.place].extra.take().unwrap_or_default();
            if let Some(current) = extra.current.as_ref().filter(|c| row.is_older_than(c)) {
                self.items[row.place].status = Status::Found(current.value.clone());
                continue;
            }
            // Waiters must not be given what a lagging replica returned: they look for themselves.
            if let Some(pilot) = extra.pilot.filter(|_| reply != Some(Reply::Older)) {
                pilot.land(|| self.kind.share(row.value?));
            }
            let audited = extra.current.filter(|current| current.reason == Got::Audit);
            repaired.extend(
                audited
                    .filter(|_| reply == Some(Reply::Stored))
                    .map(|c| (row, c)),
            );
        }
        if !repaired.is_empty() {
            Box::pin(self.report_mismatches(repaired)).await;
        }
    }

    /// Fills or abandons each lease. Returns their replies, or none if the backend failed.
    async fn store(&mut self, rows: &[Row<'_>], began: Instant) -> Vec<Reply> {
        let leased = rows
            .iter()
            .filter_map(|&row| match self.items[row.place].status {
                Status::Leased(lease) => Some(self.fill_or_abandon(row, lease, began)),
                _ => None,
            });
        let mut steps: Vec<Step> = leased.collect();
        let life = |step: &Step| match &step.action {
            Action::Fill { value, .. } => Some(value.life),
            _ => None,
        };
        steps.extend(self.longer_stamps(steps.iter().filter_map(life).max()));
        if steps.is_empty() || !self.cache.trusts_backend() {
            return Vec::new();
        }
        let replies = self
            .cache
            .apply(Patience::Full, steps)
            .await
            .unwrap_or_default();
        if let Some(leases) = self.leases.take()
            && !replies.contains(&Reply::NoRoom)
        {
            leases.forget();
        }
        replies
    }

    /// A value may ask for a longer life than the stamps were given before its load.
    pub fn longer_stamps(&self, life: Option<Duration>) -> Vec<Step> {
        let longer = life.filter(|life| *life > self.stamp_life());
        longer.map_or_else(Vec::new, |life| self.stamps.renewals(life).1)
    }

    fn fill_or_abandon(&self, row: Row<'_>, lease: Lease, began: Instant) -> Step {
        let item = &self.items[row.place];
        let stays = |current| row.is_older_than(current) || self.passes_audit(current, row);
        let value = match item.current().is_some_and(stays) {
            true => None,
            false => self.new_value(row, began),
        };
        let (key, token) = (item.name.clone(), lease.token);
        match value {
            Some(value) => {
                let action = Action::Fill { token, value };
                Step { key, action }
            }
            None => abandon((key, lease)),
        }
    }

    /// The value as it is stored, with the stamps from before its load. Reports why there is none,
    /// unless the caller's own settings say so.
    pub fn new_value(&self, row: Row<'_>, began: Instant) -> Option<NewValue> {
        let (item, inner) = (&self.items[row.place], &self.cache.inner);
        let ttl = match row.value {
            Some(value) if self.kind.is_unwanted(value) => return None,
            Some(value) => self.kind.ttl(value).unwrap_or_else(|| self.settings.ttl()),
            None => self.settings.none_ttl(),
        };
        let fresh_for = Some(ttl.as_millis() as Millis).filter(|&millis| millis > 0)?;
        let refuse = |why| self.report(row.place, Event::Refused(why), row.version, began);
        let Some(stamps) = self.stamps.digest(item.era, &item.tags) else {
            refuse(Refusal::Fenced);
            return None;
        };
        let head = Head {
            fresh_for,
            shape: self.shape,
            stamps,
            instance: inner.observer.instance.0,
            absent: row.value.is_none(),
            versioned: row.version.is_some(),
        };
        let tags = self.stamps.tag_names(&item.tags);
        let mut body = BodyWriter::new(head, tags.map(|tag| inner.namespace.tag_text(tag)));
        if let Some(value) = row.value
            && let Err(why) = self
                .kind
                .encode(value, inner.config.max_value_size, &mut body.bytes)
        {
            inner.observer.unstorable(self.template, &item.name, &why);
            refuse(Refusal::Unstorable);
            return None;
        }
        Some(NewValue {
            rank: match (row.value, row.version) {
                (None, _) => Rank::Absent,
                (Some(_), None) => Rank::Unversioned,
                (Some(_), Some(version)) => Rank::At(version),
            },
            life: ttl + self.settings.stale_if_error,
            body: body.finish(inner.config.compress_above),
        })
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
        self.report(row.place, event, row.version, began);
    }
}
