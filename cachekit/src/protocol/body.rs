//! The body of a stored value. This is a stored format: docs/formats.md describes it.

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes};

use super::step::{Millis, Token};
use crate::sources::Dependency;

const ABSENT: u8 = 1;
const VERSIONED: u8 = 2;
const LZ4: u8 = 4;
const TAGGED: u8 = 8;
/// It has a variant or dependencies. 0.1.0 knows no such flag, and so reads a miss.
const EXTENDED: u8 = 16;
/// A writer stored it, with no dependencies. 0.1.0 reads a miss here too.
const UNLOADED: u8 = 32;

/// The flags of one dependency.
const NAMED: u8 = 1;
const LARGE: u8 = 2;

const HEAD_LEN: usize = 26;
const FRESH_FOR_LEN: usize = 5;

/// What a reader needs in order to judge a value without decoding it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Head {
    /// How long after its writing the value is a hit.
    pub fresh_for: Millis,
    /// The value type's fingerprint, with the `schema`.
    pub shape: u64,
    pub variant: Variant,
    pub stamps: Digest,
    pub instance: u32,
    /// The value is a missing row.
    pub absent: bool,
    /// The record's version is the value's own.
    pub versioned: bool,
    /// No load made it, and nothing shows what it was built from.
    pub is_unloaded: bool,
}

/// What tells apart readers of one key and one shape. A reader accepts any entry's part where its
/// own is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// Identifies the database behind the function's pool.
    pub database: u64,
    /// Identifies `Self` and the type parameters.
    pub owner: u64,
}

impl Variant {
    /// That of a reader with no pool and no type parameters.
    pub const ANY: Self = Self {
        database: 0,
        owner: 0,
    };

    pub(crate) fn accepts(self, stored: Self) -> bool {
        [0, stored.database].contains(&self.database) && [0, stored.owner].contains(&self.owner)
    }
}

/// Sums up the stamps of an entry's namespace and tags, and the eras of their servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Digest(u64);

impl Digest {
    /// The part that the entry's own server contributes.
    pub fn of_era(era: u64) -> Self {
        Self(era)
    }

    /// The part that one tag contributes.
    pub fn of_stamp(token: Token, era: u64) -> Self {
        let words = [token.nonce, token.minted, era].map(u64::to_be_bytes);
        Self(xxhash_rust::xxh3::xxh3_64(words.as_flattened()))
    }

    /// The part that a sibling has from the generation of its key.
    pub fn of_generation(generation: u64) -> Self {
        Self(generation)
    }

    /// A sum, so that the order of the tags does not matter.
    pub fn and(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

/// A body, read in place.
#[derive(Debug)]
pub(crate) struct Body<'a> {
    pub head: Head,
    tags: &'a [u8],
    dependencies: &'a [u8],
    payload: &'a [u8],
    compressed: bool,
}

impl<'a> Body<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        if bytes.len() < HEAD_LEN {
            return None;
        }
        let fresh_for = u64::from(bytes.get_u8()) << 32 | u64::from(bytes.get_u32());
        let shape = bytes.get_u64();
        let stamps = Digest(bytes.get_u64());
        let instance = bytes.get_u32();
        let flags = bytes.get_u8();
        if flags & !(ABSENT | VERSIONED | LZ4 | TAGGED | EXTENDED | UNLOADED) != 0 {
            return None;
        }
        let tags = if flags & TAGGED == 0 {
            &[]
        } else {
            get_section(&mut bytes)?
        };
        let (mut variant, mut dependencies) = (Variant::ANY, &[][..]);
        if flags & EXTENDED != 0 {
            (variant.database, variant.owner) =
                (bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?);
            dependencies = get_section(&mut bytes)?;
            let mut rest = dependencies;
            while !rest.is_empty() {
                get_dependency(&mut rest)?;
            }
        }
        Some(Self {
            head: Head {
                fresh_for,
                shape,
                variant,
                stamps,
                instance,
                absent: flags & ABSENT != 0,
                versioned: flags & VERSIONED != 0,
                is_unloaded: flags & UNLOADED != 0,
            },
            tags,
            dependencies,
            payload: bytes,
            compressed: flags & LZ4 != 0,
        })
    }

    /// The names of the entry's tags. They are stored for operators: readers go by the digest.
    pub fn tags(&self) -> impl Iterator<Item = &'a [u8]> {
        self.tags
            .split(|&byte| byte == b'\n')
            .filter(|tag| !tag.is_empty())
    }

    pub fn dependencies(&self) -> impl Iterator<Item = Dependency> + use<'a> {
        let mut rest = self.dependencies;
        std::iter::from_fn(move || {
            let (flags, name, generation) = get_dependency(&mut rest)?;
            Some(Dependency {
                name: name.into(),
                generation: Some(generation),
                is_named: flags & NAMED != 0,
                is_large: flags & LARGE != 0,
            })
        })
    }

    /// The MessagePack, unless it is damaged or longer than `limit`.
    pub fn payload(&self, limit: usize) -> Option<Cow<'a, [u8]>> {
        if !self.compressed {
            return (self.payload.len() <= limit).then_some(Cow::Borrowed(self.payload));
        }
        let (len, block) = lz4_flex::block::uncompressed_size(self.payload).ok()?;
        if len > limit {
            return None;
        }
        lz4_flex::block::decompress(block, len).ok().map(Cow::Owned)
    }
}

