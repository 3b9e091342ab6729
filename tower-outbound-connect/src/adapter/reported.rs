//! The future of a transport that needs no watching.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::Response;
use hyper::body::Incoming;
use sync_wrapper::SyncWrapper;
use tower_outbound_core::Error;

type Answer = Result<Response<Incoming>, Error>;

/// The adapter knows by this type that the transport states its phase and delivery itself.
pub struct ReportedFuture(SyncWrapper<Pin<Box<dyn Future<Output = Answer> + Send>>>);

impl ReportedFuture {
    /// Wraps the work of such a transport.
    #[inline]
    pub fn new(work: impl Future<Output = Answer> + Send + 'static) -> Self {
        Self(SyncWrapper::new(Box::pin(work)))
    }
}

impl Future for ReportedFuture {
    type Output = Answer;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        self.0.get_mut().as_mut().poll(cx)
    }
}

impl fmt::Debug for ReportedFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ReportedFuture")
    }
}
