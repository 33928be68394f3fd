//! The macros of cachekit. Use them through the `cachekit` crate, which documents them.

mod key;

use proc_macro::TokenStream;

/// The implementation of `cachekit::key!`, which passes its own path first.
#[doc(hidden)]
#[proc_macro]
pub fn key(input: TokenStream) -> TokenStream {
    syn::parse(input)
        .and_then(key::Call::expand)
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}
