//! The key of a function that gives none: its path, then its arguments.

use cachekit_syntax::is_plain;

use super::KeyBuilder;

/// A function's module and name, such as `shop::prices::find`.
#[derive(Clone, Copy)]
pub struct Path {
    text: &'static str,
    is_plain: bool,
}

impl Path {
    pub const fn new(text: &'static str) -> Self {
        let mut rest = text.as_bytes();
        while let [byte, after @ ..] = rest
            && (is_plain(*byte) || *byte == b':')
        {
            rest = after;
        }
        let is_plain = rest.is_empty();
        Self { text, is_plain }
    }
}

/// Starts the key, given a closure from inside the function.
///
/// A module can hold many functions of one name: in `impl` blocks, inside other functions, or as
/// instances of a generic one. The name of the closure's type tells those apart.
#[inline]
pub fn default_key<Closure>(path: Path, _: Closure) -> KeyBuilder {
    const CLOSURE: &str = "::{{closure}}";
    let full_name = std::any::type_name::<Closure>();
    let mut key = KeyBuilder::new(path.text);
    key.literal(if path.is_plain { path.text } else { "fn" });
    let is_the_only_one = (full_name.strip_prefix(path.text))
        .is_some_and(|rest| rest.starts_with(CLOSURE) && rest.len() % CLOSURE.len() == 0);
    if !(path.is_plain && is_the_only_one) {
        key.slot("::", full_name.trim_end_matches(CLOSURE));
    }
    key
}
