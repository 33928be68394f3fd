//! The two small languages of cachekit: key templates and durations.
//!
//! The macros read them at compile time and the runtime reads them from configuration, so both
//! use these parsers. Applications depend on `cachekit`, not on this crate.

mod duration;
mod template;

pub use duration::{DurationError, parse_duration};
pub use template::{Slot, Template, TemplateError, is_plain};
