//! Which names a piece of code uses, as far as its tokens tell.

use proc_macro2::{Spacing, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Generics, Ident, LitStr, WherePredicate};

use crate::key::KeyTemplate;
use crate::names::same;
use crate::parse::{Function, KeySpec};

/// The names and key templates in some code.
#[derive(Default)]
pub struct Mentions {
    /// Each name, and whether it stands whole rather than before a field or a method.
    names: Vec<(Ident, bool)>,
    pub templates: Vec<KeyTemplate>,
    /// The variables that are written into a key whole, by a placeholder of their own name.
    pub placeholders: Vec<Ident>,
}

impl Mentions {
    pub fn of(code: &impl ToTokens) -> Self {
        let mut mentions = Self::default();
        mentions.scan(code.to_token_stream());
        mentions
    }

    pub fn of_keys<'a>(keys: impl IntoIterator<Item = &'a KeySpec>) -> Self {
        let mut mentions = Self::default();
        for key in keys {
            match key {
                KeySpec::Template(template) | KeySpec::FromResult(_, Some(template)) => {
                    mentions.add_template(template.clone(), &[]);
                }
                _ => mentions.scan(key.to_token_stream()),
            }
        }
        mentions
    }

    /// What `ty` names, together with the bounds of the type parameters among that.
    pub fn of_type(ty: &impl ToTokens, generics: &Generics) -> Self {
        let inline = generics
            .type_params()
            .map(|p| (p.ident.to_token_stream(), &p.bounds));
        let clauses = generics.where_clause.iter().flat_map(|w| &w.predicates);
        let clauses = clauses.filter_map(|predicate| match predicate {
            WherePredicate::Type(p) => Some((p.bounded_ty.to_token_stream(), &p.bounds)),
            _ => None,
        });
        let mut bounded: Vec<_> = inline.chain(clauses).collect();
        let mut mentions = Self::of(ty);
        while let Some(place) = bounded.iter().position(|(subject, _)| {
            let subject = Self::of(subject);
            generics
                .type_params()
                .any(|p| subject.has(&p.ident) && mentions.has(&p.ident))
        }) {
            mentions.scan(bounded.swap_remove(place).1.to_token_stream());
        }
        mentions
    }

    pub fn names(&self) -> impl Iterator<Item = &Ident> {
        self.names.iter().map(|(name, _)| name)
    }

    pub fn has(&self, name: &Ident) -> bool {
        self.names().any(|used| same(used, name))
    }

    pub fn has_an_argument_of(&self, function: &Function) -> bool {
        self.names().any(|name| function.argument(name).is_some())
    }

    pub fn has_whole(&self, name: &Ident) -> bool {
        let mut names = self.names.iter();
        names.any(|(used, is_whole)| *is_whole && same(used, name))
    }

    fn add_template(&mut self, template: KeyTemplate, given: &[Ident]) {
        for (_, place) in &template.slots {
            if !given.iter().any(|name| same(name, &place.root)) {
                let is_whole = place.fields.is_empty();
                self.names.push((place.root.clone(), is_whole));
                self.placeholders
                    .extend(is_whole.then(|| place.root.clone()));
            }
        }
        self.templates.push(template);
    }

    fn scan(&mut self, code: TokenStream) {
        let tokens: Vec<_> = code.into_iter().collect();
        for (place, token) in tokens.iter().enumerate() {
            let before = &tokens[..place];
            match token {
                TokenTree::Ident(name) if !is_alone(before.last(), '.') => {
                    let next = tokens.get(place + 1);
                    if !is_alone(next, '=') {
                        self.names.push((name.clone(), !is_alone(next, '.')));
                    }
                }
                TokenTree::Group(group) => {
                    if let [.., TokenTree::Ident(name), TokenTree::Punct(bang)] = before
                        && name == "key"
                        && bang.as_char() == '!'
                    {
                        self.scan_key_macro(group.stream());
                    }
                    self.scan(group.stream());
                }
                _ => {}
            }
        }
    }

    fn scan_key_macro(&mut self, input: TokenStream) {
        let tokens: Vec<_> = input.into_iter().collect();
        let literal = syn::parse2::<LitStr>(tokens.iter().take(1).cloned().collect());
        // `key!` reports its own errors.
        let Ok(template) = literal.and_then(KeyTemplate::new) else {
            return;
        };
        let given: Vec<_> = (tokens.windows(2))
            .filter_map(|pair| match &pair[0] {
                TokenTree::Ident(name) if is_alone(pair.get(1), '=') => Some(name.clone()),
                _ => None,
            })
            .collect();
        self.add_template(template, &given);
    }
}

fn is_alone(token: Option<&TokenTree>, c: char) -> bool {
    matches!(token, Some(TokenTree::Punct(p)) if p.as_char() == c && p.spacing() == Spacing::Alone)
}
