//! Compares payloads without knowing their type.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::wire::{Item, Reader, Rejected};
use super::{MAX_DEPTH, message_pack};

/// Whether two payloads hold the same data, in whatever order their collections were written.
///
/// A set and a list look alike in MessagePack, so a list that was only reordered is the same too.
pub(crate) fn same_payload(a: &[u8], b: &[u8]) -> bool {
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
