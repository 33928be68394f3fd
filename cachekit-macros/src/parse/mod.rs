//! Step one: an attribute's options and its function, as data.

mod body;
mod function;
mod options;
mod setting;

use std::fmt;

pub use function::{Argument, Function, type_arguments, variables};
pub use options::{KeySpec, Options, Period, Ttl};
pub use setting::{Each, Settings};

/// Which attribute is being expanded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Cached,
    Evicts,
    Puts,
    Config,
}

impl Role {
    pub const ON_FUNCTIONS: [Self; 3] = [Self::Cached, Self::Evicts, Self::Puts];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cached => "cached",
            Self::Evicts => "evicts",
            Self::Puts => "puts",
            Self::Config => "cache_config",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`#[{}]`", self.name())
    }
}
