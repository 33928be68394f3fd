//! The Redis protocol: commands as bytes, and bytes as replies.

mod buffers;
mod decode;

use std::str::FromStr;

use bytes::Bytes;

pub(crate) use self::decode::{Decoder, Malformed};
use crate::error::Refusal;

/// One reply. Its strings are slices of the buffer that it was read into.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Nil,
    Number(i64),
    /// Such as `OK`.
    Status(Bytes),
    String(Bytes),
    Error(Refusal),
    /// An array, or a map's names and values in turn.
    List(Vec<Value>),
    /// A message that answers no command.
    Push(Vec<Value>),
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Status(bytes) | Self::String(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// Redis sends some numbers as text.
    pub fn number<N: FromStr + TryFrom<i64>>(&self) -> Option<N> {
        match self {
            Self::Number(number) => (*number).try_into().ok(),
            _ => self.text()?.parse().ok(),
        }
    }

    pub fn list(&self) -> Option<&[Self]> {
        match self {
            Self::List(items) => Some(items),
            _ => None,
        }
    }

    /// The value that a map has for `name`.
    pub fn field(&self, name: &str) -> Option<&Self> {
        let mut pairs = self.list()?.chunks_exact(2);
        Some(&pairs.find(|pair| pair[0].text() == Some(name))?[1])
    }

    pub fn is_status(&self, status: &str) -> bool {
        matches!(self, Self::Status(bytes) if bytes == status)
    }
}

pub(crate) fn put_command(out: &mut Vec<u8>, words: &[impl AsRef<[u8]>]) {
    begin_command(out, words.len());
    for word in words {
        put_word(out, word.as_ref());
    }
}

/// Must be followed by that many `words`.
pub(crate) fn begin_command(out: &mut Vec<u8>, words: usize) {
    put_length(out, b'*', words);
}

#[inline]
pub(crate) fn put_word(out: &mut Vec<u8>, word: &[u8]) {
    put_joined(out, &[word]);
}

/// Writes `parts` as one word.
#[inline]
pub(crate) fn put_joined(out: &mut Vec<u8>, parts: &[&[u8]]) {
    put_length(out, b'$', parts.iter().map(|part| part.len()).sum());
    for part in parts {
        out.extend_from_slice(part);
    }
    out.extend_from_slice(b"\r\n");
}

pub(crate) fn put_number(out: &mut Vec<u8>, number: impl itoa::Integer) {
    put_word(out, itoa::Buffer::new().format(number).as_bytes());
}

#[inline]
fn put_length(out: &mut Vec<u8>, kind: u8, length: usize) {
    let digit = |place: usize| b'0' + (length / place % 10) as u8;
    match length {
        ..10 => out.extend_from_slice(&[kind, digit(1), b'\r', b'\n']),
        10..100 => out.extend_from_slice(&[kind, digit(10), digit(1), b'\r', b'\n']),
        _ => put_long_length(out, kind, length),
    }
}

fn put_long_length(out: &mut Vec<u8>, kind: u8, length: usize) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}
