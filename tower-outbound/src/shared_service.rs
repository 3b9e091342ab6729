//! A service that is always ready, callable through a shared reference and replaceable.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering;

use thread_local::ThreadLocal;
use tower_outbound_core::internal::Mutex;
use tower_service::Service;

/// Each thread calls a clone of its own, since a clone for each call would touch the reference
/// counts that all threads share.
pub(crate) struct SharedService<S: Send> {
    original: Mutex<S>,
    /// Counts the replacements.
    generation: AtomicU64,
    clones: ThreadLocal<RefCell<(u64, S)>>,
}

impl<S: Clone + Send> SharedService<S> {
    pub(crate) fn new(service: S) -> Self {
        Self { original: Mutex::new(service), generation: 0.into(), clones: ThreadLocal::new() }
    }

    #[cfg(feature = "serde")]
    pub(crate) fn replace(&self, service: S) {
        let earlier = std::mem::replace(&mut *self.original.lock(), service);
        self.generation.fetch_add(1, Ordering::Release);
        drop(earlier);
    }

    #[inline]
    pub(crate) fn call<R>(&self, request: R) -> S::Future
    where
        S: Service<R>,
    {
        let generation = self.generation.load(Ordering::Acquire);
        let clone = || (generation, self.original.lock().clone());
        // It is in use if a user's function, which it runs, makes a call of its own.
        let (mut own, mut other) =
            (self.clones.get_or(|| clone().into()).try_borrow_mut().ok(), None);
        let own = own.as_deref_mut().unwrap_or_else(|| other.insert(clone()));
        if own.0 != generation {
            *own = clone();
        }
        own.1.call(request)
    }
}
