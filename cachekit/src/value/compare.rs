//! Compares values, also where `==` cannot because of a NaN.

use std::any::type_name;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::wire::{Item, Reader, Rejected};
use super::{MAX_DEPTH, Unstorable, Value, message_pack, write};

/// Whether `copy`, which was decoded from `value`'s payload, can be served in its place.
pub(super) fn check_copy<V: Value>(value: &V, copy: &V) -> Result<(), Unstorable> {
    if value == copy {
        Ok(())
    } else if equals_itself(value) {
        Err(Unstorable::Altered)
    } else if is_lossless(type_name::<V>()) {
        Ok(())
    } else {
        // The NaN makes `==` false whatever else differs, and serde does not show a skipped field.
        Err(Unstorable::UnequalToItself)
    }
}

/// Whether two values are equal or, if `stored` holds a NaN, have the same payload.
pub(crate) fn is_same<V: Value>(stored: &V, other: &V, limit: usize) -> bool {
    let payload = |value| {
        let mut out = Vec::new();
        write::<V>(value, false, limit, &mut out).ok().map(|()| out)
    };
    if equals_itself(stored) {
        return stored == other;
    }
    (payload(stored).zip(payload(other))).is_some_and(|(a, b)| same_payload(&a, &b))
}

#[expect(clippy::eq_op, reason = "false for a value that holds a NaN")]
fn equals_itself<V: PartialEq>(value: &V) -> bool {
    value == value
}

/// Whether a type is made only of primitives and of standard containers, which serde writes whole.
fn is_lossless(type_name: &str) -> bool {
    #[rustfmt::skip]
    const CONTAINERS: &[&str] = &[
        "Arc", "BTreeMap", "BTreeSet", "Box", "HashMap", "HashSet", "Option", "Result", "String", "Vec", "VecDeque",
    ];
    let mut paths = type_name.split(|c| "<>()[],; ".contains(c));
    paths.all(
        |path| match path.split_once("::").zip(path.rsplit_once("::")) {
            Some(((krate, _), (_, name))) => {
                matches!(krate, "core" | "alloc" | "std") && CONTAINERS.contains(&name)
            }
            None => true,
        },
    )
}

/// Whether two payloads hold the same data, in whatever order their collections were written.
///
/// A set and a list look alike in MessagePack, so a list that was only reordered is the same too.
pub(super) fn same_payload(a: &[u8], b: &[u8]) -> bool {
    a == b || (a.len() == b.len() && digest(a).is_some_and(|a| Some(a) == digest(b)))
}

fn digest(payload: &[u8]) -> Option<u64> {
    let mut reader = Reader::new(message_pack(payload));
    let digest = digest_item(&mut reader, MAX_DEPTH).ok()?;
    reader.rest.is_empty().then_some(digest)
}

fn digest_item(reader: &mut Reader<'_>, levels_left: usize) -> Result<u64, Rejected> {
    let before = reader.rest;
    let item = reader.item()?;
    let head = xxh3_64(&before[..before.len() - reader.rest.len()]);
    let (entries, items_per_entry) = match item {
        Item::Array(len) => (len, 1),
        Item::Map(len) => (len, 2),
        _ => return Ok(head),
    };
    let mut sum = 0u64;
    for _ in 0..entries {
        let mut entry = 0;
        for _ in 0..items_per_entry {
            let levels_left = levels_left.checked_sub(1).ok_or(Rejected)?;
            entry = xxh3_64_with_seed(&digest_item(reader, levels_left)?.to_le_bytes(), entry);
        }
        sum = sum.wrapping_add(entry);
    }
    Ok(xxh3_64_with_seed(&sum.to_le_bytes(), head))
}
