//! The probe that sorts an argument into a [class](super::class) by its type.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::Pin;

use serde::Serialize;

use super::caller_tx::{Optional, Queued, WorkOnly};
use super::class::{Data, FollowedTx, PossibleTx, Unordered, Unrestricted};
use crate::{Handle, Transactional, UnitOfWork};

// The four steps for sqlx are filled in by `super::sqlx`.
probe_steps!(
    IsUnitOfWork,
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
pub fn argument<T>(_: &T) -> IsUnitOfWork<T> {
    IsUnitOfWork(PhantomData)
}

/// Starts the probe for a type that is named like some driver's transaction.
#[inline]
pub fn argument_named_like_tx<T>(_: &T) -> IsUnitOfWork<T, true> {
    IsUnitOfWork(PhantomData)
}

macro_rules! unit_of_work {
    ($($work:ty),*) => {$(
        impl<'p, const NAMED: bool> IsUnitOfWork<$work, NAMED> {
            #[inline]
            pub fn classify<'a>(&self, argument: &'a $work) -> FollowedTx<'a, WorkOnly> {
                FollowedTx::new(Some(argument))
            }
        }
    )*};
}

unit_of_work!(UnitOfWork, &'p UnitOfWork, &'p mut UnitOfWork);

impl<T: Transactional, const NAMED: bool> IsWork<T, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> FollowedTx<'a, Queued> {
        FollowedTx::new(Some(argument.unit_of_work()))
    }
}

impl<T: Deref<Target: Transactional>, const NAMED: bool> PointsToWork<T, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> FollowedTx<'a, Queued> {
        FollowedTx::new(Some((**argument).unit_of_work()))
    }
}

impl<T: Deref<Target: Deref<Target: Transactional>>, const NAMED: bool>
    PointsTwiceToWork<T, NAMED>
{
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> FollowedTx<'a, Queued> {
        FollowedTx::new(Some((***argument).unit_of_work()))
    }
}

impl<T: Transactional, const NAMED: bool> MayBeWork<Option<T>, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a Option<T>) -> FollowedTx<'a, Optional> {
        FollowedTx::new(argument.as_ref().map(T::unit_of_work))
    }
}

impl<T: Deref<Target: Transactional>, const NAMED: bool> MayPointToWork<Option<T>, NAMED> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a Option<T>) -> FollowedTx<'a, Optional> {
        FollowedTx::new(argument.as_deref().map(Transactional::unit_of_work))
    }
}

impl<T: Handle, const NAMED: bool> IsHandle<T, NAMED> {
    #[inline]
    pub fn classify(&self, _: &T) -> Unrestricted {
        Unrestricted
    }
}

macro_rules! mutable {
    ($($pointer:ty),*) => {$(
        impl<'p, T: ?Sized, const NAMED: bool> IsBuiltIn<$pointer, NAMED> {
            #[inline]
            pub fn classify<'a>(&self, argument: &'a $pointer) -> PossibleTx<'a, $pointer, T> {
                PossibleTx::new(argument)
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

// A type that serializes is data, even if it is named `Transaction`.
impl<T: Serialize> IsSerialize<T, true> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Data<'a, T> {
        Data(argument)
    }
}

impl<T> IsOther<T, true> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> PossibleTx<'a, T, T> {
        PossibleTx::new(argument)
    }
}

impl<T> IsOther<T, false> {
    #[inline]
    pub fn classify<'a>(&self, argument: &'a T) -> Data<'a, T> {
        Data(argument)
    }
}
