//! The write path.
//!
//! An [`Eviction`] says what a write makes stale. A [`Write`] queues it on a transaction, or runs
//! the write between raising and releasing its [`Fences`]. What the backend did not confirm, and
//! what must be evicted again later, waits in the [`Backlog`] for the `upkeep` task.

mod backlog;
mod evict;
mod eviction;
mod fence;
mod upkeep;
mod window;
mod writer;

pub(crate) use backlog::Backlog;
pub(crate) use evict::Debt;
pub use eviction::Eviction;
pub(crate) use eviction::Target;
pub(crate) use fence::Fences;
pub(crate) use window::KnownWindow;
pub use writer::Write;
