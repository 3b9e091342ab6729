//! The content of a request body: bytes in memory, a stream, or first one and then the other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use bytes::Bytes;
use castaway::cast;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Empty, Full};
use sync_wrapper::SyncWrapper;

use super::erased::{HttpBody, Polled, erase};
use crate::error::BoxError;
use crate::record::{BoxBody, with_extra};

/// A stream ended before or after the length that its request gave.
#[derive(Debug)]
pub(super) struct WrongLength;

impl fmt::Display for WrongLength {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("its length differs from the content-length header")
    }
}

impl std::error::Error for WrongLength {}

#[derive(Default)]
pub(super) struct Source {
    /// Comes before the stream.
    pub(super) data: Bytes,
    stream: Option<Box<Stream>>,
}

struct Stream {
    /// `None` once it has failed, when it must never look complete.
    body: Option<SyncWrapper<BoxBody>>,
    /// Kept here since `body` cannot be reached through a shared reference.
    hint: SizeHint,
    /// How many more bytes the `content-length` header promises.
    promised: Option<u64>,
    /// Read while looking for the end.
    trailers: Option<Frame<Bytes>>,
}

impl Source {
    #[inline]
    pub(super) fn new(body: impl HttpBody) -> Self {
        let body = match cast!(body, Full<Bytes>) {
            Ok(full) => return Self { data: full.into_inner().unwrap_or_default(), stream: None },
            Err(other) => other,
        };
        match cast!(body, String) {
            Ok(text) => Self { data: text.into(), stream: None },
            Err(other) => Self { data: Bytes::new(), stream: erase(other).map(Stream::new) },
        }
    }

    #[inline]
    pub(super) fn is_in_memory(&self) -> bool {
        self.stream.is_none()
    }

    #[inline]
    pub(super) fn is_end(&self) -> bool {
        self.data.is_empty() && self.stream.is_none()
    }

    #[inline]
    pub(super) fn size_hint(&self) -> SizeHint {
        let rest = self.stream.as_ref().map_or(SizeHint::with_exact(0), |stream| stream.hint);
        with_extra(rest, self.data.len())
    }

    pub(super) fn fail(&mut self) {
        let stream = Stream { body: None, hint: SizeHint::new(), promised: None, trailers: None };
        *self = Self { data: Bytes::new(), stream: Some(Box::new(stream)) };
    }

    /// Makes the body fail unless it has `length` bytes. `false` if it is known not to have them.
    pub(super) fn promise(&mut self, length: u64) -> bool {
        let hint = self.size_hint();
        if length < hint.lower() || hint.upper().is_some_and(|upper| upper < length) {
            return false;
        }
        let Some(stream) = &mut self.stream else { return true };
        stream.promised = Some(length - self.data.len() as u64);
        // hyper does not read a body whose length is said to be zero.
        length > 0 || !stream.has_more_data(&mut Context::from_waker(Waker::noop()))
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.data)))));
        }
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let mut frame = ready!(stream.poll_frame(cx));
        let mut is_end = stream.is_end(&frame);
        if let (Some(promised), None | Some(Ok(_))) = (stream.promised, &frame) {
            let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            stream.promised = promised.checked_sub(data.map_or(0, |data| data.len() as u64));
            // hyper stops at the promised length, and the server would take the part for the whole.
            let is_wrong = match stream.promised {
                Some(0) => !is_end && data.is_some() && stream.has_more_data(cx),
                Some(_) => is_end || data.is_none(),
                None => true,
            };
            if is_wrong {
                (frame, is_end) = (Some(Err(WrongLength.into())), false);
            }
        }
        if matches!(frame, Some(Err(_))) {
            self.fail();
        } else if is_end {
            self.stream = None;
        }
        Poll::Ready(frame)
    }
}

impl Stream {
    fn new(body: BoxBody) -> Box<Self> {
        let hint = body.size_hint();
        Box::new(Self { body: Some(SyncWrapper::new(body)), hint, promised: None, trailers: None })
    }

    fn is_end(&mut self, latest: &Option<Result<Frame<Bytes>, BoxError>>) -> bool {
        let says_so = |body: &mut SyncWrapper<BoxBody>| body.get_mut().is_end_stream();
        latest.is_none() || (self.trailers.is_none() && self.body.as_mut().is_some_and(says_so))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        if let Some(trailers) = self.trailers.take() {
            return Poll::Ready(Some(Ok(trailers)));
        }
        let Some(body) = self.body.as_mut().map(SyncWrapper::get_mut) else {
            return Poll::Ready(Some(Err("the upload was abandoned".into())));
        };
        // On HTTP/2 a panic would end a task that nobody waits for, or the whole connection.
        let polled = catch_unwind(AssertUnwindSafe(|| body.as_mut().poll_frame(cx)));
        let Ok(polled) = polled else { return Poll::Ready(Some(Err("the body panicked".into()))) };
        self.hint = body.size_hint();
        polled
    }

    /// Looks, without waiting, for data after what should be the end.
    fn has_more_data(&mut self, cx: &mut Context<'_>) -> bool {
        loop {
            match self.poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) => match frame.data_ref() {
                    Some(data) if data.is_empty() => continue,
                    Some(_) => return true,
                    None => self.trailers = Some(frame),
                },
                Poll::Ready(Some(Err(_))) => return true,
                // It must not be polled past its end.
                Poll::Ready(None) => {
                    self.body = Some(SyncWrapper::new(Box::pin(Empty::new().map_err(Into::into))))
                }
                Poll::Pending => {}
            }
            return false;
        }
    }
}
