use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use castaway::cast;
use http_body::{Body, Frame, SizeHint};

use super::erased::{SyncBoxBody, erase_upload};
use crate::call::{Call, Duties, Ending};
use crate::{BoxError, CallReport, Error, ErrorKind, HttpBody, Route};

/// The request body that every layer hands to its inner service, whatever body it was given.
///
/// It carries the call's record from layer to layer and tells when the upload has ended. Data,
/// trailers and size hints pass through. It is `Send`, `Sync` and `Unpin`, and empty by default.
#[derive(Default)]
pub struct RequestBody {
    source: Option<SyncBoxBody>,
    /// It has no source, and yet must never look complete.
    failed: bool,
    call: Option<Call>,
}

impl RequestBody {
    /// Wraps any body. Wrapping a `RequestBody` returns it as it is.
    #[inline]
    pub fn new(body: impl HttpBody) -> Self {
        cast!(body, RequestBody).unwrap_or_else(Self::wrap)
    }

    #[inline]
    pub(crate) fn wrap(body: impl HttpBody) -> Self {
        Self { source: erase_upload(body), failed: false, call: None }
    }

    #[doc(hidden)]
    #[inline]
    pub fn call(&self) -> Option<&Call> {
        self.call.as_ref()
    }

    #[inline]
    pub(crate) fn call_mut(&mut self) -> &mut Option<Call> {
        &mut self.call
    }

    /// Swaps the content for what `replace` makes of it, keeping the link to the call.
    #[doc(hidden)]
    pub fn map_content<B: HttpBody>(&mut self, replace: impl FnOnce(Self) -> B) {
        let content = Self { source: self.source.take(), failed: self.failed, call: None };
        (self.source, self.failed) = (erase_upload(replace(content)), false);
    }

    fn error(&self) -> Error {
        match &self.call {
            Some(call) => call.error(ErrorKind::RequestBody),
            None => {
                Error::new(ErrorKind::RequestBody, Route::named("(no host)"), CallReport::new())
            }
        }
    }

    #[cold]
    fn fail(&mut self, cause: BoxError) -> Error {
        (self.source, self.failed) = (None, true);
        let error = match cause.downcast::<Error>() {
            Ok(ours) if ours.kind() == ErrorKind::RequestBody => {
                ours.with_route(self.error().route().clone())
            }
            Ok(other_call) => self.error().with_cause(Arc::new(*other_call)),
            Err(foreign) => self.error().with_cause(foreign.into()),
        };
        self.call.iter().for_each(|call| call.upload_failed(&error));
        error
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        if this.is_end_stream() {
            return Poll::Ready(None);
        }
        if this.call.as_ref().is_some_and(|call| !call.may_upload()) {
            (this.source, this.failed) = (None, true);
        }
        let Some(body) = &mut this.source else {
            return Poll::Ready(Some(Err(this.error().with_note("the upload was abandoned"))));
        };
        let frame = match body.as_mut().poll_frame(cx) {
            Poll::Pending => {
                this.call.iter().for_each(|call| call.park_upload(cx.waker()));
                return Poll::Pending;
            }
            Poll::Ready(Some(Err(cause))) => return Poll::Ready(Some(Err(this.fail(cause)))),
            Poll::Ready(Some(Ok(frame))) => Some(frame),
            Poll::Ready(None) => None,
        };
        if frame.is_none() || body.is_end_stream() {
            this.source = None;
            this.call.iter().for_each(Call::upload_ended);
        }
        Poll::Ready(frame.map(Ok))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.source.is_none() && !self.failed
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Some(body) => body.size_hint(),
            None if self.failed => SizeHint::new(),
            None => SizeHint::with_exact(0),
        }
    }
}

impl Drop for RequestBody {
    #[inline]
    fn drop(&mut self) {
        let Some(call) = &self.call else { return };
        if call.duties().contains(Duties::CANCEL) {
            // A user's function has panicked in one of our layers.
            call.finish(Ending::Cancelled);
        } else if !self.is_end_stream() {
            call.upload_ended();
        }
    }
}

impl fmt::Debug for RequestBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}
