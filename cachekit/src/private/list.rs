//! A batch's ids: taken from its argument, and handed back to its body in the same form.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;

use super::returns::Returns;

#[diagnostic::on_unimplemented(
    message = "a batch takes its ids as a `Vec` or a slice, not `{Self}`",
    label = "the body is called with a list of only the missing ids"
)]
pub trait Ids {
    type Id;
    /// A [`List`]. If there is no such type, the compiler says so once and not at each use of it.
    type List: Default;

    fn into_vec(self) -> Vec<Self::Id>;
}

pub struct Owned;
pub struct Slice;
pub struct Borrowed;

#[diagnostic::do_not_recommend]
impl<Id> Ids for Vec<Id> {
    type Id = Id;
    type List = List<Id, Owned>;

    fn into_vec(self) -> Self {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<Id: Clone> Ids for &[Id] {
    type Id = Id;
    type List = List<Id, Slice>;

    fn into_vec(self) -> Vec<Id> {
        self.to_vec()
    }
}

#[diagnostic::do_not_recommend]
impl<Id: Clone> Ids for &Vec<Id> {
    type Id = Id;
    type List = List<Id, Borrowed>;

    fn into_vec(self) -> Vec<Id> {
        self.clone()
    }
}

/// Remembers the form of a batch's argument.
pub struct List<Id, Form>(PhantomData<fn() -> (Id, Form)>);

pub fn list<L: Ids>(_: &L) -> L::List {
    L::List::default()
}

impl<Id, Form> Default for List<Id, Form> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

#[diagnostic::on_unimplemented(
    message = "a batch returns a `HashMap` or `BTreeMap` from `{Id}` to its values, not `{Self}`",
    note = "a `Result` of such a map works too"
)]
pub trait Map<Id> {
    type Returns<R>;

    fn returns<R>() -> Self::Returns<R>;
}

macro_rules! maps {
    ($($map:ident<Id, V $(, $hasher:ident)?>),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<Id, V $(, $hasher)?> Map<Id> for $map<Id, V $(, $hasher)?> {
            type Returns<R> = Returns<V, R>;

            fn returns<R>() -> Returns<V, R> {
                Returns::new()
            }
        }
    )*};
}

maps!(HashMap<Id, V, S>, BTreeMap<Id, V>);

/// Narrows a batch's value type from its map to the map's values.
pub fn rows<Id, M: Map<Id>, R>(_: PhantomData<Id>, _: Returns<M, R>) -> M::Returns<R> {
    M::returns()
}

impl<Id, Form> List<Id, Form> {
    pub fn id(&self) -> PhantomData<Id> {
        PhantomData
    }

    pub fn ids(&self, argument: impl Ids<Id = Id>) -> Vec<Id> {
        argument.into_vec()
    }
}

impl<Id> List<Id, Owned> {
    pub fn argument_for(self, missing: &mut Vec<Id>) -> Vec<Id> {
        std::mem::take(missing)
    }
}

impl<Id> List<Id, Slice> {
    pub fn argument_for(self, missing: &mut [Id]) -> &[Id] {
        missing
    }
}

impl<Id> List<Id, Borrowed> {
    pub fn argument_for(self, missing: &mut Vec<Id>) -> &Vec<Id> {
        missing
    }
}
