//! Values without their types, so that the read and write paths are compiled only once.

use std::any::{Any, TypeId, type_name};
use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::key::Key;
use crate::once_map::OnceMap;
use crate::value::{self, Unstorable, Value};
use crate::version::Version;

pub(crate) type Erased = dyn Any + Send + Sync;

/// A decoded value. `None` is a row that does not exist.
pub(crate) type Cached = Option<Arc<Erased>>;

#[inline]
pub(crate) fn unerase<V: Value>(cached: Cached) -> Option<V> {
    cached?.downcast().ok().map(Arc::unwrap_or_clone)
}

pub(crate) fn erase<V: Value>(value: Option<&V>) -> Option<&Erased> {
    value.map(|value| value as &Erased)
}

/// A row as the near cache holds it.
pub(crate) enum Kept {
    Decoded(Cached),
    /// A value whose decoded size cannot be known. It is decoded for each hit.
    Encoded(Box<[u8]>, fn(&[u8]) -> Cached),
}

impl Kept {
    #[inline]
    pub fn row(&self) -> Option<Cow<'_, Cached>> {
        Some(match self {
            Self::Decoded(row) => Cow::Borrowed(row),
            Self::Encoded(payload, decode) => Cow::Owned(Some(decode(payload)?)),
        })
    }
}

/// A value's type, and the user's closures over it.
pub(crate) trait ValueType: Send + Sync {
    fn id(&self) -> TypeId;
    fn name(&self) -> &'static str;
    fn fingerprint(&self) -> u64;
    fn decode(&self, payload: &[u8]) -> Cached;
    fn encode(&self, value: &Erased, limit: usize, out: &mut Vec<u8>) -> Result<(), Unstorable>;
    fn share(&self, value: &Erased) -> Cached;
    /// What to keep of a row that was just decoded from `payload`, and its size in bytes.
    fn keep(&self, row: &Cached, payload: &[u8]) -> (Kept, usize);
    fn is_same(&self, stored: &Erased, other: &Erased, limit: usize) -> bool;
    fn version(&self, value: &Erased) -> Option<Version>;
    fn ttl(&self, value: &Erased) -> Option<Duration>;
    fn is_unwanted(&self, value: &Erased) -> bool;
    fn has_tags(&self) -> bool;
    fn tags(&self, value: &Erased) -> Vec<Key>;
}

type Hook<V, T> = Option<Box<dyn Fn(&V) -> T + Send + Sync>>;

/// The user's closures over a value.
pub(crate) struct Hooks<V> {
    pub version: Hook<V, Version>,
    pub ttl: Hook<V, Duration>,
    pub unless: Hook<V, bool>,
    pub tags: Hook<V, Vec<Key>>,
}

impl<V> Default for Hooks<V> {
    fn default() -> Self {
        Self {
            version: None,
            ttl: None,
            unless: None,
            tags: None,
        }
    }
}

impl<V: Value> ValueType for Hooks<V> {
    fn id(&self) -> TypeId {
        TypeId::of::<V>()
    }

    fn name(&self) -> &'static str {
        type_name::<V>()
    }

    fn fingerprint(&self) -> u64 {
        cached_fingerprint(self.id(), value::fingerprint::<V>)
    }

    fn decode(&self, payload: &[u8]) -> Cached {
        Some(Arc::new(value::decode::<V>(payload)?))
    }

    fn encode(&self, value: &Erased, limit: usize, out: &mut Vec<u8>) -> Result<(), Unstorable> {
        let value = value
            .downcast_ref::<V>()
            .ok_or(Unstorable::Unserializable)?;
        value::encode(value, limit, out)
    }

    fn share(&self, value: &Erased) -> Cached {
        Some(Arc::new(value.downcast_ref::<V>()?.clone()))
    }

    fn keep(&self, row: &Cached, payload: &[u8]) -> (Kept, usize) {
        let size = row
            .as_ref()
            .map_or(Some(0), |_| value::decoded_size::<V>(payload));
        let decode = |payload: &[u8]| Some(Arc::new(value::decode_again::<V>(payload)?) as _);
        match size {
            Some(size) => (Kept::Decoded(row.clone()), size),
            None => (Kept::Encoded(payload.into(), decode), payload.len()),
        }
    }

    fn is_same(&self, stored: &Erased, other: &Erased, limit: usize) -> bool {
        let values = stored.downcast_ref().zip(other.downcast_ref());
        values.is_some_and(|(stored, other)| value::is_same::<V>(stored, other, limit))
    }

    fn version(&self, value: &Erased) -> Option<Version> {
        Some(self.version.as_ref()?(value.downcast_ref()?))
    }

    fn ttl(&self, value: &Erased) -> Option<Duration> {
        Some(self.ttl.as_ref()?(value.downcast_ref()?))
    }

    fn is_unwanted(&self, value: &Erased) -> bool {
        let unless = self.unless.as_ref().zip(value.downcast_ref());
        unless.is_some_and(|(unless, value)| unless(value))
    }

    fn has_tags(&self) -> bool {
        self.tags.is_some()
    }

    fn tags(&self, value: &Erased) -> Vec<Key> {
        let tags = self.tags.as_ref().zip(value.downcast_ref());
        tags.map_or_else(Vec::new, |(tags, value)| tags(value))
    }
}

fn cached_fingerprint(id: TypeId, probe: fn() -> u64) -> u64 {
    static FINGERPRINTS: OnceMap<TypeId, u64> = OnceMap::new();
    *FINGERPRINTS.get_or_insert_with(id, probe)
}
