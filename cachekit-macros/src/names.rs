//! Comparing names.

use syn::Ident;
use syn::ext::IdentExt;

/// Whether two names are spelled alike, `r#` aside.
pub fn same(one: &Ident, other: &Ident) -> bool {
    one.unraw() == other.unraw()
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<S: AsRef<str>>(name: &str, candidates: impl Iterator<Item = S>) -> Option<S> {
    candidates
        .map(|candidate| (strsim::osa_distance(name, candidate.as_ref()), candidate))
        .filter(|(distance, _)| *distance <= name.len().div_ceil(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}
