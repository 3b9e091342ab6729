//! The server's side: reading a caller's budget, and passing it to the handler's own calls.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Request;
use tower_layer::Layer;
use tower_service::Service;

use crate::deadline::{Deadline, Scoped};
use crate::header::{self, DeadlineHeader};

/// A server layer, for axum and tonic, that makes a handler's outbound calls inherit the time that
/// its caller has left.
///
/// It reads `grpc-timeout` and Envoy's `x-envoy-expected-rq-timeout-ms`, and takes the shortest. The
/// [`Deadline`] is in the request's extensions too. The handler itself is not cancelled: its calls
/// fail, and it decides what to answer.
///
/// ```
/// # use std::time::Duration;
/// use tower_deadline::InboundDeadlineLayer;
///
/// let inbound = InboundDeadlineLayer::new(Duration::from_secs(10)).margin(Duration::from_millis(20));
/// let app: axum::Router = axum::Router::new().layer(inbound);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct InboundDeadlineLayer {
    max: Duration,
    default: Duration,
    margin: Duration,
    headers: Arc<Vec<DeadlineHeader>>,
}

impl InboundDeadlineLayer {
    /// Grants a request what it asks for, up to `max`.
    pub fn new(max: Duration) -> Self {
        Self {
            max,
            default: max,
            margin: Duration::ZERO,
            headers: Arc::new(vec![DeadlineHeader::envoy()]),
        }
    }

    /// The budget of a request with no header, or a malformed one. The default is the maximum.
    /// It does not bind the body of a [head-only](crate::Timeout::head_only) call.
    pub fn default_timeout(mut self, timeout: Duration) -> Self {
        self.default = timeout;
        self
    }

    /// Keeps `margin` back from outbound calls, so that the handler can still answer in time.
    pub fn margin(mut self, margin: Duration) -> Self {
        self.margin = margin;
        self
    }

    /// Reads `header` as well.
    pub fn header(mut self, header: DeadlineHeader) -> Self {
        Arc::make_mut(&mut self.headers).push(header);
        self
    }
}

impl<S> Layer<S> for InboundDeadlineLayer {
    type Service = InboundDeadline<S>;

    fn layer(&self, inner: S) -> InboundDeadline<S> {
        InboundDeadline { inner, layer: self.clone() }
    }
}

/// The service made by [`InboundDeadlineLayer`].
#[derive(Clone, Debug)]
pub struct InboundDeadline<S> {
    inner: S,
    layer: InboundDeadlineLayer,
}

impl<S: Service<Request<B>>, B> Service<Request<B>> for InboundDeadline<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = Scoped<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let InboundDeadlineLayer { max, default, margin, headers } = &self.layer;
        let asked = headers.iter().filter_map(|header| header.read(request.headers()));
        let asked = asked.chain(header::read_grpc(request.headers())).min();
        let deadline = Deadline::after(asked.unwrap_or(*default).min(*max).saturating_sub(*margin));
        let deadline = if asked.is_some() { deadline } else { deadline.sparing_streams() };
        let deadline = deadline.within(request.extensions().get().copied());
        request.extensions_mut().insert(deadline);
        deadline.scope(deadline.enter(|| self.inner.call(request)))
    }
}
