//! A response body. It lives in the record, so that it can be dropped or read into memory while
//! its reader is elsewhere.

use std::error::Error as StdError;
use std::mem;
use std::pin::Pin;
use std::task::Waker;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use crate::error::{BoxError, Error, Meaning};
use crate::time::Moment;

pub(crate) type BoxBody = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;
pub(crate) type ErrorReader = fn(&(dyn StdError + 'static)) -> Meaning;

/// How reading a response into memory ended.
#[derive(Debug)]
pub enum Buffered {
    /// All of it is in memory.
    Complete,
    /// It is larger than the cap. What was read is kept for the reader.
    Overflow,
    /// It failed. The reader will get what came before, and then this error.
    Failed(Error),
}

#[derive(Default)]
pub(crate) struct Download {
    /// Taken out while it is polled, since no user's code may run under the record's lock.
    pub(crate) source: Option<BoxBody>,
    /// Of what `source` has left.
    pub(crate) hint: SizeHint,
    pub(crate) read_error: Option<ErrorReader>,
    pub(crate) buffer: Option<Box<Buffer>>,
    /// Present while the reader waits, with the time when it began to.
    pub(crate) reader: Option<(Waker, Moment)>,
    /// Whoever found `source` taken, to be woken when it is back.
    pub(crate) contender: Option<Waker>,
    /// When the latest frame reached the reader.
    pub(crate) read_at: Option<Moment>,
}

/// What was read on the reader's behalf.
#[derive(Default)]
pub(crate) struct Buffer {
    first: Bytes,
    /// Copied, since many small slices would each pin one of hyper's read buffers.
    rest: Vec<u8>,
    trailers: Option<HeaderMap>,
    /// Including what the reader has taken since.
    pub(crate) total: usize,
}

impl Buffer {
    pub(crate) fn push(&mut self, frame: Frame<Bytes>) {
        match frame.into_data() {
            Ok(data) => {
                self.total += data.len();
                if self.is_empty() {
                    self.first = data;
                } else {
                    self.rest.extend_from_slice(&data);
                }
            }
            Err(frame) => self.trailers = frame.into_trailers().ok(),
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Frame<Bytes>> {
        if !self.first.is_empty() {
            Some(Frame::data(mem::take(&mut self.first)))
        } else if !self.rest.is_empty() {
            Some(Frame::data(mem::take(&mut self.rest).into()))
        } else {
            self.trailers.take().map(Frame::trailers)
        }
    }

    fn len(&self) -> usize {
        self.first.len() + self.rest.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0 && self.trailers.is_none()
    }
}

impl Download {
    pub(crate) fn size_hint(&self) -> SizeHint {
        match &self.buffer {
            // An exact length would make a server that forwards this body leave out the trailers.
            Some(buffer) if buffer.trailers.is_some() => with_extra(SizeHint::new(), buffer.len()),
            Some(buffer) => with_extra(self.hint, buffer.len()),
            None => self.hint,
        }
    }
}

/// `hint`, for a body that has `extra` bytes in front.
#[inline]
pub(crate) fn with_extra(hint: SizeHint, extra: usize) -> SizeHint {
    let mut sum = SizeHint::new();
    sum.set_lower(hint.lower().saturating_add(extra as u64));
    if let Some(upper) = hint.upper() {
        sum.set_upper(upper.saturating_add(extra as u64));
    }
    sum
}
