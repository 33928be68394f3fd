//! Registers templates for `cachekit::KeyCheck`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;
use syn::LitStr;

/// The fields of a `DeclaredTemplate`.
#[derive(Default)]
pub struct Declared {
    pub text: String,
    pub integers: Vec<String>,
    pub many_spellings: bool,
}

/// An item that registers these keys and tags, if there are any. `access` names an `Access`.
pub fn declare(
    private: &TokenStream,
    access: &str,
    function: &TokenStream,
    keys: &[Declared],
    tags: &[Declared],
) -> Option<TokenStream> {
    if keys.is_empty() && tags.is_empty() {
        return None;
    }
    let access = Ident::new(access, Span::call_site());
    let template = |declared: &Declared| {
        let Declared {
            text,
            integers,
            many_spellings,
        } = declared;
        quote!(#private::DeclaredTemplate { text: #text, integers: &[#(#integers),*], many_spellings: #many_spellings })
    };
    let (keys, tags) = (keys.iter().map(template), tags.iter().map(template));
    Some(quote! {
        #private::submit! {
            #private::Declaration {
                access: #private::Access::#access,
                function: #function,
                location: ::core::concat!(::core::file!(), ":", ::core::line!()),
                keys: &[#(#keys),*],
                tags: &[#(#tags),*],
            }
        }
    })
}

/// Registers the template of a `key!` that is the argument of `depends_on` or `depends_on_tag`.
pub fn declare_dependency(private: &TokenStream, template: &LitStr) -> Option<TokenStream> {
    let declared = [Declared {
        text: template.value(),
        ..Declared::default()
    }];
    let module = quote!(::core::module_path!());
    match called_function(&source_before(template)?)? {
        "depends_on" => declare(private, "Dependent", &module, &declared, &[]),
        "depends_on_tag" => declare(private, "Dependent", &module, &[], &declared),
        _ => None,
    }
}

/// A macro gets no tokens from around its call, and a helper function has no attribute that could
/// see them. So this reads the file. Without one, as in an editor, the key check misses the call.
fn source_before(literal: &LitStr) -> Option<String> {
    let span = literal.span().unwrap();
    let mut source = std::fs::read_to_string(span.local_file()?).ok()?;
    let earlier_lines = source
        .split_inclusive('\n')
        .take(span.line().checked_sub(1)?);
    let line_start: usize = earlier_lines.map(str::len).sum();
    let (column, _) = (source[line_start..].char_indices()).nth(span.column().checked_sub(1)?)?;
    source.truncate(line_start + column);
    Some(source)
}

/// The `name` in text that ends in `name(key!(`, with any path to the macro.
fn called_function(source: &str) -> Option<&str> {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let source = source.trim_end().strip_suffix(['(', '[', '{'])?;
    let source = source.trim_end().strip_suffix('!')?;
    let source = source.trim_end_matches(|c| is_in_name(c) || c == ':' || c == '$');
    let source = source.trim_end().strip_suffix('(')?;
    source.rsplit(|c| !is_in_name(c)).next()
}
