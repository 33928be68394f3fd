//! What a closure over a function's result may return: one key or many.

use crate::Key;

#[diagnostic::on_unimplemented(
    message = "a closure over the result returns a `Key` or an iterator of them, not `{Self}`",
    label = "make each key with `key!`, as in `|ids| ids.iter().map(|id| key!(\"product:{{id}}\"))`"
)]
pub trait Keys {
    fn into_vec(self) -> Vec<Key>;
}

#[diagnostic::do_not_recommend]
impl Keys for Key {
    fn into_vec(self) -> Vec<Key> {
        vec![self]
    }
}

#[diagnostic::do_not_recommend]
impl<I: IntoIterator<Item = Key>> Keys for I {
    fn into_vec(self) -> Vec<Key> {
        self.into_iter().collect()
    }
}

/// Collects the keys inside the user's closure, whose own return type cannot borrow the result.
/// `body` is a closure so that `return` and `?` keep their meaning.
pub fn keys<K: Keys>(body: impl FnOnce() -> K) -> Vec<Key> {
    body().into_vec()
}
