//! Marks inside a connector that let the steps of a dial be timed apart.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::Uri;
use tower_service::Service;

use super::Dial;
use crate::Phase;
use crate::time::Moment;

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Wraps the resolver of an `HttpConnector`, so that DNS is a phase of its own.
///
/// ```
/// use hyper_util::client::legacy::connect::{HttpConnector, dns::GaiResolver};
/// # use tower_outbound_core::{TimedResolver, TimedTcp};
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
            let addresses = lookup.await?;
            dial.resolved(began.elapsed());
            dial.enter(before);
            Ok(addresses)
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
            dial.enter(Phase::Tcp);
            let io = connect.await?;
            dial.enter(if dial.is_secure() { Phase::Tls } else { Phase::Connect });
            Ok(io)
        })
    }
}
