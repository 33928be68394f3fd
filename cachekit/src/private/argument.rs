//! The probe that sorts an argument into a [class](super::class) by its type.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::Pin;

use serde::Serialize;

use super::class::{Data, Known, Suspect, Unordered, Work};
use super::scope::{Bare, Optional, Queued};
use crate::{Handle, Transactional, UnitOfWork};

// The four rungs for sqlx are filled in by `super::sqlx`.
ladder!(
    IsBareWork,
    IsWork,
    PointsToWork,
    PointsTwiceToWork,
    MayBeWork,
    MayPointToWork,
    IsHandle,
    IsConnection,
    PointsToConnection,
    IsExecutor,
    IsAcquire,
    IsBuiltIn,
    IsSerialize,
    IsOther
);

/// Starts the probe.
#[inline]
pub fn argument<T>(_: &T) -> IsBareWork<T> {
    IsBareWork(PhantomData)
}

/// Starts the probe for a type that is named like some driver's transaction.
#[inline]
pub fn suspect<T>(_: &T) -> IsBareWork<T, true> {
    IsBareWork(PhantomData)
}

macro_rules! bare_work {
    ($($work:ty),*) => {$(
        impl<'p, const NAMED: bool> IsBareWork<$work, NAMED> {
            #[inline]
            pub fn classify<'a>(&self, argument: &'a $work) -> Work<'a, Bare> {
                Work::new(Some(argument))
            }
        }
    )*};
}

bare_work!(UnitOfWork, &'p UnitOfWork, &'p mut UnitOfWork);

impl<T: Transactional, const NAMED: bool> IsWork<T, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Work<'a, Queued> {
        Work::new(Some(argument.unit_of_work()))
    }
}

impl<T: Deref<Target: Transactional>, const NAMED: bool> PointsToWork<T, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Work<'a, Queued> {
        Work::new(Some((**argument).unit_of_work()))
    }
}

impl<T: Deref<Target: Deref<Target: Transactional>>, const NAMED: bool>
    PointsTwiceToWork<T, NAMED>
{
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Work<'a, Queued> {
        Work::new(Some((***argument).unit_of_work()))
    }
}

impl<T: Transactional, const NAMED: bool> MayBeWork<Option<T>, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a Option<T>) -> Work<'a, Optional> {
        Work::new(argument.as_ref().map(T::unit_of_work))
    }
}

impl<T: Deref<Target: Transactional>, const NAMED: bool> MayPointToWork<Option<T>, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a Option<T>) -> Work<'a, Optional> {
        Work::new(argument.as_deref().map(Transactional::unit_of_work))
    }
}

impl<T: Handle, const NAMED: bool> IsHandle<T, NAMED> {
    #[inline]
    pub fn classify(&self, _: &T) -> Known {
        Known
    }
}

macro_rules! mutable {
    ($($pointer:ty),*) => {$(
        impl<'p, T: ?Sized, const NAMED: bool> IsBuiltIn<$pointer, NAMED> {
            #[inline]
            pub fn classify<'a>(&self, argument: &'a $pointer) -> Suspect<'a, $pointer, T> {
                Suspect::new(argument)
            }
        }
    )*};
}

mutable!(&'p mut T, Option<&'p mut T>, Pin<&'p mut T>);

macro_rules! unordered {
    ($($set:ty),*) => {$(
        impl<'p, T, S, const NAMED: bool> IsBuiltIn<$set, NAMED> {
            #[inline]
            pub fn classify(&self, _: &$set) -> Unordered<$set> {
                Unordered::new()
            }
        }
    )*};
}

unordered!(HashSet<T, S>, &'p HashSet<T, S>);

// A bank's `Transaction` is data, whatever its name.
impl<T: Serialize> IsSerialize<T, true> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Data<'a, T> {
        Data(argument)
    }
}

impl<T> IsOther<T, true> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Suspect<'a, T, T> {
        Suspect::new(argument)
    }
}

impl<T> IsOther<T, false> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Data<'a, T> {
        Data(argument)
    }
}
