//! Making a request again: its head is copied, and its body is recorded as it streams.

mod head;
mod recording;
mod tape;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use tower_outbound_core::{HttpBody, RequestBody};

use head::Head;
use recording::Recording;

/// A request extension that makes the body of each later attempt, for streams larger than the
/// replay buffer. Nothing is recorded then.
///
/// ```
/// use http_body_util::Full;
/// use tower_idempotent_retry::BodyFactory;
///
/// let data = bytes::Bytes::from(vec![0; 5 << 20]);
/// let body = move || Full::new(data.clone());
/// let upload = http::Request::put("https://store.test/blob")
///     .extension(BodyFactory::new(body.clone()))
///     .body(body());
/// ```
#[derive(Clone)]
pub struct BodyFactory(Arc<dyn Fn() -> RequestBody + Send + Sync>);

impl BodyFactory {
    /// `make` must give the same bytes as the request's own body, each time.
    pub fn new<B: HttpBody>(make: impl Fn() -> B + Send + Sync + 'static) -> Self {
        Self(Arc::new(move || RequestBody::new(make())))
    }
}

impl fmt::Debug for BodyFactory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BodyFactory")
    }
}

/// What it takes to make a request again.
pub(crate) struct Replay {
    head: Head,
    body: Source,
}

enum Source {
    InMemory(Bytes),
    Recorded(Recording),
    Factory(BodyFactory),
}

impl Replay {
    /// Copies the head of `request`, and makes its body record up to `cap` bytes as it is sent.
    #[inline]
    pub(crate) fn of(request: &mut Request<RequestBody>, cap: usize) -> Option<Self> {
        let head = Head::of(request)?;
        let body = if let Some(factory) = request.extensions().get::<BodyFactory>() {
            Source::Factory(factory.clone())
        } else if let Some(bytes) = request.body().as_bytes() {
            Source::InMemory(bytes.clone())
        } else {
            let (recording, reader) = Recording::start(request.body_mut().take_content(), cap);
            request.body_mut().set_content(reader);
            Source::Recorded(recording)
        };
        Some(Self { head, body })
    }

    /// Whether the request can be made again without cutting off an upload in progress.
    pub(crate) fn is_complete(&self) -> bool {
        match &self.body {
            Source::Recorded(recording) => recording.is_complete(),
            Source::InMemory(_) | Source::Factory(_) => true,
        }
    }

    /// The request for another attempt, unless its body can no longer be had. From here on, the
    /// earlier attempt gets no more of a body that is still streaming.
    pub(crate) fn request(&self) -> Option<Request<RequestBody>> {
        let request = self.head.to_request()?;
        let body = match &self.body {
            Source::InMemory(bytes) => bytes.clone().into(),
            Source::Recorded(recording) => RequestBody::new(recording.rewind()?),
            Source::Factory(factory) => factory.0(),
        };
        Some(request.map(|()| body))
    }
}
