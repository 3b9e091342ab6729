//! Makes the call that is being polled visible to the connector, which gets no request.

use std::sync::atomic::Ordering::Relaxed;

use scoped_tls::scoped_thread_local;

use super::{Call, SEALED};

scoped_thread_local!(static CURRENT: Call);

impl Call {
    /// Runs `work`, which calls or polls the inner service, with this call as the current one.
    #[inline(always)]
    pub(crate) fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.set(self, work)
    }

    /// Looks at the current call.
    #[inline]
    pub(crate) fn with_current<T>(look: impl FnOnce(&Self) -> Option<T>) -> Option<T> {
        if CURRENT.is_set() { CURRENT.with(look) } else { None }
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
