//! The entry protocol: what one key can hold, and the atomic steps that change it.
//!
//! `step` names the steps, `rules` says what each does, `record` is their stored format, and
//! `body` is the part of a stored value that backends never look into.

pub(crate) mod record;
pub(crate) mod rules;
pub(crate) mod step;
