//! Makes the call that is being polled visible to the connector, which gets no request.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::{Call, SEALED};

crate::sync::thread_local!(static CURRENT: Cell<Option<Call>> = const { Cell::new(None) });

/// Lends a handle to the thread as its current call, and takes it back when dropped.
pub(crate) struct Scope<'a>(&'a mut Option<Call>);

impl<'a> Scope<'a> {
    #[inline]
    pub(crate) fn enter(call: &'a mut Option<Call>) -> Self {
        swap_with_current(call);
        Self(call)
    }
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        swap_with_current(self.0);
    }
}

#[inline]
fn swap_with_current(call: &mut Option<Call>) {
    // A thread that is exiting has no current call.
    _ = CURRENT.try_with(|current| current.swap(Cell::from_mut(call)));
}

impl Call {
    /// Looks at the current call.
    #[inline]
    pub(crate) fn with_current<T>(look: impl FnOnce(&Self) -> Option<T>) -> Option<T> {
        let mut current = None;
        let borrowed = Scope::enter(&mut current);
        borrowed.0.as_ref().and_then(look)
    }

    /// Whether the request has gone to the transport.
    #[inline]
    pub(crate) fn is_sealed(&self) -> bool {
        self.0.innermost.load(Relaxed) == SEALED
    }

    /// The call whose transport is being polled.
    pub fn in_transport() -> Option<Self> {
        Self::with_current(|call| call.is_sealed().then(|| call.clone()))
    }
}
