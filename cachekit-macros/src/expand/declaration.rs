//! Registers a function's templates for `cachekit::KeyCheck`.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::ext::IdentExt;

use super::Expansion;
use crate::mention::Mentions;
use crate::parse::{KeySpec, Role};

impl Expansion<'_> {
    pub(super) fn declaration(&self) -> TokenStream {
        let keys = self.patterns(&self.options.keys);
        let tags = self.patterns(&self.options.tags);
        if keys.is_empty() && tags.is_empty() {
            return TokenStream::new();
        }
        let private = self.private(Span::call_site());
        let role = match self.role {
            Role::Cached if self.options.each.is_some() => quote!(BatchReader),
            Role::Cached => quote!(Reader),
            _ => quote!(Writer),
        };
        let name = format!("::{}", self.function.signature.ident.unraw());
        quote! {
            #private::submit! {
                #private::Declaration {
                    role: #private::Role::#role,
                    function: ::core::concat!(::core::module_path!(), #name),
                    location: ::core::concat!(::core::file!(), ":", ::core::line!()),
                    keys: &[#(#keys),*],
                    tags: &[#(#tags),*],
                }
            }
        }
    }

    /// Each template's text, with `{#id}` for a placeholder that is known to be an integer.
    fn patterns(&self, keys: &[KeySpec]) -> Vec<String> {
        let mut patterns = Vec::new();
        for key in keys {
            for template in Mentions::of_keys([key]).templates {
                let mut text = template.literal.value();
                // Elsewhere the name may be another variable's.
                if matches!(key, KeySpec::Template(_)) && !self.varies(key) {
                    for argument in self.function.arguments.iter().filter(|a| a.is_integer()) {
                        let name = argument.name.unraw();
                        text = text.replace(&format!("{{{name}}}"), &format!("{{#{name}}}"));
                    }
                }
                patterns.push(text);
            }
        }
        patterns
    }
}
