//! The loads that the current call runs inside, which it must never wait for.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::task::futures::TaskLocalFuture;

tokio::task_local! {
    static INNERMOST: Arc<Enclosure>;
}

pub(super) type Enclosed<F> = TaskLocalFuture<Arc<Enclosure>, F>;

pub(super) struct Enclosure {
    /// Sorted.
    names: SmallVec<[Bytes; 1]>,
    outer: Option<Arc<Enclosure>>,
}

/// Marks `body` as the load of `names`.
pub(super) fn enclose<F: Future>(names: SmallVec<[Bytes; 1]>, body: F) -> Enclosed<F> {
    INNERMOST.scope(Enclosure::inside_current(names), body)
}

impl Enclosure {
    fn inside_current(mut names: SmallVec<[Bytes; 1]>) -> Arc<Self> {
        names.sort_unstable();
        let outer = INNERMOST.try_with(Arc::clone).ok();
        Arc::new(Self { names, outer })
    }
}

pub(super) fn encloses(name: &Bytes) -> bool {
    let search = |innermost: &Arc<Enclosure>| {
        std::iter::successors(Some(innermost), |enclosure| enclosure.outer.as_ref())
            .any(|enclosure| enclosure.names.binary_search(name).is_ok())
    };
    INNERMOST.try_with(search).unwrap_or(false)
}

#[inline]
pub(crate) fn is_loading() -> bool {
    INNERMOST.try_with(|_| ()).is_ok()
}
