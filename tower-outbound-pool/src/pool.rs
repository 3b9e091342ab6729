//! The pool as a tower service.

use std::fmt;
use std::future::ready;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::join_all;
use http::uri::Scheme;
use http::{Request, Response, Uri, Version};
use hyper::body::Incoming;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::Connection;
use tower_outbound_connect::internal::{ReportedFuture, is_plain};
use tower_outbound_connect::{ADAPTER, Protocol};
use tower_outbound_core::kit::{
    self, Action, Attempt, Call, Moment, Policy, PolicyService, RouteTable,
};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{
    BoxError, Delivery, Error, ErrorKind, HttpBody, Phase, RequestBody, ResponseBody, Route,
};
use tower_service::Service;

use crate::builder::PoolBuilder;
use crate::connection::opener;
use crate::origin::{Common, Origin};
use crate::replicas::Wish;
use crate::{exchange, request};

const SHUTTING_DOWN: ErrorKind = ErrorKind::Rejected("shutting_down");
const NOTICEABLE_WAIT: Duration = Duration::from_millis(5);
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// An HTTP/1.1 and HTTP/2 client that picks the replica and the connection for each request.
///
/// Clones share their connections. When the last is dropped, each closes once its calls have ended.
#[derive(Clone, Debug)]
pub struct Pool(PolicyService<BeginCall, Transport>);

/// The future of [`Pool`].
pub type ResponseFuture = kit::ResponseFuture<BeginCall, ReportedFuture>;

/// Gives a request its call, for a pool that is used with no layer above it.
#[derive(Debug)]
#[allow(unreachable_pub, reason = "it is part of a public future")]
pub struct BeginCall;

impl Policy for BeginCall {
    type State = ();

    fn before(self: &Arc<Self>, call: &Call, request: &mut Request<RequestBody>) -> Action<()> {
        // A service above, such as a `Buffer`, may have kept the request. That is no wait for the server.
        let report = call.report();
        if report.phase() == Phase::Send && report.spent(Phase::Send) >= Some(NOTICEABLE_WAIT) {
            let attempt = request.body().attempt();
            attempt.into_iter().for_each(|it| {
                [Phase::Ready, Phase::Send].into_iter().for_each(|phase| it.enter(phase))
            });
        }
        Action::go(())
    }

    fn adapter(&self) -> Option<&'static Adapter> {
        Some(&ADAPTER)
    }
}

/// The pool without that step, for use directly below one of our layers.
#[derive(Clone)]
pub struct Transport(Arc<Origins>);

struct Origins {
    common: Arc<Common>,
    /// By whether HTTP/2 is known beforehand, and whether the name ends in a dot.
    tables: [[RouteTable<Origin>; 2]; 2],
    shutdown_at: OnceLock<Moment>,
    is_aborted: AtomicBool,
}

impl PoolBuilder {
    /// Builds the pool over any hyper connector.
    pub fn build<C>(self, connector: C) -> Pool
    where
        C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
        C::Response: Read + Write + Connection + Unpin + Send + 'static,
    {
        let mut config = self.0;
        if is_plain::<C::Response>() {
            config
                .lacks_tls
                .get_or_insert_with(|| "the URI is https, and the connector has no TLS".into());
        }
        let config = Arc::new(config);
        let common = Arc::new(Common { open: opener(connector, config.clone()), config });
        let (tables, shutdown_at, is_aborted) = Default::default();
        let origins = Origins { common, tables, shutdown_at, is_aborted };
        Pool(PolicyService::new(Arc::new(BeginCall), Transport(Arc::new(origins))))
    }
}

impl Pool {
    /// A pool with the default settings over any hyper connector.
    pub fn new<C>(connector: C) -> Self
    where
        C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
        C::Response: Read + Write + Connection + Unpin + Send + 'static,
    {
        Self::builder().build(connector)
    }

    /// A pool with settings of your own.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    #[doc(hidden)]
    pub fn transport(&self) -> &Transport {
        self.0.get_ref()
    }

    /// Opens what connections it takes to carry `calls` calls to `uri` at once, within any socket
    /// cap. Over HTTP/2 that is usually one.
    pub async fn warm(&self, uri: Uri, calls: usize) -> Result<(), Error> {
        let (origins, mut request) = (&self.transport().0, Request::new(()));
        *request.uri_mut() = uri;
        let route = Route::from_uri(request.uri());
        let origin = origins
            .of(&mut request, None)
            .map_err(|(kind, note)| Error::unsent(kind, route, Phase::Connect).with_note(note))?;
        let hold = async |_| {
            let checkout = origin.check_out(Wish::default(), None).await?;
            Ok(Held(&origin, checkout))
        };
        join_all((0..calls).map(hold)).await.into_iter().try_for_each(|held| held.map(drop))
    }

