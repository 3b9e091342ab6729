use std::time::Duration;

use bytes::Bytes;
use http::Response;

use crate::{TestBody, empty, full};

/// What an [`Upstream`](crate::Upstream) does with a request.
#[derive(Debug)]
#[must_use]
pub struct Reply {
    pub(crate) response: Option<Response<TestBody>>,
    pub(crate) delay: Option<Duration>,
    pub(crate) upload: Upload,
}

/// What becomes of the request body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Upload {
    ReadFirst,
    ReadMeanwhile,
    NeverRead,
}

impl Reply {
    /// 200, with the body `ok`.
    pub fn ok() -> Self {
        Self::status(200).text("ok")
    }

    /// `status`, with no body.
    pub fn status(status: u16) -> Self {
        let response = Response::builder().status(status).body(empty()).expect("a valid status");
        Self { response: Some(response), delay: Some(Duration::ZERO), upload: Upload::ReadFirst }
    }

    /// Reads the request, and closes the connection or resets the stream without an answer.
    pub fn close() -> Self {
        Self { response: None, ..Self::ok() }
    }

    /// Reads the request, and never answers.
    pub fn hang() -> Self {
        Self { delay: None, ..Self::ok() }
    }

    /// With a body of known length.
    pub fn text(self, data: impl Into<Bytes>) -> Self {
        self.body(full(data))
    }

    /// With any body.
    pub fn body(self, body: TestBody) -> Self {
        Self { response: self.response.map(|response| response.map(|_| body)), ..self }
    }

    /// With one more header.
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        if let Some(response) = &mut self.response {
            response.headers_mut().append(name, value.parse().expect("a valid header value"));
        }
        self
    }

    /// Only after `delay`.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay: Some(delay), ..self }
    }

    /// Answers at once, and reads the request body meanwhile.
    pub fn early(self) -> Self {
        Self { upload: Upload::ReadMeanwhile, ..self }
    }

    /// Answers at once, and neither reads nor drops the request body.
    pub fn without_reading(self) -> Self {
        Self { upload: Upload::NeverRead, ..self }
    }
}
