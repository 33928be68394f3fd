//! The two ends of a transaction. Both run to completion, so neither is dropped halfway unless
//! the runtime is.

use std::pin::pin;

use futures_util::future::{Either, select};

use super::{Driver, Session};
use crate::work::Queue;
use crate::write::{Debt, Fences};
use crate::{Cache, CommitError, Eviction, Outcome, outbox};

type Committed = Result<(), CommitError<sqlx::Error>>;

pub(super) async fn commit<DB: Driver>(mut session: Session<DB>, mut queue: Queue) -> Committed {
    if let Err(veto) = queue.events.before_commit().await {
        _ = roll_back(session, queue).await;
        return Err(CommitError::Vetoed(veto));
    }

    let prepare = async {
        session.check().await?;
        outbox::record::<DB>(&mut session.connection, &queue.evictions).await
    };
    let (mut fences, prepared) = raise_fences_during(prepare, queue.evictions.clone()).await;
    if let Err(refusal) = prepared {
        if matches!(refusal, CommitError::EndedEarly) {
            queue.events.outcome = Outcome::Unknown;
        }
        fences.release().await;
        _ = roll_back(session, queue).await;
        return Err(refusal);
    }

    queue.events.outcome = Outcome::Unknown;
    let committed = fences.hold(session.commit()).await;
    // Listeners may want the connection, and the pool may have no other.
    drop(session);
    queue.events.outcome = match committed {
        Ok(()) => Outcome::Committed,
        Err(CommitError::RolledBack(_)) => Outcome::RolledBack,
        Err(_) => Outcome::Unknown,
    };
    match queue.events.outcome {
        // The COMMIT may still land, so the fences stay until their deadline.
        Outcome::Unknown => drop(fences),
        _ => fences.release().await,
    }
    queue.events.announce().await;
    committed
}

/// Overlaps the database's round trips with the cache's, and keeps the fences up if it is slower.
async fn raise_fences_during(
    prepare: impl Future<Output = Committed>,
    evictions: Vec<(Cache, Eviction)>,
) -> (Fences, Committed) {
    match select(pin!(prepare), pin!(Fences::raise(evictions))).await {
        Either::Left((prepared, raise)) => (raise.await, prepared),
        Either::Right((mut fences, prepare)) => {
            let prepared = fences.hold(prepare).await;
            (fences, prepared)
        }
    }
}

/// [`Cache::shutdown`] waits for it from this call on, since it may turn out to owe evictions.
pub(super) fn roll_back<DB: Driver>(
    session: Session<DB>,
    queue: Queue,
) -> impl Future<Output = sqlx::Result<()>> {
    let mut debts: Vec<Debt> = Vec::new();
    for (cache, _) in queue.evictions.iter().chain(&queue.undone) {
        if !debts.iter().any(|debt| debt.cache.is(cache)) {
            debts.push(Debt::new(cache.clone()));
        }
    }
    roll_back_and_evict(session, queue, debts)
}

async fn roll_back_and_evict<DB: Driver>(
    mut session: Session<DB>,
    queue: Queue,
    debts: Vec<Debt>,
) -> sqlx::Result<()> {
    let Queue {
        mut evictions,
        undone,
        events,
    } = queue;
    evictions.extend(undone);
    if !evictions.is_empty() && !session.may_have_leaked().await {
        evictions.clear();
    }
    for (_, eviction) in &mut evictions {
        // The row may never have reached that version.
        eviction.version = None;
    }
    let rolled_back = session.roll_back().await;
    if rolled_back.is_ok() {
        // Too late to be atomic, and still a second chance if the cache is out of reach.
        _ = outbox::record::<DB>(&mut session.connection, &evictions).await;
    }
    drop(session);
    Fences::raise(evictions).await.release().await;
    drop(debts);
    events.announce().await;
    rolled_back
}
