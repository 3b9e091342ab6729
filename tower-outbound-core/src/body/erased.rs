//! Any body, behind one pointer.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use castaway::cast;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use sync_wrapper::SyncWrapper;

use crate::{BoxError, HttpBody};

/// hyper takes a frame of any size at once, and on HTTP/2 one more ahead. Unless a large frame
/// ended in slices of at most this length, its upload would seem to have ended before it had begun.
const TAIL: usize = 256 * 1024;

pub(crate) type BoxBody = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;
pub(super) type SyncBoxBody = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send + Sync>>;
type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Boxes a response body, unless it has already ended.
#[inline]
pub(crate) fn erase_download(body: impl HttpBody) -> Option<BoxBody> {
    if body.is_end_stream() { None } else { Some(Box::pin(Download { body })) }
}

/// Boxes a request body, unless it has already ended.
#[inline]
pub(super) fn erase_upload(body: impl HttpBody) -> Option<SyncBoxBody> {
    if body.is_end_stream() {
        return None;
    }
    let hint = body.size_hint();
    Some(Box::pin(Upload { body: SyncWrapper::new(body), hint, ended: false, rest: None }))
}

#[inline]
fn poll_bytes<B: HttpBody>(body: Pin<&mut B>, cx: &mut Context<'_>) -> Polled {
    let into_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
    match cast!(body.poll_frame(cx).map_err(Into::into), Polled) {
        Ok(polled) => polled,
        Err(polled) => polled.map_ok(|frame| frame.map_data(into_bytes)),
    }
}

pin_project! {
    struct Download<B> {
        #[pin]
        body: B,
    }
}

impl<B: HttpBody> Body for Download<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        poll_bytes(self.project().body, cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pin_project! {
    struct Upload<B> {
        #[pin]
        body: SyncWrapper<B>,
        // Kept here since `body` cannot be reached through a shared reference.
        hint: SizeHint,
        ended: bool,
        rest: Option<Bytes>,
    }
}

impl<B: HttpBody> Body for Upload<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.project();
        let frame = match this.rest.take() {
            Some(rest) => Some(Ok(Frame::data(rest))),
            None => {
                let mut body = this.body.get_pin_mut();
                let frame = ready!(poll_bytes(body.as_mut(), cx));
                *this.ended = body.is_end_stream();
                *this.hint = if *this.ended { SizeHint::with_exact(0) } else { body.size_hint() };
                frame
            }
        };
        Poll::Ready(frame).map_ok(|mut frame| {
            if let Some(data) = frame.data_mut().filter(|data| data.len() > TAIL) {
                *this.rest = Some(data.split_off(data.len().saturating_sub(2 * TAIL).max(TAIL)));
            }
            frame
        })
    }

    fn is_end_stream(&self) -> bool {
        self.ended && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        with_extra(self.hint, self.rest.as_ref().map_or(0, Bytes::len))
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
