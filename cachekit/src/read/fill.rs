//! After the load: storing its rows under their leases, and handing them to other callers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::leases::{self, Leases};
use super::queued::Listed;
use super::sharing::Ended;
use super::slot::{Hit, Reloading, Slot, State};
use super::tracker::{Marks, Used};
use super::unawaited::UnawaitedFill;
use super::{Call, Row, Stamps, audit};
use crate::backend::{Action, NewValue, Reply, Step};
use crate::client::{Replies, Steps};
use crate::few::{Few, few};
use crate::observe::Got;
use crate::protocol::found::{Found, LARGE, generation_id};
use crate::sources::{Sources, Unfit};

/// One loaded row on its way to the backend.
pub(super) struct Loaded<'l, 'a> {
    pub slot: &'l mut Slot<'a>,
    pub row: Row<'l>,
    pub ttl: Option<Duration>,
    pub used: Sources,
}

/// What was sent for a row.
#[derive(Clone, Copy)]
enum Sent {
    Nothing,
    Abandon,
    /// An abandon, for a row that its key's floor would have refused.
    BelowFloor,
    Value {
        is_large: bool,
    },
    /// A value that nobody accepts, in place of one that failed its audit.
    Removal,
}

/// Fills or abandons each lease. Returns the hits that outrank their loaded rows, by the row's
/// place among `rows`.
pub(super) async fn fill(
    call: &Call<'_>,
    stamps: &Stamps,
    rows: &mut [Loaded<'_, '_>],
    leases: Option<Leases>,
    (used, began): (&Used, Instant),
) -> Vec<(usize, Hit)> {
    let (mut steps, mut sent) = (Steps::new(), Few::new());
    for loaded in rows.iter() {
        sent.push(loaded.step(call, stamps, &mut steps));
    }
    let mut replies = Replies::new();
    if let Some(mut leases) = leases.filter(|_| !steps.is_empty()) {
        let life = steps.iter().filter_map(value_of).map(|it| it.life).max();
        if let Some(life) = life.filter(|life| *life > call.stamp_life()) {
            steps.extend(stamps.renewals(life).1);
            steps.extend(extend_marks(call, rows, used, life));
        }
        if !used.by_all_rows.dependencies.is_empty() {
            steps.extend(marks_for_own_keys(call, rows, used));
        }
        if let Some(listed) = queue(call, rows, &sent, &steps) {
            let owned = |loaded: &mut Loaded<'_, '_>| {
                // A caller that has joined this instant reads again, and so waits for the fill.
                loaded.slot.leader = None;
                (loaded.row.key.clone(), loaded.row.version)
            };
            let fill = UnawaitedFill {
                listed,
                leases,
                steps,
                rows: few(rows.iter_mut().map(owned)),
                template: call.template,
                began,
            };
            fill.send();
            return Vec::new();
        }
        replies = Box::pin(call.reader.apply(&steps))
            .await
            .unwrap_or_default();
        leases.settle(&replies);
    }

    let (mut replies, mut newer, mut replaced) = (replies.into_iter(), Vec::new(), Vec::new());
    for (nth, (loaded, sent)) in rows.iter_mut().zip(sent).enumerate() {
        let reply = match sent {
            Sent::Nothing => Some(Reply::Done),
            Sent::BelowFloor => replies.next().and(Some(Reply::Older)),
            _ => replies.next(),
        };
        if reply != Some(Reply::Done) && !matches!(sent, Sent::Removal) {
            call.report_store(loaded.row, reply, began);
        }
        match loaded.slot.reloading.take() {
            Some(old) if is_older(loaded.row, &old) => {
                newer.push((nth, old.hit));
                continue;
            }
            Some(old) if old.reason == Got::Audit && matches!(reply, Some(Reply::Filled(_))) => {
                replaced.push((nth, old));
            }
            _ => {}
        }
        loaded.hand_over(call, stamps, sent, reply);
    }
    if !replaced.is_empty() {
        let replaced = replaced.into_iter();
        let replaced = replaced.map(|(nth, old)| (&*rows[nth].slot, rows[nth].row, old));
        Box::pin(audit::report_mismatches(call, stamps, replaced.collect())).await;
    }
    newer
}

/// `None` if the caller must wait for the replies, because something needs them.
fn queue(
    call: &Call<'_>,
    rows: &[Loaded<'_, '_>],
    sent: &[Sent],
    steps: &[Step],
) -> Option<Listed> {
    let is_awaited = |loaded: &Loaded<'_, '_>| {
        let slot = &loaded.slot;
        slot.reloading.is_some() || slot.leader.as_ref().is_some_and(|it| it.is_followed())
    };
    let are_values = sent.iter().all(|sent| matches!(sent, Sent::Value { .. }));
    (call.outer.is_none() && are_values && !rows.iter().any(is_awaited)).then_some(())?;
    let bytes = steps
        .iter()
        .filter_map(value_of)
        .map(|value| value.body.len());
    let names = rows.iter().map(|loaded| &loaded.slot.name[..]);
    call.reader.fills.begin(names, bytes.sum())
}

