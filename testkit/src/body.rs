use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body, Frame};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full};
use tokio::sync::mpsc;

/// The body of test requests and responses.
pub type TestBody = BoxBody<Bytes, io::Error>;

/// No body.
pub fn empty() -> TestBody {
    Empty::new().map_err(|never| match never {}).boxed()
}

/// A body of known length.
pub fn full(data: impl Into<Bytes>) -> TestBody {
    Full::new(data.into()).map_err(|never| match never {}).boxed()
}

type Item = io::Result<Frame<Bytes>>;

/// A body of unknown length that ends when its sender is dropped.
pub fn streaming() -> (BodySender, TestBody) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (BodySender(sender), Streaming(receiver).boxed())
}

/// Feeds a [`streaming`] body.
#[derive(Debug)]
pub struct BodySender(mpsc::UnboundedSender<Item>);

impl BodySender {
    /// Sends a data frame.
    pub fn data(&self, data: impl Into<Bytes>) {
        _ = self.0.send(Ok(Frame::data(data.into())));
    }

    /// Ends the body with one trailer.
    pub fn trailer(self, name: &'static str, value: &str) {
        let trailers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        _ = self.0.send(Ok(Frame::trailers(trailers)));
    }

    /// Ends the body with an error.
    pub fn fail(self, error: io::Error) {
        _ = self.0.send(Err(error));
    }

    /// Whether the body has been dropped.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

struct Streaming(mpsc::UnboundedReceiver<Item>);

impl Body for Streaming {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        self.0.poll_recv(cx)
    }
}

/// The whole body of `response`, as text.
pub async fn read<B: Body>(response: Response<B>) -> Result<String, B::Error> {
    Ok(String::from_utf8_lossy(&response.into_body().collect().await?.to_bytes()).into_owned())
}

/// Reads `body` to its end without keeping it, and returns its length.
pub async fn drain<B: Body<Data = Bytes>>(body: B) -> Result<usize, B::Error> {
    let (mut body, mut length) = (pin!(body), 0);
    while let Some(frame) = body.frame().await {
        length += frame?.data_ref().map_or(0, Bytes::len);
    }
    Ok(length)
}
