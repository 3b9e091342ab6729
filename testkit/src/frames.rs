//! An HTTP/2 server's side, frame by frame, for what no well-behaved library will do.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Io;

const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const STATUS_200: u8 = 0x88;

/// The error code `REFUSED_STREAM`.
pub const REFUSED_STREAM: u32 = 7;

/// One connection.
pub struct Frames(Box<dyn Io>);

impl Frames {
    /// Exchanges the prefaces.
    pub async fn accept(mut io: Box<dyn Io>) -> Self {
        _ = io.read_exact(&mut [0; 24]).await;
        let mut frames = Self(io);
        frames.write(SETTINGS, 0, 0, &[]).await;
        frames
    }

    async fn write(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let length = (payload.len() as u32).to_be_bytes();
        _ = self
            .0
            .write_all(&[&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat())
            .await;
    }

    /// Reads until a request has arrived whole, and returns its stream. `None` once closed.
    pub async fn next_request(&mut self) -> Option<u32> {
        self.read_until(|kind, flags| kind <= HEADERS && flags & END_STREAM != 0).await
    }

    /// Returns once the client has read everything that was sent so far.
    pub async fn ping(&mut self) {
        self.write(PING, 0, 0, &[0; 8]).await;
        self.read_until(|kind, _| kind == PING).await;
    }

    async fn read_until(&mut self, wanted: impl Fn(u8, u8) -> bool) -> Option<u32> {
        loop {
            let mut head = [0; 9];
            self.0.read_exact(&mut head).await.ok()?;
            let [l0, l1, l2, kind, flags, stream @ ..] = head;
            self.0
                .read_exact(&mut vec![0; u32::from_be_bytes([0, l0, l1, l2]) as usize])
                .await
                .ok()?;
            if (kind, flags) == (SETTINGS, 0) {
                self.write(SETTINGS, 1, 0, &[]).await;
            } else if wanted(kind, flags) {
                return Some(u32::from_be_bytes(stream));
            }
        }
    }

    /// Answers 200, with no body.
    pub async fn ok(&mut self, stream: u32) {
        self.write(HEADERS, END_STREAM | END_HEADERS, stream, &[STATUS_200]).await;
    }

    /// Answers 200, and leaves the stream open.
    pub async fn head(&mut self, stream: u32) {
        self.write(HEADERS, END_HEADERS, stream, &[STATUS_200]).await;
    }

    /// Answers every further request with 200, calling `count` for each.
    pub async fn serve(mut self, count: impl Fn()) {
        while let Some(stream) = self.next_request().await {
            count();
            self.ok(stream).await;
        }
    }

    /// Resets a stream.
    pub async fn reset(&mut self, stream: u32, code: u32) {
        self.write(RST_STREAM, 0, stream, &code.to_be_bytes()).await;
    }

    /// Says that no stream above `last` was or will be processed.
    pub async fn go_away(&mut self, last: u32, code: u32) {
        self.write(GOAWAY, 0, 0, &[last.to_be_bytes(), code.to_be_bytes()].concat()).await;
    }
}

impl std::fmt::Debug for Frames {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Frames")
    }
}
