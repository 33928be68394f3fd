//! `#[cached]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::Ident;
use syn::spanned::Spanned;

use super::arguments::{Check, caller_tx};
use super::{Expansion, at, call, local};
use crate::mention::Mentions;
use crate::names::same;
use crate::parse::{Each, KeySpec, Period};

impl Expansion<'_> {
    pub(super) fn reader(&self) -> TokenStream {
        let here = Span::call_site();
        let (entry, bypass, caller_tx) =
            (local("entry", here), local("bypass", here), caller_tx(here));
        let classify = self.classify_for_reader();
        let unwanted = self.options.when.as_ref().map(|when| {
            let private = self.private(here);
            quote_spanned!(at(when.span())=> || #private::fails(#when))
        });
        let each = self.options.each.as_ref();
        let (outside, prepare, load) = match each.zip(self.options.batch(self.attr)) {
            Some((each, ids)) => self.batch(each, ids),
            None => (
                self.bind_cacheable(&self.probe_output()),
                self.single(),
                self.body(),
            ),
        };
        let span = self.output_span();
        let outlives_call = self.options.outlives_call().is_some();
        let load = if outlives_call {
            self.owning_body()
        } else {
            load
        };
        let load = match &self.options.stale_if_error {
            None if outlives_call => quote_spanned!(span=> .or_load_in_background(#load)),
            None => quote_spanned!(span=> .or_load(#load)),
            Some(period) => {
                let (returns, span) = (self.returns(), at(period.span()));
                let returns = Ident::new(&returns.to_string(), span);
                let (period, private) = (self.period(period), self.private(span));
                let period = quote_spanned!(span=> #returns.on_error(#period));
                let timeout = self.options.soft_timeout.as_ref();
                let timeout = timeout.map_or(quote!(#private::Duration::MAX), |it| self.period(it));
                match outlives_call {
                    true => {
                        quote_spanned!(span=> .or_load_with_soft_timeout(#timeout, #period, #load))
                    }
                    false => quote_spanned!(span=> .or_load_fail_safe(#period, #load)),
                }
            }
        };
        let (snapshot, output) = (local("snapshot", here), self.finish(quote!(#entry #load)));

        let check_refresh = self.check_refresh_after();

        // The block ends every borrow of the arguments before the body takes them.
        quote! {
            #check_refresh
            #outside
            let #entry = {
                #classify
                let (#bypass, #snapshot) = #caller_tx.reads();
                let #bypass = #bypass #unwanted;
                #prepare
            };
            #output
        }
    }

    /// Has the runtime, which knows the default `ttl`, check `refresh_after` at compile time.
    fn check_refresh_after(&self) -> Option<TokenStream> {
        let (Some(after @ Period::Millis(_, span)), None) =
            (&self.options.refresh_after, &self.options.ttl)
        else {
            return None;
        };
        let (private, after) = (self.private(*span), self.period(after));
        Some(quote_spanned!(at(*span)=> const _: () = #private::check_refresh_after(#after);))
    }

    /// Returns a near hit at once, and only then spends anything on settings.
    fn single(&self) -> TokenStream {
        let (options, span) = (self.options, self.output_span());
        let (private, returns) = (self.private(span), self.returns());
        let [key, hit, entry, bypass] =
            ["key", "hit", "entry", "bypass"].map(|name| local(name, span));
        let built = match options.keys.first() {
            Some(key) => self.key(key),
            None => quote!(#key.finish("")),
        };
        let schema = options
            .schema
            .as_ref()
            .map_or(quote!(0), |schema| quote!(#schema));
        let near = options
            .near
            .as_ref()
            .map_or(quote!(true), |near| quote!(#near));
        let tags = self.tags_from_arguments().map(|tag| self.key(tag));
        let names_dependencies = self.tags_from_arguments().count() < options.tags.len()
            || self.body_names_dependencies();
        let variant = self.variant();
        let read = quote_spanned! {span=>
            #private::Read { key: &#built, tags: &[#(#tags),*], names_dependencies: #names_dependencies, schema: #schema, near: #near, variant: #variant, bypass: #bypass }
        };
        let begin = match options.cache {
            Some(_) => {
                let cache = self.cache();
                quote_spanned!(span=> #returns.begin(#cache, #read))
            }
            None => quote_spanned!(span=> #returns.begin_installed(#read)),
        };
        let settings = self.reader_settings();
        quote! {
            match #begin {
                #private::Break(#hit) => return #hit,
                #private::Continue(#entry) => #entry #settings,
            }
        }
    }

    /// Statements for before the entries, an expression for them, and the closure that loads.
    fn batch(&self, each: &Each, ids: &Ident) -> (TokenStream, TokenStream, TokenStream) {
        let (options, span) = (self.options, self.output_span());
        let (private, returns, map) = (self.private(span), self.returns(), self.probe_output());
        let [list, missing, bypass] =
            ["list", "missing", "bypass"].map(|name| local(name, ids.span()));
        let mut outside = {
            let private = self.private(ids.span());
            quote_spanned!(list.span()=> let #list = &#ids; let #list = #private::list(#list);)
        };
        outside.extend(quote_spanned!(span=> let #returns = #map;));
        outside.extend(
            self.bind_cacheable(&quote_spanned!(span=> #private::rows(#list.id(), #returns))),
        );

        let (cache, id, parts) = (self.cache(), &each.pattern, options.item_variables());
        let keys = options.keys.iter().map(|key| self.key(key));
        let tags = self
            .tags_from_arguments()
            .map(|tag| match (self.varies(tag), self.key(tag)) {
                // The key uses every part of the id, so none is reported as unused here.
                (true, tag) => call("tag_each", &quote!(|#id| { #(let _ = #parts;)* #tag })),
                (false, tag) => call("tag", &tag),
            });
        let schema = options.schema.as_ref().map(|schema| call("schema", schema));
        let near = options.near.as_ref().map(|near| call("near", near));
        let settings = self.reader_settings();
        let variant = self.variant();
        let prepare = quote_spanned! {span=>
            #returns.entries(#cache, #list.ids(#ids), |#id| #(#keys)*)
                .variant(#variant).bypass(#bypass) #schema #near #settings #(#tags)*
        };

        let variable = self.function.ids_pattern.as_ref();
        let variable = variable.map_or(quote!(#ids), |variable| quote!(#variable));
        let body = self.async_block(quote! {
            #[allow(clippy::shadow_unrelated, reason = "the missing ids replace all of them")]
            let #variable = #list.argument_for(&mut #missing);
        });
        let load = quote!(move |mut #missing| #body);
        (outside, prepare, load)
    }

    fn tags_from_arguments(&self) -> impl Iterator<Item = &KeySpec> {
        self.options.tags.iter().filter(|tag| !tag.is_from_result())
    }

    fn reader_settings(&self) -> TokenStream {
        let mut calls = self.entry_settings();
        calls.extend(call("snapshot", &local("snapshot", Span::call_site())));
        let from_result = self.options.tags.iter().filter(|tag| tag.is_from_result());
        calls.extend(from_result.map(|tag| call("tags_from", &self.key(tag))));
        calls.extend(
            self.body_names_dependencies()
                .then(|| quote!(.names_dependencies())),
        );
        calls
    }

    fn body_names_dependencies(&self) -> bool {
        let mentions = Mentions::of(&self.function.body.block);
        (mentions.names()).any(|name| name == "depends_on" || name == "depends_on_tag")
    }

    fn classify_for_reader(&self) -> TokenStream {
        let options = self.options;
        let keyed = Mentions::of_keys(&options.keys);
        let ids = options.batch(self.attr);
        let key = local("key", Span::call_site());
        let classify = self.classify(|argument| {
            let name = &self.function.argument(&argument.name)?.name;
            let needs_probe = |method| Check {
                passes_data: false,
                ..Check::new(method)
            };
            Some(if ids == Some(name) {
                return None;
            } else if argument.is_receiver() || options.skip.iter().any(|skip| same(skip, name)) {
                Check::new("in_reader")
            } else if options.keys.is_empty() {
                Check {
                    extra: quote!(, &mut #key),
                    ..needs_probe("in_default_key")
                }
            } else if !keyed.has_whole(name) {
                needs_probe("outside_key")
            } else if keyed.placeholders.iter().any(|p| same(p, name)) {
                Check::new("in_key")
            } else {
                Check::new("in_reader")
            })
        });
        let default_key = options.keys.is_empty().then(|| {
            let private = self.private(Span::call_site());
            let path = self.path();
            quote!(let mut #key = #private::default_key(const { #private::Path::new(#path) }, || ());)
        });
        quote!(#default_key #classify)
    }
}
