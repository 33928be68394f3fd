//! The steps of a commit and of a rollback.
//!
//! If either is dropped, its fences and events see to what is owed. From the moment that the
//! outcome is known, the rest finishes in the background.

use std::pin::pin;

use futures_util::future::{Either, select};

use super::events::PendingEvents;
use super::queue::Queue;
use super::{CommitError, DatabaseTransaction, Outcome, QueuedEvictions};
use crate::evict::Fences;
use crate::task::to_completion;

pub(super) async fn commit<T: DatabaseTransaction>(
    mut transaction: T,
    mut queue: Queue,
) -> Result<T::Output, CommitError<T::Error>> {
    if let Err(veto) = queue.events.before_commit().await {
        _ = roll_back(transaction, queue).await;
        return Err(CommitError::Vetoed(veto));
    }

    let fences = Fences::new(queue.evictions.clone());
    let prepare = transaction.prepare(QueuedEvictions(&queue.evictions));
    let (mut fences, prepared) = raise_during(fences, prepare).await;
    if let Err(refusal) = prepared {
        if matches!(refusal, CommitError::EndedEarly) {
            queue.events.outcome = Outcome::Unknown;
        }
        fences.release(None).await;
        _ = roll_back(transaction, queue).await;
        return Err(refusal);
    }

    queue.events.outcome = Outcome::Unknown;
    let committed = fences.hold(transaction.commit()).await;
    queue.events.outcome = match committed {
        Ok(_) => Outcome::Committed,
        Err(CommitError::RolledBack(_)) => Outcome::RolledBack,
        Err(_) => Outcome::Unknown,
    };
    if queue.events.outcome == Outcome::Unknown {
        // The commit may have landed, or may still land, so the fences are not released.
        fences.wait_for_near_caches().await;
        drop(fences);
        finish(None, queue.events).await;
    } else {
        finish(Some(fences), queue.events).await;
    }
    committed
}

/// Overlaps the database's round trips with the cache's, and renews the fences if it is slower.
async fn raise_during<F: Future>(fences: Fences, prepare: F) -> (Fences, F::Output) {
    match select(pin!(prepare), fences.raise()).await {
        Either::Left((prepared, raise)) => (raise.await, prepared),
        Either::Right((mut fences, prepare)) => {
            let prepared = fences.hold(prepare).await;
            (fences, prepared)
        }
    }
}

/// `shutdown` waits for it from this call on, since it may turn out to owe evictions.
pub(super) fn roll_back<T: DatabaseTransaction>(
    mut transaction: T,
    queue: Queue,
) -> impl Future<Output = Result<(), T::Error>> {
    let (mut owed, events) = (queue.evictions, queue.events);
    owed.extend(queue.undone);
    for (_, eviction) in &mut owed {
        // The row may never have reached that version.
        eviction.version = None;
    }
    let mut fences = Some(Fences::new(owed.clone()).owed());
    async move {
        if owed.is_empty() || !transaction.may_have_committed().await {
            owed.clear();
            fences.take().into_iter().for_each(Fences::cancel);
        }
        let rolled_back = transaction.roll_back(QueuedEvictions(&owed)).await;
        finish(fences, events).await;
        rolled_back
    }
}

async fn finish(fences: Option<Fences>, events: PendingEvents) {
    to_completion(async move {
        if let Some(fences) = fences {
            fences.release(None).await;
        }
        events.announce().await;
    })
    .await;
}
