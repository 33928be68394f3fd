//! The queue of what must happen when a transaction commits.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::write::Fences;
use crate::{Cache, Eviction};

/// What must happen when a transaction commits. It knows no database driver.
#[derive(Debug)]
pub struct UnitOfWork {
    handle: WorkHandle,
}

/// A type that holds a transaction's [`UnitOfWork`], so that writers can queue on it.
pub trait Transactional {
    /// The transaction's queue.
    fn unit_of_work(&self) -> &UnitOfWork;
}

impl Transactional for UnitOfWork {
    fn unit_of_work(&self) -> &UnitOfWork {
        self
    }
}

/// Lets a writer add to the queue after its body, which may have taken the transaction.
#[derive(Clone, Debug)]
pub(crate) struct WorkHandle(Arc<Mutex<Option<Queue>>>);

type Queue = Vec<(Cache, Eviction)>;

impl WorkHandle {
    /// Gives the eviction back if the transaction has begun to commit.
    pub fn evict(&self, cache: &Cache, eviction: Eviction) -> Result<(), Eviction> {
        match &mut *self.0.lock() {
            Some(queue) => queue.push((cache.clone(), eviction)),
            None => return Err(eviction),
        }
        Ok(())
    }
}

impl UnitOfWork {
    /// An empty queue.
    pub fn new() -> Self {
        Self {
            handle: WorkHandle(Arc::new(Mutex::new(Some(Vec::new())))),
        }
    }

    /// Queues an eviction from `cache` until the commit.
    pub fn evict(&self, cache: &Cache, eviction: impl Into<Eviction>) {
        // Only `commit` closes the queue, and it consumes `self`.
        _ = self.handle.evict(cache, eviction.into());
    }

    /// Runs `commit` between fencing the queued keys and releasing them.
    ///
    /// # Errors
    ///
    /// Those of `commit`.
    pub async fn commit<T, E>(self, commit: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let evictions = self.handle.0.lock().take().unwrap_or_default();
        let mut fences = Fences::raise(evictions).await;
        let committed = fences.hold(commit).await?;
        fences.release().await;
        Ok(committed)
    }

    pub(crate) fn handle(&self) -> WorkHandle {
        self.handle.clone()
    }
}

impl Default for UnitOfWork {
    fn default() -> Self {
        Self::new()
    }
}
