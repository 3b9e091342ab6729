//! The recorded frames of a request body.

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::Frame;
use smallvec::SmallVec;

/// Frames below this size cost more to keep apart than to copy.
const SMALL_FRAME: usize = 256;

#[derive(Default)]
pub(super) struct Tape {
    chunks: SmallVec<[Bytes; 1]>,
    /// Copied frames that come after `chunks`.
    tail: BytesMut,
    trailers: Option<HeaderMap>,
    len: usize,
}

/// How much of the tape a reader has had.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    chunk: usize,
    pub(super) bytes: usize,
    trailers: bool,
}

/// Says whether keeping `data` keeps little more memory alive than its length.
fn owns_its_buffer(data: Bytes) -> (Bytes, bool) {
    match data.try_into_mut() {
        Ok(mut data) => {
            // Reclaiming also finds the room in front of a slice.
            let roomy = data.try_reclaim(data.len() + 1);
            (data.freeze(), !roomy)
        }
        Err(shared) => (shared, false),
    }
}

impl Tape {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Records `data`, and returns it.
    ///
    /// A frame is kept by reference if it is the first, which for most bodies is all there is, or
    /// if it owns its buffer. Slices are copied: each might pin a buffer far larger than the cap.
    pub(super) fn push(&mut self, data: Bytes) -> Bytes {
        let (data, by_reference) = match (self.len, data.len()) {
            (_, 0) => return data,
            (0, _) => (data, true),
            (_, ..SMALL_FRAME) => (data, false),
            _ => owns_its_buffer(data),
        };
        self.len += data.len();
        if by_reference {
            self.seal_tail();
            self.chunks.push(data.clone());
        } else {
            self.tail.extend_from_slice(&data);
        }
        data
    }

    pub(super) fn set_trailers(&mut self, trailers: HeaderMap) {
        self.trailers = Some(trailers);
    }

    fn seal_tail(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push(self.tail.split().freeze());
        }
    }

    /// The position of a reader that has had everything.
    pub(super) fn end(&self) -> Position {
        Position { chunk: self.chunks.len(), bytes: self.len, trailers: self.trailers.is_some() }
    }

    pub(super) fn has_more(&self, position: Position) -> bool {
        position.bytes < self.len || (self.trailers.is_some() && !position.trailers)
    }

    /// The next frame for a reader that is behind.
    pub(super) fn read(&mut self, position: &mut Position) -> Option<Frame<Bytes>> {
        if position.bytes < self.len {
            self.seal_tail();
            let chunk = self.chunks[position.chunk].clone();
            position.chunk += 1;
            position.bytes += chunk.len();
            return Some(Frame::data(chunk));
        }
        let trailers = self.trailers.as_ref().filter(|_| !position.trailers)?.clone();
        position.trailers = true;
        Some(Frame::trailers(trailers))
    }
}
