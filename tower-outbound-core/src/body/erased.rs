//! Any body, behind one pointer.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use castaway::cast;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::error::BoxError;
use crate::record::BoxBody;

/// Any body that can cross threads. Implemented automatically.
pub trait HttpBody: Body<Error: Into<BoxError>> + Send + 'static {}

impl<B: Body<Error: Into<BoxError>> + Send + 'static> HttpBody for B {}

pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Boxes a body, unless it has already ended.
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

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let into_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
        cast!(self.project().body.poll_frame(cx).map_err(Into::into), Polled)
            .unwrap_or_else(|polled| polled.map_ok(|frame| frame.map_data(into_bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
