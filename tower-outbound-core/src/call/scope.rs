//! Makes the call that is being polled visible to the connector, which gets no request.

use scoped_tls::scoped_thread_local;

use super::Call;

scoped_thread_local!(static IN_TRANSPORT: Call);
scoped_thread_local!(static IN_LAYER: Call);

impl Call {
    /// Runs `work`, which calls or polls the inner service, with this call as the current one.
    #[inline]
    pub(crate) fn scope<T>(&self, transport: bool, work: impl FnOnce() -> T) -> T {
        IN_LAYER.set(self, || if transport { IN_TRANSPORT.set(self, work) } else { work() })
    }

    /// Looks at the current call, and at whether its transport is what runs.
    #[inline]
    pub(crate) fn with_current<T>(look: impl FnOnce(&Self, bool) -> T) -> Option<T> {
        IN_LAYER.is_set().then(|| {
            IN_LAYER.with(|call| {
                look(call, IN_TRANSPORT.is_set() && IN_TRANSPORT.with(|inner| inner.is(call)))
            })
        })
    }

    /// The call whose transport is being polled.
    pub fn in_transport() -> Option<Self> {
        Self::with_current(|call, transport| transport.then(|| call.clone())).flatten()
    }
}
