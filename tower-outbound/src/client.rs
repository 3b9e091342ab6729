use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Request, Response, Uri};
use pin_project_lite::pin_project;
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::{Error, HttpBody, RequestBody, ResponseBody};
use tower_pool_metrics::PoolMetrics;
use tower_route_breaker::BreakerHandle;
use tower_route_limit::LimitHandle;
use tower_service::Service;

use crate::defaults::Defaults;
use crate::extras::{Bottom, Stack};
use crate::shared_service::SharedService;
use crate::{ClientBuilder, OutboundLayer};

type StackFuture = <Stack as Service<Request<RequestBody>>>::Future;

/// An HTTP/1.1, HTTP/2 and gRPC client with limits, a deadline, retries, metrics and a pool.
///
/// **Build it once and clone it.** Clones are cheap and share everything. A new client has a pool,
/// limits and a retry budget of its own, so one for each request limits and reuses nothing.
///
/// HTTP/2 is negotiated over TLS. Without TLS it is used for requests whose version is HTTP/2, as
/// those of tonic are.
#[derive(Clone)]
pub struct Client(Arc<Parts>);

struct Parts {
    stack: SharedService<Stack>,
    defaults: Defaults,
    metrics: PoolMetrics,
    bottom: Bottom,
    layers: Mutex<OutboundLayer>,
    /// Locked for the whole of a reload.
    #[cfg(feature = "serde")]
    reloadable: Mutex<(crate::settings::Applied, crate::extras::Extras)>,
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

    pub(crate) fn from_parts(
        builder: ClientBuilder,
        layers: OutboundLayer,
        bottom: Bottom,
    ) -> Self {
        Self(Arc::new(Parts {
            stack: SharedService::new(builder.extras.stack(&layers, &bottom)),
            defaults: builder.defaults,
            metrics: layers.metrics.clone(),
            bottom,
            layers: Mutex::new(layers),
            #[cfg(feature = "serde")]
            reloadable: Mutex::new((builder.applied, builder.extras)),
        }))
    }

    pub(crate) fn defaults(&self) -> &Defaults {
        &self.0.defaults
    }

    #[inline]
    pub(crate) fn start(&self, mut request: Request<RequestBody>) -> StackFuture {
        self.0.defaults.apply(&mut request);
        self.0.stack.call(request)
    }

    /// Sends `request`, whose URI must be absolute unless there is a base URL. The call begins when the future is first polled.
    pub fn send<B: HttpBody>(
        &self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<ResponseBody>, Error>> + Send + 'static + use<B> {
        let (client, request) = (self.clone(), request.map(RequestBody::new));
        async move { client.start(request).await }
    }

    /// Sends a GET to `uri`. [`get_url`](Self::get_url) takes text, and can add to the request.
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
        let Bottom::Pool(pool) = &self.0.bottom else { return Ok(()) };
        pool.warm(uri, calls).await
    }

    /// Turns new calls away, lets those that have begun end, and closes every socket. Whatever is
    /// left after `limit` fails. Says whether all had ended in time.
    ///
    /// A client that was built over a service has no pool, and only says whether it is idle.
    pub async fn shutdown(&self, limit: Duration) -> bool {
        let is_idle = || {
            let total = self.metrics().snapshot().total;
            total.in_flight + total.waiting.unwrap_or(0) == 0
        };
        let Bottom::Pool(pool) = &self.0.bottom else { return is_idle() };
        pool.shutdown_when(limit, is_idle).await
    }

    /// The figures and findings of this client and its clones.
    pub fn metrics(&self) -> &PoolMetrics {
        &self.0.metrics
    }

    /// Reads and changes the limits at run time.
    pub fn limits(&self) -> LimitHandle {
        self.0.layers.lock().limits()
    }

    /// Reads the breakers, and forces them open or closed. `None` if none is set.
    pub fn breakers(&self) -> Option<BreakerHandle> {
        self.0.layers.lock().breakers()
    }

    /// Replaces the [`settings`](ClientBuilder::settings) that it was built with. Calls in flight
    /// keep the old ones, and no socket is closed. If it fails, nothing has changed.
    ///
    /// The `deadline`, `retry`, `breaker` and `rate` tables can change freely, and a layer whose
    /// keys change starts afresh. Of the other keys, only `calls` and `total_calls` can.
    #[cfg(feature = "serde")]
    pub fn reload(
        &self,
        settings: &crate::Settings,
    ) -> Result<(), tower_outbound_core::InvalidSetting> {
        let (applied, extras) = &mut *self.0.reloadable.lock();
        let current = self.0.layers.lock().clone();
        let layers = applied.reload(&current, settings)?;
        self.0.stack.replace(extras.stack(&layers, &self.0.bottom));
        *self.0.layers.lock() = layers;
        Ok(())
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
        ResponseFuture { inner: self.start(request.map(RequestBody::new)) }
    }
}

pin_project! {
    /// The future of [`Client`] as a `Service`.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture {
        #[pin]
        inner: StackFuture,
    }
}

impl Future for ResponseFuture {
    type Output = Result<Response<ResponseBody>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().inner.poll(cx)
    }
}
