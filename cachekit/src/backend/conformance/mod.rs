//! Tests that hold a [`Backend`] to the entry protocol. Call them from your backend's own tests.
//!
//! ```
//! use cachekit::{MemoryBackend, backend::conformance};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! conformance::run(&MemoryBackend::new()).await;
//! # }
//! ```
//!
//! They run on a real clock, use short-lived keys that begin with `conformance:`, and may share
//! a server with other tests. A failure is a panic that names the rule.

mod calls;
mod differential;
mod fences;
mod generations;
mod holders;
mod leases;
mod queued;
mod subject;
mod versions;
mod watching;

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

pub use self::differential::compare_with_rules;
use self::subject::Subject;
pub use self::watching::run_watching;
use super::Backend;

/// One rule, and the test of it.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    name: &'static str,
    test: for<'a> fn(Subject<'a>) -> BoxFuture<'a, ()>,
}

impl Case {
    /// The rule, as a sentence.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Panics if `backend` breaks the rule, with or without [`Backend::queue`].
    pub async fn run(&self, backend: &dyn Backend) {
        for is_queued in [false, true] {
            let test = AssertUnwindSafe((self.test)(Subject::new(backend).queued(is_queued)));
            let outcome = test.catch_unwind().await;
            assert!(outcome.is_ok(), "the backend breaks a rule: {}", self.name);
        }
    }
}

/// Lists a module's tests as its `CASES`.
macro_rules! list_cases {
    ($($test:ident,)*) => {
        pub(super) const CASES: &[super::Case] = &[$(super::Case {
            name: stringify!($test),
            test: |subject| Box::pin($test(subject)),
        }),*];
    };
}
use list_cases;

/// Every case, for running them one by one.
pub fn cases() -> impl Iterator<Item = Case> {
    let modules = [
        calls::CASES,
        leases::CASES,
        fences::CASES,
        versions::CASES,
        generations::CASES,
        holders::CASES,
    ];
    modules.into_iter().flatten().copied()
}

/// Runs every one of the [`cases`], then [`compare_with_rules`] on 500 steps.
pub async fn run(backend: &dyn Backend) {
    for case in cases() {
        case.run(backend).await;
    }
    compare_with_rules(backend, 0, 500).await;
}
