//! What an attribute tells `cachekit::KeyCheck` about its templates.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::Ident;
use syn::ext::IdentExt;

use super::Expansion;
use crate::declare::{Declared, declare};
use crate::mention::Mentions;
use crate::names::same;
use crate::parse::{Attr, KeySpec};

/// Endings of the names of types whose equal values serialize differently: `1.5` and `1.50`, or one
/// instant in two time zones.
const MANY_SPELLINGS: &[&str] = &["Decimal", "FixedOffset", "OffsetDateTime", "Zoned"];

impl Expansion<'_> {
    pub(super) fn declaration(&self) -> TokenStream {
        let (keys, tags) = (&self.options.keys, &self.options.tags);
        let access = match self.attr {
            Attr::Cached if self.options.each.is_some() => "BatchReader",
            Attr::Cached => "Reader",
            _ => "Writer",
        };
        let (dependencies, tags): (Vec<_>, Vec<_>) =
            (tags.iter()).partition(|tag| self.attr == Attr::Cached && tag.is_from_result());
        let (private, path) = (self.private(Span::call_site()), self.path());
        let [keys, tags, dependencies] =
            [keys.iter().collect(), tags, dependencies].map(|keys| self.declared_templates(keys));
        let own = declare(&private, access, &path, &keys, &tags);
        let dependent = declare(&private, "Dependent", &path, &[], &dependencies);
        quote!(#own #dependent)
    }

    fn declared_templates(&self, keys: Vec<&KeySpec>) -> Vec<Declared> {
        let mut declared = Vec::new();
        for key in keys {
            // In other keys, a placeholder may name another variable than the argument.
            let is_plain = matches!(key, KeySpec::Template(_)) && !self.varies(key);
            let arguments = self.function.arguments.iter();
            let integers = arguments.filter(|argument| is_plain && argument.is_integer());
            let integers: Vec<_> = integers.map(|a| a.name.unraw().to_string()).collect();
            let mentions = Mentions::of_keys([key]);
            let many_spellings = mentions
                .placeholders
                .iter()
                .any(|p| self.has_many_spellings(p));
            declared.extend(mentions.templates.iter().map(|template| Declared {
                text: template.literal.value(),
                integers: integers.clone(),
                many_spellings,
            }));
        }
        declared
    }

    fn has_many_spellings(&self, placeholder: &Ident) -> bool {
        let is_item = self
            .options
            .item_variables()
            .iter()
            .any(|item| same(item, placeholder));
        let name = match &self.options.each {
            Some(each) if is_item => each.argument(),
            _ => Some(placeholder),
        };
        let argument = name.and_then(|name| self.function.argument(name));
        argument.is_some_and(|argument| self.type_name_ends_with(argument, MANY_SPELLINGS))
    }
}
