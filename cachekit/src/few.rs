//! Lists that nearly always have one item.

use smallvec::SmallVec;

pub(crate) type Few<T> = SmallVec<[T; 1]>;

/// For so few items, `collect` costs several times as much.
#[inline]
pub(crate) fn few<T>(items: impl Iterator<Item = T>) -> Few<T> {
    let mut list = Few::new();
    for item in items {
        list.push(item);
    }
    list
}
