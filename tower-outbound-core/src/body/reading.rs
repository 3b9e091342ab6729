//! Taking frames from the response body in a call's record: for its reader, or into memory.

use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::{HeaderMap, HeaderName};
use http_body::{Frame, SizeHint};

use crate::attempt::Attempt;
use crate::call::{Call, Locked};
use crate::error::{BoxError, Error, Meaning};
use crate::outcome::{Ending, Received};
use crate::phase::ErrorKind;
use crate::record::Buffered;
use crate::time::Moment;

static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// A status that cannot be read is `UNKNOWN`.
pub(crate) fn grpc_status(headers: &HeaderMap) -> Option<u8> {
    let code = headers.get(&GRPC_STATUS)?.to_str().ok().and_then(|it| it.trim().parse().ok());
    Some(code.unwrap_or(2))
}

/// Where a frame from the transport goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Taker {
    Reader,
    /// Into memory, while the reader waits for that.
    ReaderBuffer,
    /// Into memory, while the reader is elsewhere.
    Buffer,
}

impl Attempt {
    /// Reads up to `cap` bytes of the latest response below `call` into memory, for a reader that is
    /// elsewhere. A response that ends there has given back its slot and connection.
    ///
    /// `None` if there is no response yet. A reader that comes takes over the waking.
    pub fn poll_buffer(call: &Call, cap: usize, cx: &mut Context<'_>) -> Poll<Option<Buffered>> {
        let state = call.lock();
        let at = state.answering(call.at);
        if state[at].head.is_none() {
            return Poll::Ready(None);
        }
        drop(state);
        Self(Call { at, ..call.clone() }).poll_fill(Taker::Buffer, cap, cx).map(Some)
    }

    pub(super) fn poll_fill(
        &self,
        taker: Taker,
        cap: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Buffered> {
        loop {
            let state = self.lock();
            let (own, download) = (&state[self.at], &state[self.at].download);
            let total = download.buffer.as_ref().map_or(0, |buffer| buffer.total as u64);
            if own.received == Received::All {
                return Poll::Ready(Buffered::Complete);
            } else if own.ending.is_some() {
                drop(state);
                return Poll::Ready(Buffered::Failed(self.ended_error()));
            } else if total.saturating_add(download.hint.lower()) > cap as u64 {
                return Poll::Ready(Buffered::Overflow);
            }
            ready!(self.poll_source(state, taker, cx));
        }
    }

    /// Polls the transport's body once. Gives the reader's frame, and whether the body has ended.
    /// A failure ends the attempt, which is where the caller finds it.
    #[inline]
    pub(super) fn poll_source(
        &self,
        mut state: Locked<'_>,
        taker: Taker,
        cx: &mut Context<'_>,
    ) -> Poll<(Option<Frame<Bytes>>, bool)> {
        let download = &mut state[self.at].download;
        let Some(mut source) = download.source.take() else {
            let earlier = download.contender.replace(cx.waker().clone());
            drop(state);
            earlier.into_iter().filter(|it| !it.will_wake(cx.waker())).for_each(Waker::wake);
            return Poll::Pending;
        };
        drop(state);
        let polled = source.as_mut().poll_frame(cx);
        let mut frame = match polled {
            Poll::Ready(Some(Err(cause))) => {
                self.fail_download(cause);
                return Poll::Ready((None, false));
            }
            polled => polled.map(|frame| frame.and_then(Result::ok)),
        };
        let is_end =
            matches!(frame, Poll::Ready(None)) || (frame.is_ready() && source.is_end_stream());
        let hint = if is_end { SizeHint::with_exact(0) } else { source.size_hint() };
        let mut source = Some(source).filter(|_| !is_end);

        let (mut state, now) = (self.lock(), Moment::now());
        // Frames that are always ready could keep the alarm from ringing.
        if state.due.is_some_and(|due| due <= now) {
            self.fall_due(state);
            state = self.lock();
        }
        let own = &mut state[self.at];
        if own.ending.is_some() {
            drop(state);
            return Poll::Ready((None, false));
        }
        if let (Poll::Ready(Some(frame)), true) = (&frame, self.is_grpc()) {
            own.grpc_status = frame.trailers_ref().and_then(grpc_status).or(own.grpc_status);
        }
        let download = &mut own.download;
        (download.source, download.hint) = (source.take(), hint);
        let mut reader = download.reader.take();
        if let Poll::Ready(frame) = &mut frame {
            if taker == Taker::Reader {
                download.read_at = Some(now);
            } else if let Some(frame) = frame.take() {
                download.buffer.get_or_insert_default().push(frame);
            }
        } else if taker != Taker::Buffer {
            download.reader = Some((cx.waker().clone(), reader.take().map_or(now, |it| it.1)));
        } else {
            // It is woken below, but has not ceased to wait.
            download.reader.clone_from(&reader);
        }
        // The transport's body keeps only the latest waker, so a reader that waits must come again.
        let woken =
            [download.contender.take(), reader.filter(|_| taker == Taker::Buffer).map(|it| it.0)];
        if is_end {
            own.received = Received::All;
        }
        match state.completion(self.at) {
            Some(completion) => self.end(state, completion, None, now),
            None if frame.is_pending() => self.progressed(state),
            None => drop(state),
        }
        woken.into_iter().flatten().for_each(Waker::wake);
        if frame.is_pending() && taker != Taker::Buffer {
            self.register(cx.waker());
        }
        frame.map(|frame| (frame, is_end))
    }

    #[cold]
    fn fail_download(&self, cause: BoxError) {
        let error = self.upload_error().unwrap_or_else(|| match cause.downcast::<Error>() {
            Ok(ours) => *ours,
            Err(cause) => {
                let read_error = self.lock()[self.at].download.read_error;
                let meaning = read_error.map_or(ErrorKind::Other.into(), |read| read(&*cause));
                self.error(Meaning { kind: ErrorKind::ResponseBody, ..meaning }).with_cause(cause)
            }
        });
        self.fail_response(&error);
    }

    /// Ends every layer that the response has passed.
    pub(super) fn fail_response(&self, error: &Error) {
        let state = self.lock();
        let ending = (state.returned_to(self.at), Ending::Failed(error.kind()));
        self.end(state, ending, Some(error), Moment::now());
    }
}
