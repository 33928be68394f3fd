//! Asks the compiler what the function returns, so that aliases work.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Ident, Type};

use super::{Expansion, at, local};

/// `ty` with `stand_in` for each `impl Trait`, which a body cannot name. `None` if it has none.
fn without_opaques(ty: &Type, stand_in: TokenStream) -> Option<Type> {
    struct Replace(TokenStream, bool);

    impl VisitMut for Replace {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            if matches!(ty, Type::ImplTrait(_) | Type::Never(_)) {
                *ty = Type::Verbatim(self.0.clone());
                self.1 = true;
            } else {
                visit_mut::visit_type_mut(self, ty);
            }
        }
    }

    let (mut ty, mut replace) = (ty.clone(), Replace(stand_in, false));
    replace.visit_type_mut(&mut ty);
    replace.1.then_some(ty)
}

impl Expansion<'_> {
    /// Where errors about the returned value go.
    pub(super) fn output_span(&self) -> Span {
        let output = self.function.output.as_ref();
        at(output.map_or_else(Span::call_site, Spanned::span))
    }

    /// The variable that holds the `Returns` for the return type.
    pub(super) fn returns(&self) -> Ident {
        local("returns", self.output_span())
    }

    /// The return type as a body can write it.
    fn output(&self) -> TokenStream {
        match &self.function.output {
            Some(output) => match without_opaques(output, quote!(_)) {
                Some(inferred) => quote!(#inferred),
                None => quote!(#output),
            },
            None => quote!(_),
        }
    }

    /// The return type with `()` for what it hides, if it hides anything.
    pub(super) fn opaque_as_unit(&self) -> Option<TokenStream> {
        match &self.function.output {
            Some(output) => {
                without_opaques(output, quote!(())).map(|opaque_as_unit| quote!(#opaque_as_unit))
            }
            None => Some(quote!(())),
        }
    }

    /// An expression for the `Returns`.
    pub(super) fn probe_output(&self) -> TokenStream {
        let (span, output) = (self.output_span(), self.output());
        let private = self.private(span);
        match self.opaque_as_unit() {
            None => quote_spanned!(span=> #private::returns::<#output>().found()),
            Some(opaque_as_unit) => {
                quote_spanned!(span=> #private::returns::<#opaque_as_unit>().inferred().returning(#private::None::<#output>))
            }
        }
    }

    /// A statement that binds [`returns`](Self::returns) to `probe`, if its value can be cached.
    pub(super) fn bind_cacheable(&self, probe: &TokenStream) -> TokenStream {
        let (span, returns) = (self.output_span(), self.returns());
        let private = self.private(span);
        quote_spanned!(span=> let #returns = #private::cacheable(#probe.if_value());)
    }

    /// A `return` that never runs. Coming first, it gives an async block the function's return
    /// type, so that `?` and coercions work there as they did in the function.
    pub(super) fn return_hint(&self) -> TokenStream {
        let (span, output) = (self.output_span(), self.output());
        let (private, never) = (self.private(span), local("never", span));
        quote_spanned! {span=>
            if let #private::Some(#never) = #private::None::<#output> {
                return #never;
            }
        }
    }
}
