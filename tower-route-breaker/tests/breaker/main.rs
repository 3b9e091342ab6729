//! The breaker over real hyper, on a paused clock.

mod evidence;
mod outage;
mod settings;

use std::time::Duration;

use http::{Request, Response};
use hyper_util::client::legacy::Client;
use testkit::{Dialer, TestBody, Upstream, get, hyper_builder, read};
use tower::{Layer, Service, ServiceExt};
use tower_route_breaker::{
    Error, ErrorKind, RequestBody, ResponseBody, RouteBreakerLayer, RouteBreakerService,
};

const API: &str = "http://api.test";
const OPEN: ErrorKind = ErrorKind::Rejected("breaker_open");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Http1,
    Http2,
}

const PROTOCOLS: [Protocol; 2] = [Protocol::Http1, Protocol::Http2];

type Hyper = Client<Dialer, RequestBody>;

fn hyper(upstream: &Upstream, protocol: Protocol) -> Hyper {
    hyper_builder().http2_only(protocol == Protocol::Http2).build(Dialer::new(upstream))
}

fn client(layer: &RouteBreakerLayer, upstream: &Upstream) -> RouteBreakerService<Hyper> {
    layer.layer(hyper(upstream, Protocol::Http2))
}

trait Caller:
    Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error, Future: Send>
    + Clone
    + Send
    + 'static
{
    /// The status of one whole call, body included.
    fn send(
        &self,
        request: Request<TestBody>,
    ) -> impl Future<Output = Result<u16, Error>> + Send + 'static {
        let call = self.clone().oneshot(request);
        async move {
            let response = call.await?;
            let status = response.status().as_u16();
            read(response).await.map(|_| status)
        }
    }

    /// How many of `count` GETs, one after another, the breaker rejects.
    async fn rejected_of(&self, count: usize, uri: &str) -> usize {
        let mut rejected = 0;
        for _ in 0..count {
            rejected += usize::from(self.send(get(uri)).await.is_err_and(|it| it.kind() == OPEN));
        }
        rejected
    }

    /// Starts 100 GETs a second for `length`, and says of each whether it succeeded.
    async fn traffic(&self, uri: &str, length: Duration) -> Vec<bool> {
        let (mut ticks, mut calls) = (tokio::time::interval(testkit::ms(10)), Vec::new());
        for _ in 0..length.as_millis() / 10 {
            ticks.tick().await;
            calls.push(tokio::spawn(self.send(get(uri))));
        }
        let results = futures_util::future::join_all(calls).await;
        results.into_iter().map(|result| matches!(result.unwrap(), Ok(200))).collect()
    }
}

impl<S> Caller for S where
    S: Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error, Future: Send>
        + Clone
        + Send
        + 'static
{
}