/// Finds the floors of keys that a call went around, so that its enclosing load is not stored with
/// a lagging replica's row. `None` if the backend failed.
pub(super) async fn read_floors(
    call: &Call<'_>,
    slots: &mut [Slot<'_>],
    rows: &[Row<'_>],
) -> Option<()> {
    if rows
        .iter()
        .any(|row| row.version.is_some() || row.value.is_none())
    {
        let names = Vec::from_iter(slots.iter().map(|slot| slot.name.clone()));
        let readings = call.reader.read_heads(&names).await?;
        for (slot, found) in slots.iter_mut().zip(readings.into_iter().map(Found::new)) {
            slot.floor = found.record.floor(found.now);
        }
    }
    Some(())
}

impl Loaded<'_, '_> {
    fn step(&self, call: &Call<'_>, stamps: &Stamps, steps: &mut Steps) -> Sent {
        let Some(lease) = self.slot.lease() else {
            return Sent::Nothing;
        };
        let (sent, value) = self.value(call, stamps);
        let sibling = self.slot.sibling.iter().map(|sibling| &sibling.related);
        let related = self.used.dependencies.iter().chain(sibling).cloned();
        (call.reader.hints).set(|| call.entry_id(self.row.key), related.collect());
        let (key, token) = (self.slot.location().clone(), lease.token);
        steps.push(match value {
            Some(value) => Step {
                key,
                action: Action::Fill { token, value },
            },
            None => leases::abandon((key, lease)),
        });
        sent
    }

    fn value(&self, call: &Call<'_>, stamps: &Stamps) -> (Sent, Option<NewValue>) {
        let (slot, row) = (&*self.slot, self.row);
        let old = slot.reloading.as_deref();
        if old.is_some_and(|old| is_older(row, old) || audit::passes(call, old, row)) {
            return (Sent::Abandon, None);
        }
        // A sibling has no floor of its own.
        if slot.sibling.is_some() && self.is_below_floor() {
            return (Sent::BelowFloor, None);
        }
        let tags = stamps.tag_names(&slot.tags);
        let encode = |ttl| call.encode((row, ttl), slot.digest(stamps), tags, (&self.used, true));
        match self.ttl.and_then(encode) {
            Some(value) => (
                Sent::Value {
                    is_large: value.body.len() > LARGE,
                },
                Some(value),
            ),
            None if old.is_some_and(|old| old.reason == Got::Audit) && !self.is_below_floor() => {
                (Sent::Removal, Some(call.encode_nothing()))
            }
            None => (Sent::Abandon, None),
        }
    }

    /// By the floor that stood when the key was read.
    fn is_below_floor(&self) -> bool {
        match (self.row.value, self.row.version) {
            (None, _) => self.slot.floor.is_some(),
            (Some(_), version) => version.is_some() && version < self.slot.floor,
        }
    }

    /// Tells the enclosing load, and the callers that waited, what the row was built from.
    fn hand_over(&mut self, call: &Call<'_>, stamps: &Stamps, sent: Sent, reply: Option<Reply>) {
        let (stored, is_below_floor) = match (sent, reply) {
            (Sent::Value { is_large }, Some(Reply::Filled(generation))) => (
                Some((generation_id(generation, self.slot.era), is_large)),
                false,
            ),
            _ => (None, reply == Some(Reply::Older) || self.is_below_floor()),
        };
        let leader = self.slot.leader.take();
        // With the backend out of reach, nothing shows what its floors are.
        let is_unchecked = matches!(self.slot.state, State::Unleased(Got::Unavailable));
        let own = || Sources {
            dependencies: self.slot.dependencies(call, stamps, stored),
            expires: self.ttl.map(|ttl| call.began + ttl),
            unfit: match self.row.key.is_usable() {
                true => (is_below_floor || is_unchecked).then_some(Unfit::MayBeStale),
                false => Some(Unfit::UnusableKey),
            },
        };
        if call.outer.is_some() {
            call.pass_on(&own());
        }
        let Some(leader) = leader else { return };
        leader.share(|| {
            let mut sources = own();
            sources.add(&self.used);
            let hit = Hit {
                value: self.row.value.and_then(|v| call.value_type.share(v)),
                version: self.row.version,
                sources: Some(Arc::new(sources)),
            };
            // A lease shows only that its own key has not been written since.
            match is_below_floor || !self.used.is_empty() {
                true => Ended::ForEarlierCallers(hit),
                false => Ended::ForAll(hit),
            }
        });
    }
}

/// Whether a lagging replica gave an older row than the hit that was to be reloaded.
fn is_older(loaded: Row<'_>, reloading: &Reloading) -> bool {
    loaded.version.is_some() && loaded.version < reloading.hit.version
}

fn value_of(step: &Step) -> Option<&NewValue> {
    match &step.action {
        Action::Fill { value, .. } => Some(value),
        _ => None,
    }
}

/// The steps that give the marks which `rows` rest on a longer `life`.
fn extend_marks(
    call: &Call<'_>,
    rows: &[Loaded<'_, '_>],
    used: &Used,
    life: Duration,
) -> Vec<Step> {
    let named = used
        .each()
        .flat_map(|sources| &sources.dependencies)
        .filter(|used| used.is_named);
    let at_siblings = rows.iter().filter(|loaded| loaded.slot.sibling.is_some());
    let own = Vec::from_iter(at_siblings.map(|loaded| loaded.row.key.as_str().as_bytes().into()));
    Marks::steps(call, named.map(|used| &used.name).chain(&own), life)
}

/// A batch may depend on keys that it has itself leased, which have no generation. Once marked,
/// they have one for its next load.
fn marks_for_own_keys(call: &Call<'_>, rows: &[Loaded<'_, '_>], used: &Used) -> Vec<Step> {
    let named = &used.by_all_rows.dependencies;
    let own = rows.iter().filter_map(|loaded| {
        let key = (loaded.row.key.as_str().as_bytes(), None);
        let place = named.binary_search_by_key(&key, |d| (&d.name[..], d.generation));
        Some(&named[place.ok()?].name)
    });
    Marks::steps(call, own, call.stamp_life())
}
