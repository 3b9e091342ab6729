//! State that is split by thread, so that threads on one route do not share cache lines.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tower_outbound_core::internal::{MutexGuard, Padded};

/// More threads than this share stripes.
const STRIPES: usize = 8;

/// One `T` for each thread, made on first use.
#[derive(Default)]
pub(crate) struct Striped<T>([OnceLock<Box<Padded<T>>>; STRIPES]);

impl<T: Default> Striped<T> {
    /// The number of this thread's stripe.
    #[inline]
    pub(crate) fn own_index(&self) -> usize {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed));
        INDEX.with(|index| *index) % STRIPES
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> MutexGuard<'_, T> {
        self.0[index].get_or_init(Box::default).0.lock()
    }

    /// Locks the stripe of this thread.
    pub(crate) fn own(&self) -> MutexGuard<'_, T> {
        self.get(self.own_index())
    }

    /// Locks each stripe that has been used, in turn.
    pub(crate) fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().filter_map(|stripe| Some(stripe.get()?.0.lock()))
    }
}
