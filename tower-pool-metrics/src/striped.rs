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
    /// Locks the stripe of this thread.
    #[inline]
    pub(crate) fn own(&self) -> MutexGuard<'_, T> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed));
        self.0[INDEX.with(|index| *index) % STRIPES].get_or_init(Box::default).0.lock()
    }

    /// Locks each stripe that has been used, in turn.
    pub(crate) fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().filter_map(|stripe| Some(stripe.get()?.0.lock()))
    }
}
