//! Running the function, and deciding what of its result may be stored and shared.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::Lookup;
use crate::context::{InLoad, Load};
use crate::erased::Erased;
use crate::few::few;
use crate::observe::{self, Event, Got};
use crate::read::fill::{Loaded, fill, read_floors};
use crate::read::related::Known;
use crate::read::slot::State;
use crate::read::tracker::Used;
use crate::read::{Row, Tracker};
use crate::sources::{Name, Sources, Unfit};

impl Lookup<'_> {
    /// Wraps the function's body. After it comes `fill` or one of the `fall_back`s.
    pub fn load<F: Future>(&mut self, body: F) -> InLoad<F> {
        Load::run(self.begin_load(), body)
    }

    /// Stores one value for each [missing](Self::missing) key, and shares it with waiting callers.
    pub fn fill<'f>(&'f mut self, values: &'f [Option<&Erased>]) -> BoxFuture<'f, ()> {
        // Boxed, to keep it out of a hit's future and out of the code made for each function.
        Box::pin(self.store_and_share(values))
    }

    fn begin_load(&mut self) -> Option<Arc<Load>> {
        self.call.counters().load_began();
        let now = *self.loading_since.insert(Instant::now());
        if (self.slots.iter()).all(|slot| matches!(slot.state, State::Alone(Got::Bypass))) {
            return self.call.outer.clone();
        }
        let names = self.missing().map(|place| self.slots[place].name.clone());
        let tracker = Tracker::new(&self.call, few(names), (now, self.slots[0].era));
        let tracker = Box::new(tracker.with_marks(mem::take(&mut self.marks)));
        Some(self.tracker.insert(tracker).load.clone())
    }

    async fn store_and_share(&mut self, values: &[Option<&Erased>]) {
        let places = few(self.missing());
        let row = |(&place, value): (&usize, &_)| self.call.row(self.slots[place].key, *value);
        let rows = few(places.iter().zip(values).map(row));
        let mut tracker = self.tracker.take();
        let ended = self.end_load(observe::Loaded::Ok, &rows);
        let mut overtaken = Vec::new();
        if let Some(tracker) = &mut tracker {
            // A writer may have run beside the load, in the same transaction.
            let is_uncommitted = self.call.may_read_uncommitted();
            if is_uncommitted || tracker.load.has_used_older_transaction() {
                self.stop_sharing();
            }
            if is_uncommitted {
                overtaken = vec![true; rows.len()];
            } else if self.call.options.snapshot.is_some() {
                overtaken = Box::pin(self.overtaken(tracker, &rows)).await;
            }
        }
        if overtaken.contains(&true) {
            self.call.pass_on(&Sources::unfit(Unfit::MayBeStale));
        }
        let (call, is_leased) = (&self.call, self.slots.iter().any(|s| s.lease().is_some()));
        let is_around_cache = tracker.is_none() && call.reader.settings.enabled;
        let is_tracked = tracker.is_some();
        let used = match tracker {
            Some(tracker) => tracker.finish(call, &rows, is_leased).await,
            None if call.outer.is_none() => return,
            None => Used::new(call, Sources::default(), &rows),
        };
        if used.each().any(|sources| !sources.dependencies.is_empty()) {
            call.learn_of_dependencies(Known::HasSome);
        } else if is_tracked && used.by_all_rows.unfit.is_none() {
            call.learn_of_dependencies(Known::HasNone);
        }
        used.each().for_each(|sources| call.pass_on(sources));
        if is_around_cache
            && Box::pin(read_floors(call, &mut self.slots, &rows))
                .await
                .is_none()
        {
            call.pass_on(&Sources::unfit(Unfit::MayBeStale));
        }
        let slots = self.slots.iter_mut().filter(|slot| !slot.is_served());
        let loaded = slots
            .zip(rows)
            .enumerate()
            .map(|(nth, (slot, row))| Loaded {
                slot,
                row,
                ttl: call.ttl(row),
                used: match overtaken.get(nth) {
                    Some(true) => Sources::unfit(Unfit::MayBeStale),
                    _ => used.of_row(nth),
                },
            });
        let mut loaded = few(loaded);
        let newer = fill(
            call,
            &self.stamps,
            &mut loaded,
            self.leases.take(),
            (&used, ended.unwrap_or(call.began)),
        )
        .await;
        drop(loaded);
        for (nth, hit) in newer {
            hit.sources.iter().for_each(|sources| call.pass_on(sources));
            self.slots[places[nth]].state = State::Served(hit.value);
        }
        self.is_filled = true;
    }

    /// For each of `rows`, whether a write may have come between the transaction's start and now.
    async fn overtaken(&self, tracker: &mut Tracker, rows: &[Row<'_>]) -> Vec<bool> {
        let namespace = &self.call.reader.namespace;
        let text = |name: Bytes| Name::from(namespace.text(&name).as_bytes());
        let stamps = Vec::from_iter(self.stamps.names().map(text));
        let keys = rows.iter().map(|row| row.key.as_str().as_bytes());
        let usable = rows.iter().filter(|row| row.key.is_usable());
        let names = usable.map(|row| row.key.as_str().as_bytes().into());
        tracker
            .mark(&self.call, names.chain(stamps.clone()).collect())
            .await;
        let are_stamps_older = stamps.iter().all(|stamp| tracker.is_older(stamp));
        keys.map(|key| !are_stamps_older || !tracker.is_older(key))
            .collect()
    }

    /// `rows` are the missing keys' values, if the load gave any. Returns the time, if one was running.
    pub(super) fn end_load(&mut self, how: observe::Loaded, rows: &[Row<'_>]) -> Option<Instant> {
        let (began, now) = (self.loading_since.take()?, Instant::now());
        self.call.counters().load_ended(now - began);
        for leader in self
            .slots
            .iter_mut()
            .filter_map(|slot| slot.leader.as_mut())
        {
            leader.has_failed = how == observe::Loaded::Error;
        }
        for (nth, place) in self.missing().enumerate() {
            let version = rows.get(nth).and_then(|row| row.version);
            (self.call).report(
                Event::Load(how),
                self.slots[place].key,
                version,
                Some(began),
            );
        }
        Some(now)
    }
}
