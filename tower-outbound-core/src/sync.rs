//! The locks, slot counter and thread-local of a call, so that a model checker can take their place.

use std::sync::{PoisonError, TryLockError};

#[cfg(outbound_shuttle)]
pub(crate) use shuttle::{sync as imp, thread_local};
#[cfg(not(outbound_shuttle))]
pub(crate) use std::{sync as imp, thread_local};

pub use imp::atomic::AtomicUsize;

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

    /// The value, which nobody else can have locked.
    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the lock if it is free.
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// A lock on a cache line of its own, so that its neighbours do not contend with it.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Padded<T>(pub Mutex<T>);
