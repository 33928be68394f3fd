//! The buffer that a key is written into, and the escaping of text.

use std::fmt::{self, Write};

use arrayvec::ArrayString;
use cachekit_syntax::is_plain;
use sha2::{Digest, Sha256};

use super::{HASH_BYTES, HASH_MARK, KEPT_LEN, MAX_LEN};

/// The most text that a key's arguments may make before it is hashed.
const MAX_UNHASHED_LEN: usize = 16 << 20;

/// A key's full text: inline while it fits in a key, then on the heap.
pub(super) struct Text {
    pub(super) inline: ArrayString<MAX_LEN>,
    spilled: Option<String>,
    /// Whether it holds a decimal such as `1.50`, which an equal one would write differently.
    pub(super) has_padded_decimal: bool,
}

impl Text {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            inline: ArrayString::new(),
            spilled: None,
            has_padded_decimal: false,
        }
    }

    #[inline]
    pub(super) fn as_str(&self) -> &str {
        self.spilled.as_deref().unwrap_or(&self.inline)
    }

    pub(super) fn truncate(&mut self, len: usize) {
        match &mut self.spilled {
            Some(spilled) => spilled.truncate(len),
            None => self.inline.truncate(len),
        }
    }

    #[inline]
    pub(super) fn is_unusual(&self) -> bool {
        self.spilled.is_some() || self.has_padded_decimal
    }

    /// A text that does not fit in a key leaves its start and its hash inline.
    pub(super) fn fit(&mut self) {
        if let Some(long) = &self.spilled {
            self.inline = hashed(long);
        }
    }

    #[cold]
    fn spill(&mut self, more: &str) -> fmt::Result {
        let spilled = self.spilled.get_or_insert_with(|| {
            let mut spilled = String::with_capacity(4 * MAX_LEN);
            spilled.push_str(&self.inline);
            spilled
        });
        if spilled.len() + more.len() > MAX_UNHASHED_LEN {
            return Err(fmt::Error);
        }
        spilled.write_str(more)
    }
}

impl Write for Text {
    /// Fails only past [`MAX_UNHASHED_LEN`].
    #[inline(always)]
    fn write_str(&mut self, more: &str) -> fmt::Result {
        if self.spilled.is_none() && self.inline.try_push_str(more).is_ok() {
            return Ok(());
        }
        self.spill(more)
    }
}

fn hashed(long: &str) -> ArrayString<MAX_LEN> {
    let mut text = ArrayString::new();
    text.push_str(&long[..KEPT_LEN]);
    text.push(HASH_MARK);
    for &byte in &Sha256::digest(long)[..HASH_BYTES] {
        for digit in hex(byte) {
            text.push(digit);
        }
    }
    text
}

fn hex(byte: u8) -> [char; 2] {
    [byte >> 4, byte & 15].map(|nibble| char::from(b"0123456789ABCDEF"[usize::from(nibble)]))
}

/// Writes `text` with every byte that is not plain as `%XX`.
#[inline]
pub(super) fn write_escaped(out: &mut impl Write, text: &str) -> fmt::Result {
    // With no early exit this loop is vectorised, and most text needs no escape.
    if text.bytes().fold(true, |all, byte| all & is_plain(byte)) {
        return out.write_str(text);
    }
    text.bytes().try_for_each(|byte| {
        if is_plain(byte) {
            return out.write_char(char::from(byte));
        }
        out.write_char('%')?;
        hex(byte).into_iter().try_for_each(|c| out.write_char(c))
    })
}
