//! The body types that travel between the layers.

mod adapt;
mod request;
mod response;

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

pub use adapt::{AdaptBody, AdaptBodyLayer};
pub use request::RequestBody;
pub use response::{Fill, ResponseBody};

use crate::{BoxError, HttpBody};

pub(crate) type BoxBody = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;

/// Boxes `body`, unless it has already ended.
#[inline]
pub(crate) fn erase(body: impl HttpBody) -> Option<BoxBody> {
    if body.is_end_stream() { None } else { Some(Box::pin(Erased { body })) }
}

pin_project! {
    struct Erased<B> {
        #[pin]
        body: B,
    }
}

impl<B: HttpBody> Body for Erased<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        // `copy_to_bytes` does not copy what is `Bytes` already.
        (self.project().body.poll_frame(cx))
            .map_ok(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
            .map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
