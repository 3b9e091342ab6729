//! State that is split by thread, so that threads on one route do not share cache lines.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use slab::Slab;

use crate::sync::{MutexGuard, Padded};

/// More threads than this share stripes.
const STRIPES: usize = 8;

/// Storage for more entries than this is given back once it is empty.
const KEPT_CAPACITY: usize = 256;

/// One `T` for each thread, made on first use.
#[derive(Debug, Default)]
pub struct Striped<T>([OnceLock<Box<Padded<T>>>; STRIPES]);

/// Names a stripe, and an entry within it.
#[derive(Clone, Copy, Debug)]
pub struct StripeKey(pub usize);

impl StripeKey {
    /// The stripe of this thread.
    #[inline]
    pub fn own() -> Self {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
        Self(INDEX.with(|index| *index))
    }

    /// Whether this names the stripe of this thread.
    #[inline]
    pub fn is_own(self) -> bool {
        self.0 % STRIPES == Self::own().0
    }

    /// The same stripe, and `entry` in it.
    #[inline]
    pub fn with_entry(self, entry: usize) -> Self {
        Self(entry * STRIPES + self.0 % STRIPES)
    }

    /// The entry.
    #[inline]
    pub fn entry(self) -> usize {
        self.0 / STRIPES
    }
}

impl<T: Default> Striped<T> {
    /// Locks the stripe of `key`.
    #[inline]
    pub fn lock(&self, key: StripeKey) -> MutexGuard<'_, T> {
        self.0[key.0 % STRIPES].get_or_init(Box::default).0.lock()
    }

    /// Locks each stripe that has been used, in turn.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().filter_map(|stripe| Some(stripe.get()?.0.lock()))
    }
}

/// Removes an entry, and gives back the storage of a surge once it is over.
#[inline]
pub fn remove_and_shrink<T>(slab: &mut Slab<T>, key: usize) -> T {
    let value = slab.remove(key);
    if slab.is_empty() && slab.capacity() > KEPT_CAPACITY {
        *slab = Slab::new();
    }
    value
}
