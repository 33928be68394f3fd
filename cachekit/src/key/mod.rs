//! Keys: the text that names an entry or a tag, and how arguments become that text.
//!
//! The bytes are a stored format. Two releases that disagree on them do not evict each other's
//! entries.

mod builder;
mod encode;
mod parse;
mod template;
mod text;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use arrayvec::ArrayString;

pub use builder::KeyBuilder;
pub use parse::KeyError;
pub use template::KeyTemplate;

/// The longest key text. It makes a `Key` 128 bytes.
const MAX_LEN: usize = 108;
/// Stands between a long key's first bytes and its hash, and nowhere else.
const HASH_MARK: char = '#';
/// The bytes of SHA-256 that a long key keeps, written in hex.
const HASH_BYTES: usize = 24;
/// The bytes of its own text that a long key keeps.
const KEPT_LEN: usize = MAX_LEN - 1 - 2 * HASH_BYTES;
/// The text of a key that could not be built. No other key has it, since `%un` is no escape.
const UNUSABLE: &str = "%unusable";

/// The name of an entry or a tag, without the cache's namespace.
///
/// Make one with [`key!`](crate::key!). Keys compare, hash and print as their text, which is
/// printable ASCII of at most 108 bytes.
#[derive(Clone)]
pub struct Key {
    text: ArrayString<MAX_LEN>,
    template: &'static str,
}

impl Key {
    /// The key's text.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The template that made this key, such as `product:{id}`. Metrics are kept per template.
    ///
    /// It is `(dynamic)` for a key from [`Key::parse`] or a [`KeyTemplate`].
    #[inline]
    pub fn template(&self) -> &'static str {
        self.template
    }

    /// False if an argument could not be encoded: its `Serialize` failed, it holds an unordered
    /// set, or it is past the limits. Nothing is ever stored under such a key, so readers go
    /// around the cache and writers have nothing to evict.
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.as_str() != UNUSABLE
    }
}

/// The template of every key that is made at run time. One label keeps metrics bounded.
const DYNAMIC: &str = "(dynamic)";

/// Escapes `text` as one segment of a key.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    // Writing to a `String` cannot fail.
    let _ = text::write_escaped(&mut escaped, text);
    escaped
}

impl PartialEq for Key {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Key {}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other.as_str())
    }
}

impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.as_str(), f)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
