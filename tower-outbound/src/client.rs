use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Request, Response, Uri};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_outbound_core::{Error, HttpBody, RequestBody, ResponseBody};
use tower_outbound_pool::{Pool, Transport};
use tower_pool_metrics::PoolMetrics;
use tower_route_limit::LimitHandle;
use tower_service::Service;

use crate::shared_stack::{SharedStack, StackFuture};
use crate::{ClientBuilder, OutboundLayer};

/// An HTTP/1.1, HTTP/2 and gRPC client with the four layers around it.
///
/// **Build it once and clone it.** Clones are cheap and share everything. A new client has a pool,
/// limits and a retry budget of its own, so one for each request limits and reuses nothing.
///
/// HTTP/2 is negotiated over TLS. Without TLS it is used for requests whose version is HTTP/2, as
/// those of tonic are.
#[derive(Clone)]
pub struct Client(Arc<Parts>);

struct Parts {
    layers: OutboundLayer,
    stack: SharedStack<Transport>,
    pool: Pool,
}

impl Client {
    /// A client with 100 calls and sockets per route, a deadline of 30 s, and three attempts.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// A client with settings of your own.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::new()
    }

    pub(crate) fn from_parts(layers: OutboundLayer, pool: Pool) -> Self {
        let transport = pool.transport().clone();
        Self(Arc::new(Parts { stack: SharedStack::new(layers.layer(transport)), layers, pool }))
    }

    /// Sends `request`, whose URI must be absolute. The call begins when the future is first polled.
    pub fn send<B: HttpBody>(
        &self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, Error>> + Send + 'static + use<B> {
        let (client, request) = (self.clone(), request.map(RequestBody::new));
        async move { client.0.stack.call(request).await }
    }

    /// Sends a GET to `uri`.
    pub fn get(
        &self,
        uri: Uri,
    ) -> impl Future<Output = Result<Response<ResponseBody>, Error>> + Send + 'static + use<> {
        let mut request = Request::new(RequestBody::default());
        *request.uri_mut() = uri;
        self.send(request)
    }

    /// Does what `ServiceExt::ready` does, without needing the request's type to be named.
    pub async fn ready(&mut self) -> Result<&mut Self, Error> {
        Ok(self)
    }

    /// Opens what connections it takes to carry `calls` calls to `uri` at once, within the limit.
    /// Over HTTP/2 that is usually one.
    pub async fn warm(&self, uri: Uri, calls: usize) -> Result<(), Error> {
        self.0.pool.warm(uri, calls).await
    }

    /// Turns new calls away, lets those that have begun end, and closes every socket. Whatever is
    /// left after `limit` fails. Says whether all had ended in time.
    pub async fn shutdown(&self, limit: Duration) -> bool {
        let is_idle = || {
            let total = self.metrics().snapshot().total;
            total.in_flight + total.waiting.unwrap_or(0) == 0
        };
        self.0.pool.shutdown_when(limit, is_idle).await
    }

    /// The figures and findings of this client and its clones.
    pub fn metrics(&self) -> &PoolMetrics {
        self.0.layers.metrics()
    }

    /// Reads and changes the limits at run time.
    pub fn limits(&self) -> LimitHandle {
        self.0.layers.limits()
    }
}

impl Default for Client {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

impl<B: HttpBody> Service<Request<B>> for Client {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        ResponseFuture { inner: self.0.stack.call(request.map(RequestBody::new)) }
    }
}

pin_project! {
    /// The future of [`Client`] as a `Service`.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture {
        #[pin]
        inner: StackFuture<Transport>,
    }
}

impl Future for ResponseFuture {
    type Output = Result<Response<ResponseBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().inner.poll(cx)
    }
}
