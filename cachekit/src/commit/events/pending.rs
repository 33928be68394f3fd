//! The events of one transaction, and their delivery.

use std::mem;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{AnyEvent, Listener, ListenerError, Outcome, Phase};
use crate::task::{spawn, to_completion};

tokio::task_local! {
    /// Set while a transaction's `before_commit` listeners run.
    static COMMITTING: Option<Joined>;
}

/// The events that a transaction's `before_commit` listeners have published.
type Joined = Arc<Mutex<Vec<Published>>>;

pub(crate) struct Published {
    event: AnyEvent,
    type_name: &'static str,
    listeners: Arc<Vec<Listener>>,
    /// Its savepoint was rolled back.
    undone: bool,
}

impl Published {
    pub(super) fn new(
        event: AnyEvent,
        type_name: &'static str,
        listeners: Arc<Vec<Listener>>,
    ) -> Self {
        Self {
            event,
            type_name,
            listeners,
            undone: false,
        }
    }

    async fn call(&self, listener: &Listener, outcome: Outcome) -> Result<(), ListenerError> {
        let call = async {
            match (listener.call)(self.event.clone(), outcome) {
                Some(call) => call.await,
                None => Ok(()),
            }
        };
        let result = AssertUnwindSafe(call).catch_unwind().await;
        result.unwrap_or_else(|_| Err("the listener panicked".into()))
    }

    async fn run_listeners(&self, phase: Phase, outcome: Outcome) {
        for listener in self.listeners.iter() {
            if listener.phase == phase
                && let Err(error) = self.call(listener, outcome).await
            {
                tracing::error!(
                    target: "cachekit",
                    event_type = self.type_name,
                    ?phase,
                    cause = ?error.to_string(),
                    "an event listener failed",
                );
            }
        }
    }
}

/// Events that wait for their transaction. However it is dropped, they are announced once.
pub(crate) struct PendingEvents {
    events: Vec<Published>,
    joined: Option<Joined>,
    /// What their listeners are told if the transaction ends now.
    pub outcome: Outcome,
}

impl Default for PendingEvents {
    fn default() -> Self {
        Self {
            events: Vec::new(),
            joined: None,
            outcome: Outcome::RolledBack,
        }
    }
}

impl PendingEvents {
    pub fn push(&mut self, event: Published) {
        self.events.push(event);
    }

    pub fn len(&self) -> usize {
        self.events.len()
    }

    #[cfg(feature = "__sqlx")]
    pub fn undo_since(&mut self, len: usize) {
        for event in self.events.iter_mut().skip(len) {
            event.undone = true;
        }
    }

    /// Stops at the first veto.
    pub async fn before_commit(&mut self) -> Result<(), ListenerError> {
        if self.events.is_empty() {
            return Ok(());
        }
        let joined = self.joined.insert(Joined::default()).clone();
        let listeners = async {
            for event in self.events.iter().filter(|event| !event.undone) {
                for listener in event.listeners.iter() {
                    if listener.phase == Phase::BeforeCommit {
                        event.call(listener, Outcome::Unknown).await?;
                    }
                }
            }
            Ok(())
        };
        COMMITTING.scope(Some(joined), listeners).await
    }

    /// Delivers events that have no transaction of their own.
    pub async fn publish(mut self) -> Result<(), ListenerError> {
        let committing = COMMITTING.try_with(Option::clone).ok().flatten();
        let is_nested = committing.is_some();
        let publish = async move {
            let allowed = self.before_commit().await;
            match committing.filter(|_| allowed.is_ok()) {
                Some(joined) => joined.lock().append(&mut self.take()),
                None if allowed.is_ok() => self.outcome = Outcome::Committed,
                None => {}
            }
            self.announce().await;
            allowed
        };
        match is_nested {
            // If the listener is cancelled, so is its event.
            true => publish.await,
            // Deliver the event even if the caller is cancelled.
            false => to_completion(publish).await,
        }
    }

    /// Runs the listeners of the outcome. Finishes even if it is dropped.
    pub async fn announce(mut self) {
        if !self.events.is_empty() {
            let delivery = deliver(self.take(), self.outcome);
            to_completion(COMMITTING.scope(None, delivery)).await;
        }
    }

    fn take(&mut self) -> Vec<Published> {
        if let Some(joined) = self.joined.take() {
            self.events.append(&mut joined.lock());
        }
        mem::take(&mut self.events)
    }
}

impl Drop for PendingEvents {
    fn drop(&mut self) {
        if !self.events.is_empty() {
            spawn(deliver(self.take(), self.outcome));
        }
    }
}

async fn deliver(events: Vec<Published>, outcome: Outcome) {
    let outcome_of = |event: &Published| match event.undone {
        true => Outcome::RolledBack,
        false => outcome,
    };
    for event in &events {
        match outcome_of(event) {
            outcome @ Outcome::Committed => event.run_listeners(Phase::AfterCommit, outcome).await,
            outcome @ Outcome::RolledBack => {
                event.run_listeners(Phase::AfterRollback, outcome).await
            }
            Outcome::Unknown => {}
        }
    }
    for event in &events {
        event
            .run_listeners(Phase::AfterCompletion, outcome_of(event))
            .await;
    }
}
