//! Estimates the memory of a decoded value, by decoding it again and noting the types involved.
//!
//! The payload alone does not tell: a `None` is one byte there, and as large as its `Some` in
//! memory.

use std::any::{TypeId, type_name};
use std::mem::{needs_drop, replace};

use super::decoder::{Layout, Meter};
use super::{Value, read};

/// The bytes that the `V` in `payload` takes in an `Arc`.
///
/// `None` if a part of it is built from another type, whose size says nothing of its own. serde
/// does that for `flatten`, for tagged and untagged enums, and for `from`.
pub(crate) fn decoded_size<V: Value>(payload: &[u8]) -> Option<usize> {
    let mut size = Size {
        bytes: Some(allocation(size_of::<V>() + ARC_COUNTS)),
        current: Type::of::<V>(),
        layout: Layout::Fixed,
        elements: 0,
    };
    if needs_drop::<V>() {
        read::<V, _>(payload, &mut size)?;
    }
    size.bytes
}

const ARC_COUNTS: usize = 2 * size_of::<usize>();
/// serde reserves no more than this for a list, which then grows by doubling.
const MOST_RESERVED: usize = 1 << 20;

struct Size {
    bytes: Option<usize>,
    /// The type that is being decoded, and how it asked to be.
    current: Type,
    layout: Layout,
    /// The summed sizes of the innermost open collection's elements.
    elements: usize,
}

#[derive(Clone, Copy)]
struct Type {
    id: TypeId,
    name: &'static str,
    size: usize,
    may_allocate: bool,
}

impl Type {
    fn of<T>() -> Self {
        Self {
            id: typeid::of::<T>(),
            name: type_name::<T>(),
            size: size_of::<T>(),
            may_allocate: needs_drop::<T>(),
        }
    }
}

impl Size {
    fn add(&mut self, more: usize) {
        self.bytes = self.bytes.map(|bytes| bytes.saturating_add(more));
    }

    /// serde does not announce a `Box` or an `Arc`. It shows only as a change of type between what
    /// was asked for and what its visitor makes.
    fn descend(&mut self, inner: Type, layout: Layout) {
        let outer = replace(&mut self.current, inner);
        let in_newtype = replace(&mut self.layout, layout) == Layout::Newtype;
        if layout == Layout::Buffered {
            self.bytes = None;
        }
        if outer.id == inner.id || !outer.may_allocate {
            return;
        }
        let is_pointer = outer.size <= size_of::<Box<str>>();
        if is_pointer {
            self.add(allocation(inner.size + ARC_COUNTS));
        }
        // `Arc<str>` and `Box<[T]>` are made from a `String` and a `Vec`.
        let is_slice = outer.name.contains("<str>") || outer.name.contains("<[");
        let only_wraps = outer.size == inner.size || (is_pointer && (is_slice || in_newtype));
        if !outer.name.contains(inner.name) && (layout == Layout::Any || !only_wraps) {
            self.bytes = None;
        }
    }
}

impl Meter for &mut Size {
    fn expect<T>(&mut self) {
        (self.current, self.layout) = (Type::of::<T>(), Layout::Fixed);
    }

    fn element<T>(&mut self) {
        self.expect::<T>();
        self.elements = self.elements.saturating_add(size_of::<T>());
    }

    fn visit<T>(&mut self, layout: Layout) {
        self.descend(Type::of::<T>(), layout);
    }

    fn text(&mut self, len: usize) {
        if self.current.may_allocate {
            self.add(allocation(len));
        }
    }

    type Open = (Option<&'static str>, usize);

    fn open(&mut self) -> Self::Open {
        let allocates = self.current.may_allocate && self.layout != Layout::Fixed;
        let container = allocates.then_some(self.current.name);
        (container, replace(&mut self.elements, 0))
    }

    fn close(&mut self, (container, outer_elements): Self::Open, len: usize, is_map: bool) {
        let elements = replace(&mut self.elements, outer_elements);
        if let Some((container, element)) = container.zip(elements.checked_div(len)) {
            self.add(collection(container, is_map, len, element));
        }
    }
}

/// What a collection of the type with this name allocates, its spare capacity included.
fn collection(name: &str, is_map: bool, len: usize, element: usize) -> usize {
    // A key and its value are padded when they lie together.
    let padded = element.next_multiple_of(element.next_power_of_two().min(16));
    let path = name.split('<').next().unwrap_or(name);
    let tree = || (len / 6 + 1).saturating_mul(allocation(11 * element + 32));
    match path.rsplit("::").next() {
        Some("Vec" | "VecDeque" | "BinaryHeap") if len * element <= MOST_RESERVED => {
            allocation(len * element)
        }
        Some("HashMap" | "HashSet") => {
            let buckets = (len + len / 7).next_power_of_two().max(4);
            allocation(buckets.saturating_mul(padded + 1) + 16)
        }
        Some("LinkedList") => len.saturating_mul(allocation(element + 16)),
        Some("BTreeSet") => tree(),
        _ if is_map => tree(),
        _ => allocation((2 * len).max(4).saturating_mul(element)),
    }
}

/// What an allocator takes for a block of this size.
fn allocation(size: usize) -> usize {
    match size {
        0 => 0,
        _ => (size.saturating_add(8 + 15) / 16 * 16).max(32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_numbers_weigh_what_they_take_in_memory() {
        let payload = rmp_serde::to_vec(&vec![1_u64; 1000]).unwrap();
        assert_eq!(decoded_size::<Vec<u64>>(&payload), Some(48 + 8016));
        assert_eq!(decoded_size::<Vec<u8>>(&payload), Some(48 + 1008));
    }

    #[test]
    fn the_types_that_rows_are_made_of_have_a_size() {
        #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        struct Name(Box<str>);
        type Row = (
            Name,
            Option<Box<[u8]>>,
            Option<serde_json::Value>,
            uuid::Uuid,
        );
        let json = serde_json::json!({"a": [1, "b"]});
        let row: Row = (
            Name("a".into()),
            Some([1].into()),
            Some(json),
            uuid::Uuid::nil(),
        );
        let payload = rmp_serde::to_vec(&row).unwrap();
        assert!(decoded_size::<Row>(&payload).is_some_and(|size| size < 2000));
    }
}
