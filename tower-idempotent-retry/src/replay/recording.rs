//! One request body, shared by the attempts that send it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::{BoxError, RequestBody};

use super::tape::{Position, Tape};

type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

#[derive(Clone)]
pub(super) struct Recording {
    shared: Arc<Mutex<Shared>>,
    /// The size hint of the whole body, so that every attempt is framed alike.
    hint: SizeHint,
}

struct Shared {
    source: RequestBody,
    /// `None` once the body has outgrown the cap or failed.
    tape: Option<Tape>,
    cap: usize,
    /// Only the readers with this number may go on. It changes while the source still streams, so
    /// that one reader alone takes frames from it.
    latest: u32,
    waiting: Option<Waker>,
}

/// The body of one attempt.
pub(super) struct Reader {
    recording: Recording,
    number: u32,
    position: Position,
    ended: bool,
}

impl Recording {
    pub(super) fn start(source: RequestBody, cap: usize) -> (Self, Reader) {
        let hint = source.size_hint();
        let shared = Shared { source, tape: Some(Tape::default()), cap, latest: 0, waiting: None };
        let recording = Self { shared: Arc::new(Mutex::new(shared)), hint };
        let reader = recording.reader(0);
        (recording, reader)
    }

    fn reader(&self, number: u32) -> Reader {
        Reader { recording: self.clone(), number, position: Position::default(), ended: false }
    }

    pub(super) fn is_complete(&self) -> bool {
        let shared = self.shared.lock();
        shared.tape.is_some() && shared.source.is_end_stream()
    }

    /// A reader from the first byte, unless bytes have gone out that were not recorded.
    pub(super) fn rewind(&self) -> Option<Reader> {
        let mut shared = self.shared.lock();
        shared.tape.as_ref()?;
        shared.latest += u32::from(!shared.source.is_end_stream());
        let (number, earlier) = (shared.latest, shared.waiting.take());
        drop(shared);
        earlier.into_iter().for_each(Waker::wake);
        Some(self.reader(number))
    }
}

impl Shared {
    /// The next frame for the latest reader, from the tape or else from the source.
    fn poll_frame(&mut self, position: &mut Position, cx: &mut Context<'_>) -> Polled {
        if let Some(frame) = self.tape.as_mut().and_then(|tape| tape.read(position)) {
            return Poll::Ready(Some(Ok(frame)));
        }
        let polled = Pin::new(&mut self.source).poll_frame(cx);
        self.waiting = polled.is_pending().then(|| cx.waker().clone());
        Poll::Ready(ready!(polled).map(|frame| match frame {
            Ok(frame) => {
                let bytes = position.bytes + frame.data_ref().map_or(0, Bytes::len);
                let frame = self.record(frame);
                *position = self.tape.as_ref().map_or(*position, Tape::end);
                position.bytes = bytes;
                Ok(frame)
            }
            Err(error) => {
                self.tape = None;
                Err(error.into())
            }
        }))
    }

    fn record(&mut self, frame: Frame<Bytes>) -> Frame<Bytes> {
        let Some(tape) = &mut self.tape else { return frame };
        match frame.into_data() {
            // The first frame is in memory whatever we do, and for many bodies it is all there is.
            Ok(data)
                if tape.len() == 0 || data.is_empty() || tape.len() + data.len() <= self.cap =>
            {
                Frame::data(tape.push(data))
            }
            Ok(data) => {
                self.tape = None;
                Frame::data(data)
            }
            Err(frame) => {
                frame
                    .trailers_ref()
                    .into_iter()
                    .for_each(|trailers| tape.set_trailers(trailers.clone()));
                frame
            }
        }
    }
}

impl Body for Reader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let this = self.get_mut();
        let mut shared = this.recording.shared.lock();
        if this.number != shared.latest {
            // An error, never an end: the server must not take part of a body for all of it.
            return Poll::Ready(Some(
                Err("a later attempt has taken over the request body".into()),
            ));
        }
        let polled = shared.poll_frame(&mut this.position, cx);
        this.ended = shared.source.is_end_stream()
            && !shared.tape.as_ref().is_some_and(|tape| tape.has_more(this.position));
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.ended
    }

    fn size_hint(&self) -> SizeHint {
        let (whole, sent) = (self.recording.hint, self.position.bytes as u64);
        let mut hint = SizeHint::new();
        hint.set_lower(whole.lower().saturating_sub(sent));
        if let Some(upper) = whole.upper() {
            hint.set_upper(upper.saturating_sub(sent));
        }
        hint
    }
}
