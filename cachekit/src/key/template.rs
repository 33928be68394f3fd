//! Templates that are only known at run time.

use std::fmt;
use std::str::FromStr;

use cachekit_syntax::Template;
use serde::Serialize;

use super::encode::Unencodable;
use super::parse::Problem;
use super::{DYNAMIC, Key, KeyBuilder, KeyError};

/// A key template read at run time, from a configuration file for example. It makes the same
/// bytes as [`key!`](crate::key!).
///
/// ```
/// use cachekit::{KeyTemplate, key};
///
/// let template = KeyTemplate::parse("product:{id}")?;
/// assert_eq!(template.render(&[42]), key!("product:{id}", id = 42));
/// # Ok::<(), cachekit::KeyError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyTemplate(Template);

impl KeyTemplate {
    /// Parses a template: segments joined by `:`, with at most one `{placeholder}` in each.
    pub fn parse(text: &str) -> Result<Self, KeyError> {
        Template::parse(text)
            .map(Self)
            .map_err(|error| KeyError(Problem::Template(error)))
    }

    /// The names between braces, in order.
    pub fn placeholders(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.slots.iter().map(|slot| slot.name.as_str())
    }

    /// Makes a key from one value per placeholder, in order. With any other number of values the
    /// key is not [usable](Key::is_usable).
    pub fn render(&self, values: &[impl Serialize]) -> Key {
        let mut key = KeyBuilder::new(DYNAMIC);
        if values.len() != self.0.slots.len() {
            key.fail(Unencodable::ValueCount);
        }
        for (slot, value) in self.0.slots.iter().zip(values) {
            key.slot(&slot.before, value);
        }
        key.finish(&self.0.tail)
    }
}

impl FromStr for KeyTemplate {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        Self::parse(text)
    }
}

impl fmt::Display for KeyTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