/// A length, and that many bytes.
fn get_section<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bytes.try_get_u32().ok()?;
    bytes.split_off(..len as usize)
}

fn get_dependency<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8], u64)> {
    let (flags, len) = (bytes.try_get_u8().ok()?, bytes.try_get_u8().ok()?);
    let name = bytes.split_off(..usize::from(len))?;
    Some((flags, name, bytes.try_get_u64().ok()?))
}

/// A body being written: all but the payload is in place.
pub(crate) struct BodyWriter {
    pub bytes: Vec<u8>,
    payload_at: usize,
}

impl BodyWriter {
    pub fn new<'t>(
        head: Head,
        tags: impl Iterator<Item = &'t str>,
        dependencies: &[Dependency],
    ) -> Self {
        let mut bytes = Vec::with_capacity(512);
        bytes.put_uint(head.fresh_for, FRESH_FOR_LEN);
        bytes.put_u64(head.shape);
        bytes.put_u64(head.stamps.0);
        bytes.put_u32(head.instance);
        let tags: String = tags.flat_map(|tag| [tag, "\n"]).collect();
        let is_extended = head.variant != Variant::ANY || !dependencies.is_empty();
        let flag = |on: bool, bit: u8| if on { bit } else { 0 };
        bytes.put_u8(
            flag(head.absent, ABSENT)
                | flag(head.versioned, VERSIONED)
                | flag(!tags.is_empty(), TAGGED)
                | flag(head.is_unloaded, UNLOADED)
                | flag(is_extended, EXTENDED),
        );
        if !tags.is_empty() {
            bytes.put_u32(tags.len() as u32);
            bytes.put_slice(tags.as_bytes());
        }
        if is_extended {
            bytes.put_u64(head.variant.database);
            bytes.put_u64(head.variant.owner);
            bytes.put_u32(dependencies.iter().map(|d| 10 + d.name.len() as u32).sum());
            for dependency in dependencies {
                bytes.put_u8(flag(dependency.is_named, NAMED) | flag(dependency.is_large, LARGE));
                bytes.put_u8(dependency.name.len() as u8);
                bytes.put_slice(&dependency.name);
                bytes.put_u64(dependency.generation.unwrap_or_default());
            }
        }
        let payload_at = bytes.len();
        Self { bytes, payload_at }
    }

    /// Compresses a payload longer than `compress_above`, if that makes it shorter.
    pub fn finish(mut self, compress_above: usize) -> Bytes {
        let payload = &self.bytes[self.payload_at..];
        if payload.len() > compress_above {
            let compressed = lz4_flex::block::compress_prepend_size(payload);
            if compressed.len() < payload.len() {
                self.bytes.truncate(self.payload_at);
                self.bytes.put_slice(&compressed);
                self.bytes[HEAD_LEN - 1] |= LZ4;
            }
        }
        self.bytes.into()
    }
}
