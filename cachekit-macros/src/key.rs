//! Key templates as code, and `key!`.

use cachekit_syntax::Template;
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Ident, LitStr, Member, Result, Token};

use crate::declare::declare_dependency;
use crate::names::same;

/// A template literal whose placeholders are Rust places.
#[derive(Clone)]
pub struct KeyTemplate {
    pub literal: LitStr,
    pub slots: Vec<(String, Place)>,
    tail: String,
}

/// A variable, or a path of fields from one: `req.user.id`.
#[derive(Clone)]
pub struct Place {
    pub root: Ident,
    pub fields: Vec<Member>,
}

impl KeyTemplate {
    pub fn new(literal: LitStr) -> Result<Self> {
        let span = literal.span();
        let template =
            Template::parse(&literal.value()).map_err(|error| Error::new(span, error))?;
        let slots = template
            .slots
            .into_iter()
            .map(|slot| match Place::new(&slot.name, span) {
                Some(place) => Ok((slot.before, place)),
                None => Err(Error::new(
                    span,
                    format!(
                        "`{{{}}}` names no variable: write one like `{{id}}`",
                        slot.name
                    ),
                )),
            })
            .collect::<Result<_>>()?;
        Ok(Self {
            literal,
            slots,
            tail: template.tail,
        })
    }

    /// `"a:{b}:c"` becomes `KeyBuilder::new("a:{b}:c").slot("a:", &b).finish(":c")`.
    pub fn expand(&self, private: &TokenStream) -> TokenStream {
        let Self { literal, tail, .. } = self;
        let slots = self
            .slots
            .iter()
            .map(|(before, place)| quote_spanned!(literal.span()=> .slot(#before, &#place)));
        // As the macro's own token, or clippy takes it for a forgotten `format!`.
        let label = LitStr::new(&literal.value(), Span::mixed_site());
        quote!(#private::KeyBuilder::new(#label) #(#slots)* .finish(#tail))
    }
}

impl Place {
    /// The span gives the names the hygiene of the template that they are written in.
    fn new(path: &str, span: Span) -> Option<Self> {
        let mut names = path.split('.');
        let root = match names.next()? {
            "self" => Ident::new("self", span),
            name => identifier(name, span)?,
        };
        let fields = names
            .map(|name| match name.parse() {
                Ok(index) => Some(Member::Unnamed(syn::Index { index, span })),
                Err(_) => identifier(name, span).map(Member::Named),
            })
            .collect::<Option<_>>()?;
        Some(Self { root, fields })
    }
}

/// Accepts `type` for `r#type`, as `format!` does.
fn identifier(name: &str, span: Span) -> Option<Ident> {
    let name = name.strip_prefix("r#").unwrap_or(name);
    if matches!(name, "_" | "self" | "Self" | "super" | "crate")
        || name.starts_with(|c: char| c.is_numeric())
        || (!name.is_ascii() && syn::parse_str::<Ident>(name).is_err())
    {
        return None;
    }
    Some(Ident::new_raw(name, span))
}

impl ToTokens for Place {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { root, fields } = self;
        tokens.extend(quote_spanned!(root.span()=> #root #(.#fields)*));
    }
}

/// The input of `key!`: `$crate, "template", name = value, …`.
pub struct Call {
    krate: TokenTree,
    template: KeyTemplate,
    values: Vec<(Ident, Expr)>,
}

impl Parse for Call {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let krate = input.parse()?;
        input.parse::<Token![,]>()?;
        let literal = input.parse().map_err(|error| {
            Error::new(
                error.span(),
                "expected a template, such as \"product:{id}\"",
            )
        })?;
        let template = KeyTemplate::new(literal)?;
        let mut values = Vec::new();
        while !input.is_empty() {
            input.parse::<Token![,]>()?;
            if input.is_empty() {
                break;
            }
            if !input.peek2(Token![=]) {
                return Err(input.error("name this value after its placeholder: `id = …`"));
            }
            let name = Ident::parse_any(input)?;
            input.parse::<Token![=]>()?;
            values.push((name, input.parse()?));
        }
        Ok(Self {
            krate,
            template,
            values,
        })
    }
}

impl Call {
    pub fn expand(mut self) -> Result<TokenStream> {
        let mut bindings = Vec::new();
        for (index, (name, value)) in self.values.iter().enumerate() {
            // Hygienic, so that one value's name does not shadow a variable in the next value.
            let span = Span::mixed_site().located_at(name.span());
            let local = Ident::new(&format!("__cachekit_value{index}"), span);
            let mut used = false;
            for (_, place) in &mut self.template.slots {
                if same(&place.root, name) {
                    place.root = local.clone();
                    used = true;
                }
            }
            if !used {
                let message =
                    format!("the template has no `{{{name}}}`: add it, or remove this value");
                return Err(Error::new(name.span(), message));
            }
            bindings.push(quote!(let #local = &(#value);));
        }
        let krate = self.krate;
        let private = quote!(#krate::__private);
        let declaration = declare_dependency(&private, &self.template.literal);
        let key = self.template.expand(&private);
        Ok(quote!({ #declaration #(#bindings)* #key }))
    }
}
