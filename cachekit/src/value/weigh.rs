//! Estimates the memory of a decoded value from its payload.
//!
//! The payload's length will not do: a list of small numbers grows eightfold when decoded.

use super::message_pack;
use super::wire::{Item, Reader};

const SCALAR: usize = 8;
/// A `String` or collection itself, and its allocation's header.
const CONTAINER: usize = 32;

/// Errs on the high side, since a field's name looks like a map's key and is counted as one.
pub(crate) fn decoded_size(payload: &[u8]) -> usize {
    let mut reader = Reader::new(message_pack(payload));
    let size = |item| match item {
        Item::Text(bytes) | Item::Binary(bytes) => CONTAINER + bytes.len(),
        Item::Array(_) | Item::Map(_) => CONTAINER,
        _ => SCALAR,
    };
    std::iter::from_fn(|| reader.item().ok()).map(size).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_numbers_weigh_what_they_take_in_memory() {
        let payload = rmp_serde::to_vec(&vec![1_u64; 1000]).unwrap();
        assert_eq!(decoded_size(&payload), CONTAINER + 8000);
    }
}
