//! The probe that finds a pool behind an argument, and so the database that a call reads.

use std::marker::PhantomData;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use super::Variant;

/// A pool, or a way to one.
pub trait Pool {
    /// The identity of its database, or 0 if there is no pool in this call.
    fn database(&self) -> u64;
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<T: Pool> Pool for $pointer {
            #[inline]
            fn database(&self) -> u64 {
                T::database(self)
            }
        }
    )*};
}

pointers!(&T, Arc<T>, Rc<T>, Box<T>);

impl<T: Pool> Pool for Option<T> {
    #[inline]
    fn database(&self) -> u64 {
        self.as_ref().map_or(0, T::database)
    }
}

probe_steps!(IsPool, PointsToPool, PointsTwiceToPool, HasNoPool);

/// Starts the probe.
#[inline]
pub fn pool<T>(_: &T) -> IsPool<T> {
    IsPool(PhantomData)
}

classes! {
    IsPool[T: Pool] T => Database: |pool| Database(pool.database());
    PointsToPool[T: Deref<Target: Pool>] T => Database: |pool| Database((**pool).database());
    PointsTwiceToPool[T: Deref<Target: Deref<Target: Pool>>] T
        => Database: |pool| Database((***pool).database());
    HasNoPool[T] T => Database: |_| Database(0);
}

/// The identity of one argument's database, or 0.
pub struct Database(u64);

impl Database {
    /// Adds it to those of the earlier arguments. Their order matters.
    #[inline]
    pub fn add_to(self, mut variant: Variant) -> Variant {
        if self.0 != 0 {
            let earlier = variant.database.wrapping_mul(0x9E37_79B9_7F4A_7C15);
            variant.database = (earlier.rotate_left(32) ^ self.0).max(1);
        }
        variant
    }
}
