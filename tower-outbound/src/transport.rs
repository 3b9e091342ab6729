//! hyper-util's client, with the connector's type hidden.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::uri::Scheme;
use http::{Request, Response, Version};
use hyper_util::client::legacy::connect::Connect;
use hyper_util::client::legacy::{Builder, Client, Error, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower_outbound_core::RequestBody;
use tower_service::Service;

/// gRPC servers by default close a connection that pings more often than every five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(5 * 60 + 5);

pub(crate) fn default_builder() -> Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_INTERVAL);
    builder
}

#[derive(Clone)]
pub(crate) struct Transport(Arc<dyn Fn(Request<RequestBody>) -> ResponseFuture + Send + Sync>);

impl Transport {
    /// Sockets are closed by the limit layer after `idle_timeout`. The pool's own timer only has
    /// to clear away what that leaves behind.
    pub(crate) fn new<C>(
        mut builder: Builder,
        idle_timeout: Duration,
        connector: impl Fn() -> C,
    ) -> Self
    where
        C: Connect + Clone + Send + Sync + 'static,
    {
        const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
        builder.pool_idle_timeout(idle_timeout.min(YEAR) + Duration::from_secs(1));
        let negotiating = builder.build(connector());
        // Without TLS nothing negotiates HTTP/2, so a request that needs it, as every gRPC call
        // does, takes a pool of its own.
        let prior_knowledge = builder.http2_only(true).build(connector());
        Self(Arc::new(move |request| {
            if request.version() == Version::HTTP_2 && request.uri().scheme() == Some(&Scheme::HTTP)
            {
                prior_knowledge.request(request)
            } else {
                negotiating.request(request)
            }
        }))
    }
}

impl Service<Request<RequestBody>> for Transport {
    type Response = Response<hyper::body::Incoming>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<RequestBody>) -> ResponseFuture {
        self.0(request)
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}
