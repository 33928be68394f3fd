//! `#[cache_config]`: hands its options to the attributes inside its block.
//!
//! `#[cached(own)]` becomes `#[cached([defaults] own)]`, and expands by itself afterwards.

use proc_macro2::{Delimiter, Group, Ident, Span, TokenStream, TokenTree};
use quote::quote;
use syn::Error;

use crate::parse::{Attr, Options, Settings};
use crate::validate;

pub fn expand(defaults: TokenStream, item: TokenStream) -> TokenStream {
    let checked = Settings::parse(Attr::Config, defaults.clone())
        .and_then(Options::new)
        .and_then(|options| validate::without_function(&options).map(|()| options));
    let mut block = Block {
        has_key: checked
            .as_ref()
            .is_ok_and(|options| !options.keys.is_empty()),
        defaults: checked.is_ok().then_some(defaults),
        errors: checked.err().into_iter().collect(),
        key_users: [None, None],
        unnamed_key_user: None,
        attributes: 0,
    };
    let mut tokens: Vec<_> = item.into_iter().collect();
    if let Some(TokenTree::Group(members)) = tokens.last_mut() {
        *members = block.rewrite(members, Block::members);
    }
    if block.attributes == 0 && block.errors.is_empty() {
        let message = "`#[cache_config]` configures nothing here: put it on an `impl` block whose methods have `#[cached]`, `#[evicts]` or `#[puts]`";
        block.errors.push(Error::new(Span::call_site(), message));
    }
    let errors = block.errors.iter().map(Error::to_compile_error);
    quote!(#(#errors)* #(#tokens)*)
}

struct Block {
    /// `None` if they are in error.
    defaults: Option<TokenStream>,
    has_key: bool,
    /// The single-key reader and the batch reader that inherit the key.
    key_users: [Option<Ident>; 2],
    /// A reader that inherits the key and whose name is still to come: its place in `key_users`.
    unnamed_key_user: Option<usize>,
    attributes: usize,
    errors: Vec<Error>,
}

impl Block {
    fn rewrite(&mut self, group: &Group, edit: fn(&mut Self, &mut Vec<TokenTree>)) -> Group {
        let mut tokens = group.stream().into_iter().collect();
        edit(self, &mut tokens);
        let mut rewritten = Group::new(group.delimiter(), tokens.into_iter().collect());
        rewritten.set_span(group.span());
        rewritten
    }

    #[expect(clippy::ptr_arg, reason = "`rewrite` takes edits that may add tokens")]
    fn members(&mut self, tokens: &mut Vec<TokenTree>) {
        for place in 0..tokens.len() {
            let previous = place.checked_sub(1).map(|previous| &tokens[previous]);
            tokens[place] = match (previous, &tokens[place]) {
                (Some(TokenTree::Punct(hash)), TokenTree::Group(attribute))
                    if hash.as_char() == '#' =>
                {
                    self.rewrite(attribute, Self::attribute).into()
                }
                (_, TokenTree::Group(fragment)) if fragment.delimiter() == Delimiter::None => {
                    self.rewrite(fragment, Self::members).into()
                }
                (Some(TokenTree::Ident(keyword)), TokenTree::Ident(name)) if keyword == "fn" => {
                    self.function(name);
                    continue;
                }
                _ => continue,
            };
        }
    }

    /// Edits what is between `#[` and `]`, or the list of attributes in a `cfg_attr`.
    fn attribute(&mut self, tokens: &mut Vec<TokenTree>) {
        for place in (0..tokens.len()).rev() {
            let TokenTree::Ident(name) = &tokens[place] else {
                continue;
            };
            let attr = Attr::ON_FUNCTIONS
                .into_iter()
                .find(|attr| name == attr.name());
            match (attr, tokens.get(place + 1)) {
                (None, Some(TokenTree::Group(list))) if name == "cfg_attr" => {
                    tokens[place + 1] = self.rewrite(list, Self::attribute).into();
                }
                (Some(attr), Some(TokenTree::Group(own))) => {
                    tokens[place + 1] = self.options(attr, own.stream(), own.span());
                }
                (Some(attr), None) => {
                    tokens.push(self.options(attr, TokenStream::new(), name.span()))
                }
                (Some(attr), Some(TokenTree::Punct(comma))) if comma.as_char() == ',' => {
                    tokens.insert(
                        place + 1,
                        self.options(attr, TokenStream::new(), name.span()),
                    );
                }
                _ => {}
            }
        }
    }

    fn options(&mut self, attr: Attr, own: TokenStream, span: Span) -> TokenTree {
        self.attributes += 1;
        // The attribute reports its own errors when it expands.
        if attr == Attr::Cached
            && self.has_key
            && let Ok(settings) = Settings::parse(attr, own.clone())
            && !settings.has("key")
        {
            self.unnamed_key_user = Some(usize::from(settings.has("for")));
        }
        let options = match &self.defaults {
            Some(defaults) => quote!([#defaults] #own),
            None => quote!(!),
        };
        let mut group = Group::new(Delimiter::Parenthesis, options);
        group.set_span(span);
        group.into()
    }

    fn function(&mut self, name: &Ident) {
        let Some(kind) = self.unnamed_key_user.take() else {
            return;
        };
        // One name twice is one method under two `cfg`s.
        let first = self.key_users[kind].get_or_insert_with(|| name.clone());
        if first != name {
            let message = format!(
                "`{first}` already caches under the key of `#[cache_config]`, so the two would return each other's values: give `{name}` its own `key`"
            );
            self.errors.push(Error::new(name.span(), message));
        }
    }
}
