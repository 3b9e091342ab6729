//! Scripted upstreams that count what they receive, and slow connectors and resolvers.
//!
//! Everything stays on loopback or in memory. An in-memory connection still runs real hyper on both
//! ends, and works under a paused clock, which a socket does not.

mod body;
mod dialer;
pub mod frames;
pub mod grpc;
mod mock;
mod network;
mod reply;
mod resolver;
pub mod tls;
mod upstream;
mod wait;

pub use body::{BodySender, TestBody, drain, empty, full, read, streaming};
pub use dialer::{Dialer, DialerIo};
pub use mock::{Exchange, Mock, MockHandle, mock};
pub use network::{Host, Network, NetworkResolver};
pub use reply::Reply;
pub use resolver::FakeResolver;
pub use upstream::{Io, Received, Upstream, closed_port};
pub use wait::{Gauge, eventually, is_pending, ms, secs, settle};

use http::Request;
use hyper_util::client::legacy::connect::Connect;
use hyper_util::client::legacy::{Builder, Client};
use hyper_util::rt::TokioExecutor;

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A request with no body.
pub fn get(uri: impl AsRef<str>) -> Request<TestBody> {
    request("GET", uri, empty())
}

/// A POST of `body`, with no idempotency key.
pub fn post(uri: impl AsRef<str>, body: &str) -> Request<TestBody> {
    request("POST", uri, full(body.to_owned()))
}

/// Any request.
pub fn request(method: &str, uri: impl AsRef<str>, body: TestBody) -> Request<TestBody> {
    Request::builder().method(method).uri(uri.as_ref()).body(body).expect("a valid request")
}

/// Adds to a request in passing.
pub trait RequestExt {
    /// With one more header.
    fn header(self, name: &'static str, value: &str) -> Self;
    /// With one more extension.
    fn with<T: Clone + Send + Sync + 'static>(self, extension: T) -> Self;
}

impl<B> RequestExt for Request<B> {
    fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers_mut().append(name, value.parse().expect("a valid header value"));
        self
    }

    fn with<T: Clone + Send + Sync + 'static>(mut self, extension: T) -> Self {
        self.extensions_mut().insert(extension);
        self
    }
}

/// A header value made from `sample` by random edits, for property tests of parsers.
pub fn garble(rng: &mut fastrand::Rng, sample: &str) -> String {
    let mut text = sample.as_bytes().to_vec();
    for _ in 0..rng.usize(1..6) {
        let at = rng.usize(..=text.len());
        match rng.u8(..4) {
            0 => text.insert(at, rng.u8(b' '..=b'~')),
            1 => text.insert(at, rng.u8(b'0'..=b'9')),
            2 => drop(text.drain(at..rng.usize(at..=text.len()))),
            _ => drop(text.drain(..at)),
        }
    }
    String::from_utf8(text).expect("ASCII")
}

/// The builder of hyper-util's client, with its defaults.
pub fn hyper_builder() -> Builder {
    Client::builder(TokioExecutor::new())
}

/// hyper-util's client, with its defaults.
pub fn hyper_client<C: Connect + Clone, B: http_body::Body<Data: Send> + Send>(
    connector: C,
) -> Client<C, B> {
    hyper_builder().build(connector)
}

/// hyper-util's client, speaking HTTP/2 by prior knowledge.
pub fn h2_client<C: Connect + Clone, B: http_body::Body<Data: Send> + Send>(
    connector: C,
) -> Client<C, B> {
    hyper_builder().http2_only(true).build(connector)
}
