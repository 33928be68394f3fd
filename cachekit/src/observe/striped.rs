//! Counters that each thread keeps on cache lines of its own, with no locked instruction.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

const STRIPES: usize = 64;
/// For the threads that found no stripe free.
const SHARED: usize = 0;

/// One bit for each stripe that a living thread owns.
static OWNED: Mutex<u64> = Mutex::new(1 << SHARED);

thread_local!(static OWN: Claim = Claim::new());

struct Claim(usize);

impl Claim {
    fn new() -> Self {
        let mut owned = OWNED.lock();
        let stripe = owned.trailing_ones() as usize % STRIPES;
        *owned |= 1 << stripe;
        Self(stripe)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.0 != SHARED {
            *OWNED.lock() &= !(1 << self.0);
        }
    }
}

#[repr(align(64))]
struct Stripe<const N: usize>([AtomicU64; N]);

/// `N` counters.
pub(super) struct Striped<const N: usize>([Stripe<N>; STRIPES]);

impl<const N: usize> Default for Striped<N> {
    fn default() -> Self {
        Self([const { Stripe([const { AtomicU64::new(0) }; N]) }; STRIPES])
    }
}

impl<const N: usize> Striped<N> {
    #[inline]
    pub fn add(&self, counter: usize, amount: u64) {
        let stripe = OWN.try_with(|claim| claim.0).unwrap_or(SHARED) % STRIPES;
        let count = &self.0[stripe].0[counter];
        if stripe == SHARED {
            count.fetch_add(amount, Relaxed);
        } else {
            count.store(count.load(Relaxed).wrapping_add(amount), Relaxed);
        }
    }

    pub fn total(&self, counter: usize) -> u64 {
        self.0
            .iter()
            .map(|stripe| stripe.0[counter].load(Relaxed))
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn no_count_is_lost_with_more_threads_than_stripes_or_when_stripes_change_hands() {
        let (counters, threads) = (Striped::<1>::default(), 2 * STRIPES);
        for _ in 0..2 {
            let all_claimed = Barrier::new(threads);
            std::thread::scope(|scope| {
                for _ in 0..threads {
                    scope.spawn(|| {
                        counters.add(0, 1);
                        all_claimed.wait();
                        (1..2000).for_each(|_| counters.add(0, 1));
                    });
                }
            });
        }
        assert_eq!(counters.total(0), 2 * threads as u64 * 2000);
    }
}
