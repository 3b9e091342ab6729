use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use sync_wrapper::SyncWrapper;

use super::{BoxBody, erase};
use crate::call::Call;
use crate::service::downcast;
use crate::{CallReport, Error, ErrorKind, HttpBody, Route};

/// hyper takes a frame of any size at once, and on HTTP/2 one more ahead. Unless a large frame
/// ended in small slices, its upload would seem to have ended before it had begun.
const TAIL: usize = 256 * 1024;

/// The request body that every layer hands to its inner service, whatever body it was given.
///
/// It carries the call's record from layer to layer and tells when the upload has ended. Data,
/// trailers and size hints pass through. It is `Send`, `Sync` and `Unpin`, and empty by default.
#[derive(Default)]
pub struct RequestBody {
    source: Option<Source>,
    call: Option<Call>,
}

struct Source {
    /// `None` once it has failed, so that it never looks complete.
    body: SyncWrapper<Option<BoxBody>>,
    /// Kept here since `body` cannot be reached through a shared reference.
    hint: SizeHint,
}

impl RequestBody {
    /// Wraps any body. Wrapping a `RequestBody` returns it as it is.
    #[inline]
    pub fn new(body: impl HttpBody) -> Self {
        downcast(body).unwrap_or_else(Self::wrap)
    }

    #[inline]
    pub(crate) fn wrap(body: impl HttpBody) -> Self {
        let source = erase(body, TAIL)
            .map(|body| Source { hint: body.size_hint(), body: SyncWrapper::new(Some(body)) });
        Self { source, call: None }
    }

    #[doc(hidden)]
    #[inline]
    pub fn call(&self) -> Option<&Call> {
        self.call.as_ref()
    }

    #[inline]
    pub(crate) fn link(&mut self, call: Call) {
        self.call = Some(call);
    }

    /// Swaps the content for what `replace` makes of it, keeping the link to the call.
    #[doc(hidden)]
    pub fn map_content<B: HttpBody>(&mut self, replace: impl FnOnce(Self) -> B) {
        let content = Self { source: self.source.take(), call: None };
        self.source = Self::new(replace(content)).source.take();
        if let (None, Some(call)) = (&self.source, &self.call) {
            call.upload_ended();
        }
    }

    fn error(&self) -> Error {
        match &self.call {
            Some(call) => call.error(ErrorKind::RequestBody),
            None => {
                Error::new(ErrorKind::RequestBody, Route::named("(no host)"), CallReport::new())
            }
        }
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
        let Some(source) = &mut this.source else { return Poll::Ready(None) };
        let slot = source.body.get_mut();
        if this.call.as_ref().is_some_and(|call| !call.may_upload()) {
            *slot = None;
        }
        let Some(body) = slot else {
            return Poll::Ready(Some(Err(this.error().with_note("the upload was abandoned"))));
        };
        let frame = match body.as_mut().poll_frame(cx) {
            Poll::Pending => {
                this.call.iter().for_each(|call| call.park_upload(cx.waker()));
                return Poll::Pending;
            }
            Poll::Ready(Some(Err(error))) => {
                *slot = None;
                let error = match error.downcast::<Error>() {
                    Ok(ours) if ours.kind() == ErrorKind::RequestBody => {
                        ours.with_route(this.error().route().clone())
                    }
                    Ok(other_call) => this.error().with_cause(std::sync::Arc::new(*other_call)),
                    Err(foreign) => this.error().with_cause(foreign.into()),
                };
                this.call.iter().for_each(|call| call.upload_failed(&error));
                return Poll::Ready(Some(Err(error)));
            }
            Poll::Ready(Some(Ok(frame))) => Some(frame),
            Poll::Ready(None) => None,
        };
        if frame.is_none() || body.is_end_stream() {
            this.source = None;
            this.call.iter().for_each(Call::upload_ended);
        } else {
            source.hint = body.size_hint();
        }
        Poll::Ready(frame.map(Ok))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.source.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.source.as_ref().map_or(SizeHint::with_exact(0), |source| source.hint)
    }
}

impl Drop for RequestBody {
    #[inline]
    fn drop(&mut self) {
        if let (Some(_), Some(call)) = (&self.source, &self.call) {
            call.upload_ended();
        }
    }
}

impl fmt::Debug for RequestBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}
