//! The read path.
//!
//! `entry` holds a call's settings, and `single` and `batch` wrap its body. Both run one flow,
//! which knows no value type and is in `lookup`: `look` at the backend, `lease` what is missing or
//! `wait` for whoever has, run the body, and `fill`.

mod audit;
mod batch;
mod enclosure;
mod entry;
mod fill;
mod flights;
mod kind;
mod lease;
mod look;
mod lookup;
mod put;
mod single;
mod stamps;
mod wait;

pub use batch::{Entries, Many};
pub(crate) use enclosure::is_loading;
pub use entry::Entry;
pub(crate) use flights::Flights;
pub(crate) use kind::Cached;
pub use put::Put;
pub(crate) use stamps::Stamps;
