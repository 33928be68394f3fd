//! Cached values as bytes: MessagePack with named fields, and a fingerprint of the type's shape.
//!
//! The bytes are those of `rmp_serde::to_vec_named`. The serde layer is our own because that one
//! bounds neither the nesting of enums nor any nesting on the way in, and loses `Some(None)`.

mod compare;
mod decoder;
mod encoder;
mod shape;
#[cfg(test)]
mod tests;
mod weigh;
mod wire;

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use compare::is_same;
use compare::{check_copy, same_payload};
use decoder::{Decoder, Meter};
use encoder::Encoder;
pub(crate) use shape::fingerprint;
pub(crate) use weigh::decoded_size;

/// A type that can be cached. Every type that meets the bounds implements it.
///
/// A value is stored only if it equals its own decoded copy, so `PartialEq` should compare every
/// field that a caller can see.
///
/// ```
/// #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
/// struct Product {
///     name: String,
/// }
///
/// fn cacheable<V: cachekit::Value>() {}
/// cacheable::<Vec<Product>>();
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached",
    label = "a cached value is `Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static`",
    note = "add `#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]`, and return owned data",
    note = "`PartialEq` is how cachekit checks that a value comes back from the cache unchanged"
)]
pub trait Value: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<V: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static> Value for V {}

/// Each struct, collection, variant with data, newtype and `Some` is one level.
const MAX_DEPTH: usize = 256;

/// Precedes a payload in serde's human-readable form. MessagePack never uses this byte.
const READABLE: u8 = 0xC1;

/// Why a value is not stored. It never holds any part of the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unstorable {
    #[error("it is larger than the limit of {0} bytes; see `CacheBuilder::max_value_size`")]
    TooLarge(usize),
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("it holds a `Some` of nothing, such as `Some(None)`, which would come back as `None`")]
    SomeOfNothing,
    #[error("its `Serialize` failed")]
    Unserializable,
    #[error("its `Deserialize` does not read back what its `Serialize` wrote")]
    Undecodable,
    #[error(
        "it would come back different; look for `#[serde(skip)]`, `skip_serializing`, or a `serialize_with` that loses data"
    )]
    Altered,
    #[error(
        "it does not equal itself, so its copy cannot be checked; look for a NaN, and use `None` in its place or a `PartialEq` that compares `to_bits()`"
    )]
    UnequalToItself,
}

/// Appends `value` to `out`, if it would come back as it went in. Otherwise leaves `out` as it was.
pub(crate) fn encode<V: Value>(
    value: &V,
    limit: usize,
    out: &mut Vec<u8>,
) -> Result<(), Unstorable> {
    let start = out.len();
    let mut attempt = |readable| {
        let outcome = write(value, readable, limit, out).and_then(|()| {
            let copy = decode(&out[start..]).ok_or(Unstorable::Undecodable)?;
            unless_it_panics(|| check_copy(value, &copy)).unwrap_or(Err(Unstorable::Altered))
        });
        outcome.inspect_err(|_| out.truncate(start))
    };
    match attempt(false) {
        // Inside `flatten` and tagged enums, serde reads types such as `IpAddr` in their
        // human-readable form whatever the format says.
        Err(Unstorable::Undecodable) => attempt(true),
        outcome => outcome,
    }
}

/// Reads a payload. Whatever is not exactly one `V` is `None`.
#[inline]
pub(crate) fn decode<V: Value>(payload: &[u8]) -> Option<V> {
    let (value, has_hidden_shape) = read(payload, ())?;
    (!has_hidden_shape || writes_the_same(&value, payload)).then_some(value)
}

/// Reads a payload that [`decode`] has already accepted as a `V`.
pub(crate) fn decode_again<V: Value>(payload: &[u8]) -> Option<V> {
    read(payload, ()).map(|(value, _)| value)
}

/// The value, and whether the fingerprint misses a part of its shape.
#[inline]
fn read<V: Value, M: Meter>(payload: &[u8], meter: M) -> Option<(V, bool)> {
    unless_it_panics(|| {
        let mut decoder = Decoder::new(message_pack(payload), is_readable(payload), meter);
        let value = V::deserialize(&mut decoder).ok()?;
        decoder
            .is_at_end()
            .then(|| (value, decoder.met_hidden_shape()))
    })?
}

fn is_readable(payload: &[u8]) -> bool {
    payload.first() == Some(&READABLE)
}

/// A payload as plain MessagePack.
pub(crate) fn message_pack(payload: &[u8]) -> &[u8] {
    payload.strip_prefix(&[READABLE]).unwrap_or(payload)
}

/// The check for types whose field names the fingerprint cannot see: if a field was added, removed
/// or renamed since `payload` was written, the value encodes differently.
fn writes_the_same<V: Value>(value: &V, payload: &[u8]) -> bool {
    let mut again = Vec::with_capacity(payload.len());
    write(value, is_readable(payload), payload.len(), &mut again).is_ok()
        && same_payload(&again, payload)
}

fn write<V: Value>(
    value: &V,
    readable: bool,
    limit: usize,
    out: &mut Vec<u8>,
) -> Result<(), Unstorable> {
    unless_it_panics(|| Encoder::write(value, readable, limit, out))
        .unwrap_or(Err(Unstorable::Unserializable))
}

/// A hand-written `Serialize`, `Deserialize` or `PartialEq` may panic, and the cache must fail no call.
#[inline]
fn unless_it_panics<T>(run: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(run)).ok()
}
