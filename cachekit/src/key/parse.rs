//! Reads a key back from its text.

use std::str::FromStr;

use arrayvec::ArrayString;
use cachekit_syntax::{TemplateError, is_plain};

use super::encode::PUNCTUATION;
use super::{DYNAMIC, HASH_MARK, KEPT_LEN, Key, MAX_LEN, escape};

/// Why a text is not a key or a key template.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct KeyError(pub(super) Problem);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    Template(TemplateError),
    #[error("a key cannot be empty, or start or end with `:`")]
    MissingSegment,
    #[error(
        "a key is at most {MAX_LEN} bytes: a longer one is known by the hashed form that logs show"
    )]
    TooLong,
    #[error("a key cannot contain {0:?}: in an argument it is written {escaped}", escaped = escape(.0.encode_utf8(&mut [0; 4])))]
    Unescaped(char),
    #[error("`%` must be followed by two upper-case hex digits, of a byte that needs escaping")]
    BadEscape,
}

impl Key {
    /// Reads a key as [`as_str`](Self::as_str) and the logs show it.
    ///
    /// Another spelling of a key, such as an unescaped space or `%41` for `A`, is an error,
    /// because it would name no entry.
    ///
    /// ```
    /// use cachekit::{Key, key};
    ///
    /// assert_eq!(Key::parse("user:Ada%20L")?, key!("user:{name}", name = "Ada L"));
    /// assert!(Key::parse("user:Ada L").is_err());
    /// # Ok::<(), cachekit::KeyError>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self, KeyError> {
        let inline = ArrayString::from(text).map_err(|_| KeyError(Problem::TooLong))?;
        check(text).map_err(KeyError)?;
        Ok(Self {
            text: inline,
            template: DYNAMIC,
        })
    }
}

impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        Self::parse(text)
    }
}

fn check(text: &str) -> Result<(), Problem> {
    if text.is_empty() || text.starts_with(':') || text.ends_with(':') {
        return Err(Problem::MissingSegment);
    }
    let kept = before_hash(text);
    let readable = kept.unwrap_or(text);
    for (at, c) in readable.char_indices() {
        if c == '%' {
            let after = &readable.as_bytes()[at + 1..];
            // The cut before a hash may fall inside an escape.
            let cut_short = kept.is_some() && after.len() < 2 && after.iter().all(is_hex);
            if !cut_short && !starts_with_escaped_byte(after) {
                return Err(Problem::BadEscape);
            }
        } else if c != ':' && !PUNCTUATION.contains(c) && !u8::try_from(c).is_ok_and(is_plain) {
            return Err(Problem::Unescaped(c));
        }
    }
    Ok(())
}

/// The readable start of a long key, if `text` is one.
fn before_hash(text: &str) -> Option<&str> {
    let (kept, hash) = text.split_once(HASH_MARK)?;
    (text.len() == MAX_LEN && kept.len() == KEPT_LEN && hash.as_bytes().iter().all(is_hex))
        .then_some(kept)
}

fn starts_with_escaped_byte(text: &[u8]) -> bool {
    text.get(..2)
        .filter(|digits| digits.iter().all(is_hex))
        .and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok())
        .is_some_and(|byte| !is_plain(byte))
}

fn is_hex(byte: &u8) -> bool {
    matches!(byte, b'0'..=b'9' | b'A'..=b'F')
}
