//! The key templates of cachekit.
//!
//! The macros read them at compile time and the runtime reads them from configuration, so both
//! use this parser. Applications depend on `cachekit`, not on this crate.

mod template;

pub use template::{Slot, Template, TemplateError, is_plain};
