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

classes! {
    IsUnitOfWork[] UnitOfWork => FollowedTx<'a, WorkOnly>: |work| FollowedTx::new(Some(work));
    IsUnitOfWork['p] &'p UnitOfWork => FollowedTx<'a, WorkOnly>: |work| FollowedTx::new(Some(work));
    IsUnitOfWork['p] &'p mut UnitOfWork => FollowedTx<'a, WorkOnly>: |work| FollowedTx::new(Some(work));
    IsWork[T: Transactional] T => FollowedTx<'a, Queued>: |tx| FollowedTx::of(Some(tx));
    PointsToWork[T: Deref<Target: Transactional>] T
        => FollowedTx<'a, Queued>: |tx| FollowedTx::of(Some(&**tx));
    PointsTwiceToWork[T: Deref<Target: Deref<Target: Transactional>>] T
        => FollowedTx<'a, Queued>: |tx| FollowedTx::of(Some(&***tx));
    MayBeWork[T: Transactional] Option<T> => FollowedTx<'a, Optional>: |tx| FollowedTx::of(tx.as_ref());
    MayPointToWork[T: Deref<Target: Transactional>] Option<T>
        => FollowedTx<'a, Optional>: |tx| FollowedTx::of(tx.as_deref());
    IsHandle[T: Handle] T => Unrestricted: |_| Unrestricted;
    IsBuiltIn['p, T: ?Sized] &'p mut T => PossibleTx<'a, &'p mut T, T>: |it| PossibleTx::new(it);
    IsBuiltIn['p, T: ?Sized] Option<&'p mut T> => PossibleTx<'a, Option<&'p mut T>, T>: |it| PossibleTx::new(it);
    IsBuiltIn['p, T: ?Sized] Pin<&'p mut T> => PossibleTx<'a, Pin<&'p mut T>, T>: |it| PossibleTx::new(it);
    IsBuiltIn[T, S] HashSet<T, S> => Unordered<HashSet<T, S>>: |_| Unordered(PhantomData);
    IsBuiltIn['p, T, S] &'p HashSet<T, S> => Unordered<&'p HashSet<T, S>>: |_| Unordered(PhantomData);
}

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
