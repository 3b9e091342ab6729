//! One request body, shared by the attempts that send it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::{BoxError, RequestBody};

use super::tape::{Position, Tape};

pub(super) struct Recording(Arc<Mutex<Shared>>);

struct Shared {
    source: RequestBody,
    /// `None` once the body has outgrown the cap or failed.
    tape: Option<Tape>,
    cap: usize,
    /// The size hint of the whole body, so that every attempt is framed alike.
    hint: SizeHint,
    /// Only the readers with this number may go on. It changes while the source still streams, so
    /// that one reader alone takes frames from it.
    latest: u32,
    waiting: Option<Waker>,
}

/// The body of one attempt.
pub(super) struct Reader {
    shared: Arc<Mutex<Shared>>,
    number: u32,
    position: Position,
}

impl Recording {
    pub(super) fn start(source: RequestBody, cap: usize) -> (Self, Reader) {
        let hint = source.size_hint();
        let shared =
            Shared { source, tape: Some(Tape::default()), cap, hint, latest: 0, waiting: None };
        let shared = Arc::new(Mutex::new(shared));
        (Self(shared.clone()), Reader { shared, number: 0, position: Position::default() })
    }

    pub(super) fn is_complete(&self) -> bool {
        let shared = self.0.lock();
        shared.tape.is_some() && shared.source.is_end_stream()
    }

    /// A reader from the first byte, unless bytes have gone out that were not recorded.
    pub(super) fn rewind(&self) -> Option<Reader> {
        let mut shared = self.0.lock();
        shared.tape.as_ref()?;
        shared.latest += u32::from(!shared.source.is_end_stream());
        let (number, earlier) = (shared.latest, shared.waiting.take());
        drop(shared);
        earlier.into_iter().for_each(Waker::wake);
        Some(Reader { shared: self.0.clone(), number, position: Position::default() })
    }
}

impl Shared {
    fn record(&mut self, frame: Frame<Bytes>) -> Frame<Bytes> {
        let Some(tape) = &mut self.tape else { return frame };
        match frame.into_data() {
            Ok(data) if tape.len() + data.len() <= self.cap => Frame::data(tape.push(data)),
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

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let mut shared = this.shared.lock();
        if this.number != shared.latest {
            // An error, never an end: the server must not take part of a body for all of it.
            return Poll::Ready(Some(
                Err("a later attempt has taken over the request body".into()),
            ));
        }
        if let Some(frame) = shared.tape.as_mut().and_then(|tape| tape.read(&mut this.position)) {
            return Poll::Ready(Some(Ok(frame)));
        }
        let polled = Pin::new(&mut shared.source).poll_frame(cx);
        shared.waiting = polled.is_pending().then(|| cx.waker().clone());
        Poll::Ready(ready!(polled).map(|frame| match frame {
            Ok(frame) => {
                let bytes = this.position.bytes + frame.data_ref().map_or(0, Bytes::len);
                let frame = shared.record(frame);
                this.position = shared.tape.as_ref().map_or(this.position, Tape::end);
                this.position.bytes = bytes;
                Ok(frame)
            }
            Err(error) => {
                shared.tape = None;
                Err(error.into())
            }
        }))
    }

    fn is_end_stream(&self) -> bool {
        let shared = self.shared.lock();
        shared.source.is_end_stream()
            && self.number == shared.latest
            && !shared.tape.as_ref().is_some_and(|tape| tape.has_more(self.position))
    }

    fn size_hint(&self) -> SizeHint {
        let (whole, sent) = (self.shared.lock().hint, self.position.bytes as u64);
        let mut hint = SizeHint::new();
        hint.set_lower(whole.lower().saturating_sub(sent));
        if let Some(upper) = whole.upper() {
            hint.set_upper(upper.saturating_sub(sent));
        }
        hint
    }
}
