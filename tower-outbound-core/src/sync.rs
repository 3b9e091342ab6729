//! The lock of all our crates, so that a model checker can take its place.

#[cfg(not(outbound_shuttle))]
use std::sync as imp;
use std::sync::PoisonError;

#[cfg(outbound_shuttle)]
use shuttle::sync as imp;

/// The guard of a [`Mutex`].
pub type MutexGuard<'a, T> = imp::MutexGuard<'a, T>;

/// A mutex that ignores poisoning: cleanup must still run after a user's body has panicked.
#[derive(Debug, Default)]
pub struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    /// Blocks until the lock is held.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A lock on a cache line of its own, so that its neighbours do not contend with it.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Padded<T>(pub Mutex<T>);
