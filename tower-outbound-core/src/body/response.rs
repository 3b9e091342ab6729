use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};

use crate::call::{Call, Ending};
use crate::time::{Moment, Timer};
use crate::{CallHandle, CallReport, Error, ErrorKind, Phase};

/// The body of every response that comes through a layer.
///
/// The call lasts until this body has ended, failed or been dropped: that is when its slot and
/// connection come free. Frames, trailers and size hints pass through. It is `Send`, `Sync` and
/// `Unpin`.
pub struct ResponseBody {
    call: Call,
    /// Which of the call's responses this is. Only the latest can be read.
    generation: u8,
    /// Whether the end of this body is the end of the call, and not just of one exchange.
    ends_call: bool,
    ended: bool,
    silence: Option<Box<Silence>>,
}

#[derive(Default)]
struct Silence {
    timer: Timer,
    /// Present while the reader waits.
    ends: Option<Moment>,
}

/// How reading a body into memory ended.
#[derive(Debug)]
pub enum Fill {
    /// All of it is in memory.
    Complete,
    /// It is larger than the cap. What was read is kept for the reader.
    Overflow,
    /// It failed. The reader will get what came before, and then this error.
    Failed(Error),
}

impl ResponseBody {
    #[inline]
    pub(crate) fn new(call: Call, generation: u8, ended: bool) -> Self {
        Self { call, generation, ends_call: false, ended, silence: None }
    }

    /// What has happened to the call so far: timings, attempts, and why retrying stopped.
    pub fn report(&self) -> CallReport {
        self.call.report()
    }

    /// A handle that gives the report later, when the body has been consumed.
    pub fn handle(&self) -> CallHandle {
        self.call.handle()
    }

    /// Reads the whole body into memory, or fails as [`ErrorKind::ResponseTooLarge`] as soon as it
    /// is known to be longer than `limit` bytes. Trailers are discarded.
    pub async fn bytes(mut self, limit: usize) -> Result<Bytes, Error> {
        let mut first = Bytes::new();
        let mut joined = Vec::new();
        loop {
            let length = (first.len() + joined.len()) as u64;
            if length.saturating_add(self.size_hint().lower()) > limit as u64 {
                let error = self.call.error(ErrorKind::ResponseTooLarge);
                return Err(self.fail(error.with_note(format!("the limit is {limit} bytes"))));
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

    #[doc(hidden)]
    pub fn expires(&self) -> Option<Moment> {
        self.call.budget()?.end_by.map(|expiry| expiry.at)
    }

    /// Reads ahead into memory, up to `cap` bytes, without taking anything from the reader.
    #[doc(hidden)]
    pub async fn fill(&mut self, cap: usize) -> Fill {
        if self.ended {
            return Fill::Complete;
        }
        poll_fn(|cx| {
            let buffered = self.call.buffered();
            if let Poll::Ready(fill) = self.call.poll_fill(cap, cx) {
                self.end_silence();
                return Poll::Ready(fill);
            }
            if self.call.buffered() > buffered {
                self.end_silence();
            }
            self.poll_silence(cx).map(|error| {
                self.call.fail_download(error.clone());
                Fill::Failed(error)
            })
        })
        .await
    }

    #[inline]
    pub(crate) fn call(&self) -> &Call {
        &self.call
    }

    /// Makes the end of the body of `response` the end of its call.
    #[inline]
    pub(crate) fn let_end_call(response: &mut Response<Self>) {
        let body = response.body_mut();
        body.ends_call = true;
        if body.ended {
            body.call.consumed();
        }
        // tonic hides the body from its caller, but passes extensions on.
        if body.call.is_grpc() {
            let handle = body.handle();
            response.extensions_mut().insert(handle);
        }
    }

    /// Runs the idle limit. Only time spent waiting for the server counts, not a slow reader's.
    fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let Some(limit) = self.call.rules().and_then(|rules| rules.idle) else {
            return Poll::Pending;
        };
        let silence = self.silence.get_or_insert_default();
        let ends = *silence.ends.get_or_insert_with(|| Moment::now() + limit);
        std::task::ready!(silence.timer.poll_until(ends, cx));
        Poll::Ready(self.call.error(ErrorKind::IdleTimeout).with_timeout(limit))
    }

    #[inline]
    fn end_silence(&mut self) {
        if let Some(silence) = &mut self.silence {
            silence.ends = None;
        }
    }

    fn fail(&mut self, mut error: Error) -> Error {
        self.call.fail_download(error.clone());
        if self.ends_call {
            self.call.finish(Ending::Failed(error.kind()));
        }
        self.call.refresh(&mut error);
        error.0.report.phase = Phase::Body;
        error
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = self.get_mut();
        if this.ended {
            return Poll::Ready(None);
        }
        match this.call.poll_download(this.generation, this.ends_call, cx) {
            Poll::Ready(Ok((frame, ended))) => {
                this.ended = ended;
                this.end_silence();
                Poll::Ready(frame.map(Ok))
            }
            Poll::Ready(Err(error)) => Poll::Ready(Some(Err(this.fail(error)))),
            Poll::Pending => this.poll_silence(cx).map(|error| Some(Err(this.fail(error)))),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.ended
    }

    fn size_hint(&self) -> SizeHint {
        if self.ended { SizeHint::with_exact(0) } else { self.call.download_size_hint() }
    }
}

impl Drop for ResponseBody {
    #[inline]
    fn drop(&mut self) {
        self.call.response_dropped(self.generation, self.ended, self.ends_call);
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").field("ended", &self.ended).finish_non_exhaustive()
    }
}