    /// Turns new calls away, lets those that have begun end, and closes every socket. Whatever is
    /// left after `limit` fails. Says whether all had ended in time.
    pub async fn shutdown(&self, limit: Duration) -> bool {
        self.shutdown_when(limit, || true).await
    }

    /// The same, for a client that knows of calls which have not yet reached the pool.
    #[doc(hidden)]
    pub async fn shutdown_when(&self, limit: Duration, is_idle: impl Fn() -> bool) -> bool {
        let (origins, now) = (&self.transport().0, Moment::now());
        origins.shutdown_at.get_or_init(|| now);
        let is_drained = || origins.all().all(|origin| origin.change(|state| state.is_drained()));
        while Moment::now() < now + limit {
            // Until then, calls that wait above the pool can still use its connections.
            if is_idle() {
                origins.all().for_each(|origin| origin.start_draining());
                if is_drained() {
                    return true;
                }
            }
            tokio::time::sleep(DRAIN_CHECK_INTERVAL.min(now + limit - Moment::now())).await;
        }
        let has_ended = is_idle() && is_drained();
        origins.is_aborted.store(true, SeqCst);
        origins.all().for_each(|origin| origin.abort(SHUTTING_DOWN));
        has_ended
    }
}

/// Keeps a connection from the other calls of `warm`.
struct Held<'a>(&'a Arc<Origin>, Option<crate::origin::Checkout>);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.1
            .take()
            .into_iter()
            .for_each(|checkout| self.0.change(|state| state.give_back(checkout)));
    }
}

impl Origins {
    fn all(&self) -> impl Iterator<Item = Arc<Origin>> {
        self.tables.iter().flatten().flat_map(RouteTable::states)
    }

    /// The origin of `request`, or why it is refused.
    #[inline]
    fn of<B>(
        &self,
        request: &mut Request<B>,
        attempt: Option<&Attempt>,
    ) -> Result<Arc<Origin>, (ErrorKind, &str)> {
        request::check(request).map_err(|problem| (ErrorKind::InvalidRequest, problem))?;
        if let Some(shutdown_at) = self.shutdown_at.get() {
            let age = attempt.map(|it| (it.started(), it.started().elapsed()));
            let began_before =
                age.is_some_and(|(began, age)| began <= *shutdown_at && !age.is_zero());
            if !began_before || self.is_aborted.load(SeqCst) {
                return Err((SHUTTING_DOWN, "no new calls are taken"));
            }
        }
        let (uri, config) = (request.uri(), &self.common.config);
        let is_http = uri.scheme() == Some(&Scheme::HTTP);
        if let Some(problem) =
            config.lacks_tls.as_ref().filter(|_| matches!(uri.scheme_str(), Some("https" | "wss")))
        {
            return Err((ErrorKind::Connect, problem));
        }
        // Without TLS nothing negotiates HTTP/2, so a request that is marked so gets it beforehand.
        let is_http2 =
            config.hyper.is_http2_only || (is_http && request.version() == Version::HTTP_2);
        let authority = uri.authority().map_or("", |it| it.as_str());
        let ends_in_dot = authority
            .trim_end_matches(|it: char| it.is_ascii_digit())
            .trim_end_matches(':')
            .ends_with('.');
        let route = attempt
            .map_or_else(|| std::borrow::Cow::Owned(Route::from_uri(uri)), |it| it.route(uri));
        let protocol = if is_http2 { Protocol::Http2 } else { Protocol::Http1 };
        let make = || Origin::new(self.common.clone(), uri, route.as_ref().clone(), protocol);
        Ok(self.tables[usize::from(is_http2)][usize::from(ends_in_dot)].get_or_insert(&route, make))
    }
}

impl Drop for Origins {
    fn drop(&mut self) {
        self.all().for_each(|origin| origin.start_draining());
    }
}

impl<B: HttpBody> Service<Request<B>> for Pool {
    type Response = Response<ResponseBody>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        self.0.call(request)
    }
}

impl Service<Request<RequestBody>> for Transport {
    type Response = Response<Incoming>;
    type Error = Error;
    type Future = ReportedFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<RequestBody>) -> ReportedFuture {
        let attempt = request.body().attempt().expect("the layer above has begun the call").clone();
        attempt.set_delivery(Delivery::NeverSent);
        match self.0.of(&mut request, Some(&attempt)) {
            Ok(origin) => ReportedFuture::new(exchange::send(origin, attempt, request)),
            Err((kind, note)) => {
                ReportedFuture::new(ready(Err(attempt.error(kind).with_note(note))))
            }
        }
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}
