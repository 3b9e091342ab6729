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

/// Boxes `body`, unless it has already ended. A frame longer than `tail` is split, so that
/// it ends in up to two slices of at most that length.
#[inline]
pub(crate) fn erase(body: impl HttpBody, tail: usize) -> Option<BoxBody> {
    if body.is_end_stream() { None } else { Some(Box::pin(Erased { body, tail, rest: None })) }
}

pin_project! {
    struct Erased<B> {
        #[pin]
        body: B,
        tail: usize,
        rest: Option<Bytes>,
    }
}

impl<B: HttpBody> Body for Erased<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.project();
        let rest = this.rest.take();
        let mut slice = |mut data: Bytes| {
            let bulk = data.len().saturating_sub(this.tail.saturating_mul(2)).max(*this.tail);
            *this.rest = (data.len() > bulk).then(|| data.split_off(bulk));
            data
        };
        if let Some(rest) = rest {
            return Poll::Ready(Some(Ok(Frame::data(slice(rest)))));
        }
        // `copy_to_bytes` does not copy what is `Bytes` already.
        (this.body.poll_frame(cx))
            .map_ok(|frame| frame.map_data(|mut data| slice(data.copy_to_bytes(data.remaining()))))
            .map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        with_extra(self.body.size_hint(), self.rest.as_ref().map_or(0, Bytes::len))
    }
}

/// `hint`, for a body that has `extra` bytes in front.
pub(crate) fn with_extra(hint: SizeHint, extra: usize) -> SizeHint {
    let mut sum = SizeHint::new();
    sum.set_lower(hint.lower().saturating_add(extra as u64));
    if let Some(upper) = hint.upper() {
        sum.set_upper(upper.saturating_add(extra as u64));
    }
    sum
}
