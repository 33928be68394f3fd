//! The names of a cache's keys in its backend. These bytes are a stored format.

use bytes::{BufMut, Bytes, BytesMut};

use crate::Key;

/// No key's text starts with this, so it marks tags and the cache's own keys.
const MARK: &str = "#";

#[derive(Clone, Debug)]
pub(crate) struct Namespace {
    /// As the user gave it.
    pub label: Box<str>,
    prefix: Box<str>,
    /// The tag that every entry carries.
    pub stamp: Bytes,
    /// Its floor is the strict near caches' window, in microseconds.
    pub window: Bytes,
    pub ping: Bytes,
}

/// What a backend key is to this namespace.
pub(crate) enum Role<'a> {
    Entry(&'a str),
    Tag,
    /// Every entry depends on it.
    Shared,
}

impl Namespace {
    pub fn new(label: &str) -> Self {
        let prefix = format!("{}:", crate::key::escape(label));
        Self {
            label: label.into(),
            stamp: format!("{prefix}{MARK}").into(),
            window: format!("{prefix}{MARK}{MARK}").into(),
            ping: format!("{prefix}{MARK}{MARK}ping").into(),
            prefix: prefix.into(),
        }
    }

    pub fn entry(&self, key: &Key) -> Bytes {
        [&self.prefix, key.as_str()].concat().into()
    }

    /// Like [`Self::entry`], but many names share `arena`'s allocation.
    pub fn entry_in(&self, key: &Key, arena: &mut BytesMut) -> Bytes {
        let len = self.prefix.len() + key.as_str().len();
        if arena.capacity() < len {
            *arena = BytesMut::with_capacity(len.max(1024));
        }
        arena.put_slice(self.prefix.as_bytes());
        arena.put_slice(key.as_str().as_bytes());
        arena.split().freeze()
    }

    pub fn tag(&self, tag: &str) -> Bytes {
        [&self.prefix, MARK, tag].concat().into()
    }

    /// One of our names without the namespace: a key's text, or `#` and a tag's.
    pub fn text<'a>(&self, name: &'a [u8]) -> &'a str {
        let rest = name.strip_prefix(self.prefix.as_bytes());
        rest.and_then(|rest| str::from_utf8(rest).ok())
            .unwrap_or_default()
    }

    /// A tag's own text, from its name.
    pub fn tag_text<'a>(&self, name: &'a [u8]) -> &'a str {
        self.text(name).strip_prefix(MARK).unwrap_or_default()
    }

    /// `None` for a key that no entry of this namespace depends on.
    pub fn role<'a>(&self, name: &'a [u8]) -> Option<Role<'a>> {
        match self.text(name) {
            "" => None,
            _ if name == self.ping => None,
            _ if name == self.stamp || name == self.window => Some(Role::Shared),
            text if text.starts_with(MARK) => Some(Role::Tag),
            text => Some(Role::Entry(text)),
        }
    }
}
