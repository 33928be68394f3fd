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

pub(crate) use compare::same_payload;
use decoder::Decoder;
use encoder::Encoder;
pub(crate) use shape::fingerprint;
pub(crate) use weigh::decoded_size;

/// A type that can be cached. Every type that meets the bounds implements it.
///
/// ```
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Product {
///     name: String,
/// }
///
/// fn cacheable<V: cachekit::Value>() {}
/// cacheable::<Vec<Product>>();
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached",
    label = "a cached value is `Serialize + DeserializeOwned + Clone + Send + Sync + 'static`",
    note = "add `#[derive(Clone, serde::Serialize, serde::Deserialize)]`, and return owned data"
)]
pub trait Value: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<V: Serialize + DeserializeOwned + Clone + Send + Sync + 'static> Value for V {}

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
    #[error("it would come back different, as with a `#[serde(skip)]` field")]
    Altered,
}

/// Appends `value` to `out`, if it would come back as it went in. Otherwise leaves `out` as it was.
pub(crate) fn encode<V: Value>(
    value: &V,
    eq: Option<fn(&V, &V) -> bool>,
    limit: usize,
    out: &mut Vec<u8>,
) -> Result<(), Unstorable> {
    let start = out.len();
    let mut attempt = |readable| {
        let outcome = write(value, readable, limit, out).and_then(|()| {
            let copy = decode(&out[start..]).ok_or(Unstorable::Undecodable)?;
            match eq {
                // A value that holds a NaN does not even equal itself.
                Some(eq) if !eq(value, &copy) && eq(value, value) => Err(Unstorable::Altered),
                _ => Ok(()),
            }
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
pub(crate) fn decode<V: Value>(payload: &[u8]) -> Option<V> {
    let (readable, bytes) = match payload {
        [READABLE, rest @ ..] => (true, rest),
        _ => (false, payload),
    };
    unless_it_panics(|| {
        let mut decoder = Decoder::new(bytes, readable);
        let value = V::deserialize(&mut decoder).ok()?;
        let trusted = decoder.is_at_end()
            && (!decoder.met_hidden_shape() || writes_the_same(&value, readable, payload));
        trusted.then_some(value)
    })
    .flatten()
}

/// A payload as plain MessagePack.
pub(crate) fn message_pack(payload: &[u8]) -> &[u8] {
    payload.strip_prefix(&[READABLE]).unwrap_or(payload)
}

/// The check for types whose field names the fingerprint cannot see: if a field was added, removed
/// or renamed since `payload` was written, the value encodes differently.
fn writes_the_same<V: Value>(value: &V, readable: bool, payload: &[u8]) -> bool {
    let mut again = Vec::with_capacity(payload.len());
    write(value, readable, payload.len(), &mut again).is_ok() && same_payload(&again, payload)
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

/// A hand-written `Serialize` or `Deserialize` may panic, and the cache must fail no call.
fn unless_it_panics<T>(run: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(run)).ok()
}
