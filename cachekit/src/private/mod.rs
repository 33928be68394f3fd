//! What the macros expand to. Not public API: it changes with `cachekit-macros`.
//!
//! A macro sees names, not types, so it asks the compiler through *probes*. A probe is a ladder of
//! empty types, each of which derefs to the next. A method call takes the first rung whose `impl`
//! fits the type in question, and costs nothing at run time.

/// Declares rungs that each deref to the next.
macro_rules! ladder {
    ($last:ident) => {
        pub struct $last<T, const NAMED: bool = false>(::std::marker::PhantomData<fn() -> T>);
    };
    ($rung:ident, $next:ident $(, $rest:ident)*) => {
        ladder!($rung);
        ladder!($next $(, $rest)*);

        impl<T, const NAMED: bool> ::std::ops::Deref for $rung<T, NAMED> {
            type Target = $next<T, NAMED>;

            #[inline]
            fn deref(&self) -> &Self::Target {
                &$next(::std::marker::PhantomData)
            }
        }
    };
}

/// Implements bounds that carry an error message, without the compiler listing these types in it.
macro_rules! holds_for {
    ($($bound:ident: $($state:ty),*;)*) => {$($(
        #[diagnostic::do_not_recommend]
        impl $bound for $state {}
    )*)*};
}

mod argument;
mod class;
mod default_key;
mod list;
mod scope;
mod shape;
#[cfg(feature = "__sqlx")]
mod sqlx;

pub use std::ops::ControlFlow::{Break, Continue};
pub use std::option::Option::{None, Some};
pub use std::time::Duration;

pub use argument::{argument, suspect};
pub use cachekit_macros::key;
pub use default_key::{Path, default_key};
pub use inventory::submit;
pub use list::{list, rows};
pub use scope::{AUTOCOMMIT, UNSTATED};
pub use shape::{cacheable, returns};

pub use crate::check::{Declaration, Role};
pub use crate::key::KeyBuilder;
pub use crate::{Cache, Eviction};

/// Negates `when = …` without parentheses, which would trip the user's lints.
#[inline]
pub fn fails(condition: bool) -> bool {
    !condition
}
