//! A batch's ids: taken from its argument, and handed back to its body in the same form.

use std::marker::PhantomData;

use super::shape::Shape;
use crate::ReturnedRows;

#[diagnostic::on_unimplemented(
    message = "a batch takes its ids as a `Vec` or a slice, not `{Self}`",
    label = "the body is called with a list of only the missing ids"
)]
pub trait Ids {
    type Id;
    /// [`Owned`], [`Slice`] or [`Borrowed`].
    type Form;

    fn into_vec(self) -> Vec<Self::Id>;
}

pub struct Owned;
pub struct Slice;
pub struct Borrowed;

#[diagnostic::do_not_recommend]
impl<Id> Ids for Vec<Id> {
    type Id = Id;
    type Form = Owned;

    fn into_vec(self) -> Self {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<Id: Clone> Ids for &[Id] {
    type Id = Id;
    type Form = Slice;

    fn into_vec(self) -> Vec<Id> {
        self.to_vec()
    }
}

#[diagnostic::do_not_recommend]
impl<Id: Clone> Ids for &Vec<Id> {
    type Id = Id;
    type Form = Borrowed;

    fn into_vec(self) -> Vec<Id> {
        self.clone()
    }
}

/// Remembers the form of a batch's argument.
pub struct List<Id, Form>(PhantomData<fn() -> (Id, Form)>);

pub fn list<L: Ids>(_: &L) -> List<L::Id, L::Form> {
    List(PhantomData)
}

impl<Id, Form> List<Id, Form> {
    pub fn returning<R: ReturnedRows<Id, V>, V>(&self) -> Shape<V, R> {
        Shape::new()
    }

    pub fn ids(&self, argument: impl Ids<Id = Id>) -> Vec<Id> {
        argument.into_vec()
    }
}

impl<Id> List<Id, Owned> {
    pub fn lend(self, missing: &mut Vec<Id>) -> Vec<Id> {
        std::mem::take(missing)
    }
}

impl<Id> List<Id, Slice> {
    pub fn lend(self, missing: &mut [Id]) -> &[Id] {
        missing
    }
}

impl<Id> List<Id, Borrowed> {
    pub fn lend(self, missing: &mut Vec<Id>) -> &Vec<Id> {
        missing
    }
}
