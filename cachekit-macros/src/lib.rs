//! The macros of cachekit. Use them through the `cachekit` crate, which documents them.
//!
//! An attribute goes through three steps: `parse`, `validate`, `expand`. What only types can
//! decide is left to the probes in `cachekit::__private`.

mod config;
mod expand;
mod key;
mod mention;
mod parse;
mod validate;

use proc_macro::TokenStream;

use parse::{Function, Options, Role};

// Documented on the re-exports, whose docs rustdoc puts before these lines.
/// The full reference is `docs/attributes.md` in cachekit's repository.
#[proc_macro_attribute]
pub fn cached(options: TokenStream, item: TokenStream) -> TokenStream {
    attribute(Role::Cached, options, item)
}

/// The full reference is `docs/attributes.md` in cachekit's repository.
#[proc_macro_attribute]
pub fn evicts(options: TokenStream, item: TokenStream) -> TokenStream {
    attribute(Role::Evicts, options, item)
}

/// The full reference is `docs/attributes.md` in cachekit's repository.
#[proc_macro_attribute]
pub fn puts(options: TokenStream, item: TokenStream) -> TokenStream {
    attribute(Role::Puts, options, item)
}

/// The full reference is `docs/attributes.md` in cachekit's repository.
#[proc_macro_attribute]
pub fn cache_config(options: TokenStream, item: TokenStream) -> TokenStream {
    config::expand(options.into(), item.into()).into()
}

/// The implementation of `cachekit::key!`, which passes its own path first.
#[doc(hidden)]
#[proc_macro]
pub fn key(input: TokenStream) -> TokenStream {
    syn::parse(input)
        .and_then(key::Call::expand)
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

fn attribute(role: Role, options: TokenStream, item: TokenStream) -> TokenStream {
    let expand = || {
        let Some(mut options) = Options::parse(role, options.into())? else {
            return Ok(item.clone());
        };
        let function = Function::parse(role, item.clone().into(), options.batch(role))?;
        validate::attribute(role, &mut options, &function)?;
        Ok(expand::attribute(role, &options, function).into())
    };
    // The function stays as it was, so that its callers add no errors to this one.
    expand().unwrap_or_else(|error: syn::Error| {
        TokenStream::from_iter([error.into_compile_error().into(), item])
    })
}

/// The candidate that `name` is most likely a misspelling of.
fn nearest<S: AsRef<str>>(name: &str, candidates: impl Iterator<Item = S>) -> Option<S> {
    candidates
        .map(|candidate| (strsim::osa_distance(name, candidate.as_ref()), candidate))
        .filter(|(distance, _)| *distance <= name.len().div_ceil(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}
