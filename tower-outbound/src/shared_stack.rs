//! The four layers, callable through a shared reference.

use std::cell::RefCell;

use http::Request;
use thread_local::ThreadLocal;
use tower_outbound_core::{HttpService, RequestBody};
use tower_service::Service;

use crate::Outbound;

pub(crate) type StackFuture<S> = <Outbound<S> as Service<Request<RequestBody>>>::Future;

/// Each thread calls a clone of its own, since a clone for each call would touch the reference
/// counts that all threads share.
pub(crate) struct SharedStack<S: HttpService> {
    original: Outbound<S>,
    clones: ThreadLocal<RefCell<Outbound<S>>>,
}

impl<S: HttpService> SharedStack<S> {
    pub(crate) fn new(original: Outbound<S>) -> Self {
        Self { original, clones: ThreadLocal::new() }
    }

    /// The stack is always ready, so it can be called without asking.
    pub(crate) fn call(&self, request: Request<RequestBody>) -> StackFuture<S> {
        let own = self.clones.get_or(|| RefCell::new(self.original.clone()));
        // It is in use if a user's function, which it runs, makes a call of its own.
        let (mut own, mut other) = (own.try_borrow_mut().ok(), None);
        own.as_deref_mut().unwrap_or_else(|| other.insert(self.original.clone())).call(request)
    }
}
