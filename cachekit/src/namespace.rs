//! The names of a cache's keys in its backend. These bytes are a stored format.

use std::collections::BTreeSet;

use bytes::{BufMut, Bytes, BytesMut};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::key::Key;
use crate::sources::Name;

/// No key's text starts with this, so it sets apart tags and the cache's own keys.
const HASH: &str = "#";
/// How the keys that `ping` tries begin, after the namespace.
pub(crate) const PING: &str = "##ping";

/// A backend key that needs no allocation unless it is long.
pub(crate) type InlineName = SmallVec<[u8; 64]>;

#[derive(Clone, Debug)]
pub(crate) struct Namespace {
    /// As the user gave it.
    pub label: Box<str>,
    prefix: Box<str>,
    /// The tag that every entry carries.
    pub stamp: Bytes,
    /// The record of the strict near caches' window.
    pub window: Bytes,
    /// The table of what strict near caches hold.
    pub holders: Bytes,
    pub ping: Bytes,
}

/// Every read copies these names, and threads would contend for a reference count. Each distinct
/// one is kept for the life of the process.
fn interned(name: String) -> Bytes {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let name = names.get(&*name).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    Bytes::from_static(name.as_bytes())
}

/// A backend key as the table of holders knows it.
pub(crate) fn hash_of(name: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(name)
}

pub(crate) fn tag_name(tag: &Key) -> Name {
    HASH.bytes().chain(tag.as_str().bytes()).collect()
}

/// Where the entry of one `variant` is kept while `key` itself holds something else. No key has two
/// `#` in a row.
pub(crate) fn sibling_name(key: &Key, variant: u64) -> Name {
    format!("{key}{HASH}{HASH}{variant:016x}").as_bytes().into()
}

/// The namespace that a backend key starts with, and the `:` after it.
pub(crate) fn prefix_of(name: &[u8]) -> Option<&[u8]> {
    Some(&name[..=name.iter().position(|byte| *byte == b':')?])
}

/// The name of the namespace's stamp, from what [`prefix_of`] gave.
pub(crate) fn stamp_after(prefix: &[u8]) -> Bytes {
    [prefix, HASH.as_bytes()].concat().into()
}

impl Namespace {
    pub fn new(label: &str) -> Self {
        let prefix = format!("{}:", crate::key::escape(label));
        Self {
            label: label.into(),
            stamp: interned(format!("{prefix}{HASH}")),
            window: interned(format!("{prefix}{HASH}{HASH}")),
            holders: interned(format!("{prefix}{HASH}{HASH}holds")),
            ping: format!("{prefix}{PING}").into(),
            prefix: prefix.into(),
        }
    }

    pub fn entry(&self, key: &Key) -> Bytes {
        // One allocation for the text and its reference count.
        Bytes::from_owner(self.inline_entry(key))
    }

    #[inline]
    pub fn inline_entry(&self, key: &Key) -> InlineName {
        let mut name = InlineName::from_slice(self.prefix.as_bytes());
        name.extend_from_slice(key.as_str().as_bytes());
        name
    }

    pub fn inline_tag(&self, tag: &str) -> InlineName {
        let mut name = InlineName::from_slice(&self.stamp);
        name.extend_from_slice(tag.as_bytes());
        name
    }

    /// The backend key for a key's text, or for `#` and a tag's. Many share `arena`'s allocation.
    pub fn name_in(&self, text: &[u8], arena: &mut BytesMut) -> Bytes {
        let len = self.prefix.len() + text.len();
        if arena.capacity() < len {
            *arena = BytesMut::with_capacity(len.max(1024));
        }
        arena.put_slice(self.prefix.as_bytes());
        arena.put_slice(text);
        arena.split().freeze()
    }

    pub fn tag(&self, tag: &str) -> Bytes {
        Bytes::copy_from_slice(&self.inline_tag(tag))
    }

    /// One of our names without the namespace: a key's text, or `#` and a tag's.
    pub fn text<'a>(&self, name: &'a [u8]) -> &'a str {
        let rest = name.strip_prefix(self.prefix.as_bytes());
        rest.and_then(|rest| str::from_utf8(rest).ok())
            .unwrap_or_default()
    }

    /// A tag's own text, from its name.
    pub fn tag_text<'a>(&self, name: &'a [u8]) -> &'a str {
        self.text(name).strip_prefix(HASH).unwrap_or_default()
    }
}
