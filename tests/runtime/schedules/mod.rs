//! The real read and write paths, under seeded schedules that shuttle chooses.
//!
//! A task can lose its turn at every await, on both sides of each backend call, and in the middle
//! of a poll wherever the cache clones or decodes a value. Locks and atomics are not instrumented.
//! `SHUTTLE_RANDOM_SEED` tries other schedules.

mod scheduler;
mod wire;
mod world;

use std::time::Duration;

use cachekit::backend::Backend;
use cachekit::{MemoryBackend, NearCache};

use scheduler::explore;
use world::{Setup, World, Writing};

const SCHEDULES: usize = 150;

fn readers_and_a_writer(setup: Setup, writing: Writing) {
    explore(SCHEDULES, setup.tick, move |scheduler| {
        let world = World::new(setup, scheduler);
        for instance in [0, 0, 0, 1] {
            scheduler.spawn(world.clone().read(instance));
        }
        scheduler.spawn(world.clone().write(1, writing));
        scheduler.run();
        world.settle(scheduler);
    });
}

fn readers_and_two_writers(setup: Setup) {
    explore(SCHEDULES, setup.tick, move |scheduler| {
        let world = World::new(setup, scheduler);
        for instance in [0, 0, 1] {
            scheduler.spawn(world.clone().read(instance));
        }
        scheduler.spawn(world.clone().write(0, Writing::Any));
        scheduler.spawn(world.clone().write(1, Writing::Any));
        scheduler.run();
        world.settle(scheduler);
    });
}

#[test]
fn nobody_shares_a_load_from_before_a_fenced_write() {
    readers_and_a_writer(Setup::PLAIN, Writing::Fenced);
}

#[test]
fn nobody_shares_a_load_from_before_a_plain_eviction() {
    readers_and_a_writer(Setup::PLAIN, Writing::ThenEvict);
}

#[test]
fn nobody_shares_a_load_from_before_a_tags_eviction() {
    readers_and_a_writer(Setup::PLAIN, Writing::ThenEvictTag);
}

#[test]
fn racing_writers_of_every_kind_leave_nothing_stale() {
    readers_and_two_writers(Setup::PLAIN);
}

#[test]
fn dropped_readers_and_writers_leave_nobody_waiting_and_nothing_stale() {
    readers_and_two_writers(Setup {
        drops: true,
        ..Setup::PLAIN
    });
}

#[test]
fn a_near_cache_admits_nothing_that_changed_after_it_was_read() {
    let setup = Setup {
        near: MemoryBackend::new().default_near_cache(),
        ..Setup::PLAIN
    };
    readers_and_a_writer(setup, Writing::Any);
}

#[test]
fn a_strict_near_cache_is_fresh_however_late_it_hears() {
    let setup = Setup {
        near: Some(NearCache::strict_within(Duration::from_millis(50))),
        late_reports: true,
        ..Setup::PLAIN
    };
    readers_and_a_writer(setup, Writing::Any);
}

#[test]
fn the_backlog_loses_no_eviction_while_the_backend_comes_and_goes() {
    let setup = Setup {
        faults: true,
        tick: Duration::from_millis(10),
        ..Setup::PLAIN
    };
    readers_and_a_writer(setup, Writing::Any);
}
