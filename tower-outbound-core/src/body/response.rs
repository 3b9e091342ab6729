use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::reading::Taker;
use crate::attempt::Attempt;
use crate::call::{Call, CallHandle, Event, Interest};
use crate::error::Error;
use crate::outcome::{Ending, Received};
use crate::phase::ErrorKind;
use crate::record::Buffered;
use crate::report::CallReport;
use crate::time::Moment;

/// The body of every response that comes through a layer.
///
/// The call lasts until this body has ended, failed or been dropped: that is when its slot and
/// connection come free. Frames, trailers and size hints pass through. It is `Send`, `Sync` and
/// `Unpin`.
pub struct ResponseBody {
    pub(crate) attempt: Attempt,
    pub(crate) ended: bool,
}

impl ResponseBody {
    /// What has happened to the call so far: timings, attempts, and why retrying stopped.
    pub fn report(&self) -> CallReport {
        self.handle().report()
    }

    /// A handle that gives the report later, when the body has been consumed.
    pub fn handle(&self) -> CallHandle {
        CallHandle(Call::top(self.attempt.shared.clone()))
    }

    /// The call, as the layer that got this body from the transport sees it.
    pub fn call(&self) -> &Call {
        &self.attempt
    }

    /// Reads the whole body into memory, or fails as [`ErrorKind::ResponseTooLarge`] as soon as it
    /// is known to be longer than `limit` bytes. Trailers are discarded.
    pub async fn bytes(mut self, limit: usize) -> Result<Bytes, Error> {
        let mut first = Bytes::new();
        let mut joined = Vec::new();
        loop {
            let length = (first.len() + joined.len()) as u64;
            if length.saturating_add(self.size_hint().lower()) > limit as u64 {
                let error = self.attempt.error(ErrorKind::ResponseTooLarge);
                let error = error.with_note(format!("the limit is {limit} bytes"));
                self.attempt.fail_response(&error);
                return Err(self.refreshed(error));
            }
            let Some(frame) = poll_fn(|cx| Pin::new(&mut self).poll_frame(cx)).await else {
                return Ok(if joined.is_empty() { first } else { joined.into() });
            };
            match frame?.into_data() {
                Ok(data) if length == 0 => first = data,
                Ok(data) => {
                    joined.extend_from_slice(&std::mem::take(&mut first));
                    joined.extend_from_slice(&data);
                }
                Err(_trailers) => {}
            }
        }
    }

    /// Reads up to `cap` bytes into memory, where later reads find them.
    pub async fn buffer(&mut self, cap: usize) -> Buffered {
        poll_fn(|cx| self.attempt.poll_fill(Taker::ReaderBuffer, cap, cx)).await
    }

    #[cold]
    fn refreshed(&self, mut error: Error) -> Error {
        self.handle().0.refresh(&mut error);
        error
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        while !this.ended {
            let mut state = this.attempt.lock();
            let own = &mut state[this.attempt.at];
            let is_complete = own.received == Received::All;
            if let Some(buffer) = &mut own.download.buffer
                && let Some(frame) = buffer.pop()
            {
                this.ended = is_complete && buffer.is_empty();
                own.download.read_at = Some(Moment::now());
                return Poll::Ready(Some(Ok(frame)));
            }
            if is_complete {
                this.ended = true;
            } else if own.ending.is_some() {
                drop(state);
                return Poll::Ready(Some(Err(this.refreshed(this.attempt.ended_error()))));
            } else if let (Some(frame), ended) =
                ready!(this.attempt.poll_source(state, Taker::Reader, cx))
            {
                this.ended = ended;
                return Poll::Ready(Some(Ok(frame)));
            }
        }
        Poll::Ready(None)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.ended
    }

    fn size_hint(&self) -> SizeHint {
        if self.ended {
            return SizeHint::with_exact(0);
        }
        let own = &self.attempt.lock()[self.attempt.at];
        // A body that will fail must not promise a length.
        let will_fail = own.ending.is_some() && own.received != Received::All;
        if will_fail { SizeHint::new() } else { own.download.size_hint() }
    }
}

impl Drop for ResponseBody {
    #[inline]
    fn drop(&mut self) {
        let (attempt, mut state) = (&self.attempt, self.attempt.lock());
        let layer = state.returned_to(attempt.at);
        let own = &mut state[attempt.at];
        own.download.buffer = None;
        // A server that answers with success before the upload is complete still wants the rest.
        let is_success = own.head.is_some_and(|(status, _)| status.is_success());
        if own.ending.is_none() && own.received == Received::All && is_success {
            attempt.emit_from(state, attempt.at, Interest::NONE, Event::ResponseDropped);
        } else if !state.is_ended(layer) {
            attempt.end(state, (layer, Ending::Answered), None, Moment::now());
        }
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").field("ended", &self.ended).finish_non_exhaustive()
    }
}
