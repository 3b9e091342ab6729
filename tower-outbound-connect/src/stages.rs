//! Marks inside a connector that let the steps of a dial be timed apart.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use http::Uri;
use tower_outbound_core::Phase;
use tower_outbound_core::kit::Moment;
use tower_service::Service;

use crate::dial::Dial;
use crate::io::{Role, SocketIo};
use crate::socket::SocketEvent;

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Wraps the resolver of an `HttpConnector`, so that DNS is a phase of its own.
///
/// ```
/// use hyper_util::client::legacy::connect::{HttpConnector, dns::GaiResolver};
/// # use tower_outbound_connect::{TimedResolver, TimedTcp};
///
/// let tcp = TimedTcp::new(HttpConnector::new_with_resolver(TimedResolver::new(GaiResolver::new())));
/// ```
///
/// It reports to a connector layer further out, and does nothing without one.
#[derive(Clone, Debug)]
pub struct TimedResolver<R>(R);

impl<R> TimedResolver<R> {
    /// Wraps `resolver`.
    pub fn new(resolver: R) -> Self {
        Self(resolver)
    }
}

impl<R: Service<N, Future: Send + 'static>, N> Service<N> for TimedResolver<R> {
    type Response = R::Response;
    type Error = R::Error;
    type Future = BoxFuture<Result<R::Response, R::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), R::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, name: N) -> Self::Future {
        let lookup = self.0.call(name);
        Box::pin(async move {
            let Some(dial) = Dial::current() else { return lookup.await };
            let (began, before) = (Moment::now(), dial.enter(Phase::Dns));
            let (result, socket) = (lookup.await, dial.socket());
            let event = SocketEvent::Resolved { time: began.elapsed(), failed: result.is_err() };
            socket.emit(socket.lock(), event);
            result.inspect(|_| _ = dial.enter(before))
        })
    }
}

/// Wraps the TCP connector below a TLS connector, so that TCP and TLS are phases of their own.
///
/// It reports to a connector layer further out, and does nothing without one.
#[derive(Clone, Debug)]
pub struct TimedTcp<C>(C);

impl<C> TimedTcp<C> {
    /// Wraps `connector`.
    pub fn new(connector: C) -> Self {
        Self(connector)
    }
}

impl<C: Service<Uri, Future: Send + 'static>> Service<Uri> for TimedTcp<C> {
    type Response = C::Response;
    type Error = C::Error;
    type Future = BoxFuture<Result<C::Response, C::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), C::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connect = self.0.call(uri);
        Box::pin(async move {
            let Some(dial) = Dial::current() else { return connect.await };
            timed(&dial, connect).await
        })
    }
}

async fn timed<T, E>(dial: &Dial, connect: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    dial.enter(Phase::Tcp);
    let io = connect.await?;
    dial.enter(if dial.is_secure() { Phase::Tls } else { Phase::Connect });
    Ok(io)
}

/// Wraps the TCP connector below any TLS, and sends each dial to the address that our pool chose.
///
/// The connector above it still sees the name, for the certificate. It does what [`TimedTcp`] does
/// too, and shows the pool which bytes leave below TLS.
#[derive(Clone, Debug)]
pub struct DialAddress<C>(C);

impl<C> DialAddress<C> {
    /// Wraps `connector`, which is then asked for URIs such as `http://10.0.0.7:443`.
    pub fn new(connector: C) -> Self {
        Self(connector)
    }
}

impl<C: Service<Uri, Future: Send + 'static>> Service<Uri> for DialAddress<C> {
    type Response = SocketIo<C::Response>;
    type Error = C::Error;
    type Future = BoxFuture<Result<Self::Response, C::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), C::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let dial = Dial::current();
        let address = dial.as_ref().and_then(|dial| dial.address());
        let connect =
            self.0.call(address.and_then(|it| format!("http://{it}").parse().ok()).unwrap_or(uri));
        Box::pin(async move {
            let Some(dial) = dial else { return Ok(SocketIo::new(connect.await?, Role::None)) };
            let io = timed(&dial, connect).await?;
            dial.socket().is_counted_below.store(true, Relaxed);
            Ok(SocketIo::new(io, Role::Counter(dial.socket().clone())))
        })
    }
}
