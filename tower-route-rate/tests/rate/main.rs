//! The rate layer over real hyper, on a paused clock.

mod adaptive;
mod pause;
mod stated;

use std::sync::Mutex;

use futures_util::future::join_all;
use http::{Request, Response};
use hyper_util::client::legacy::Client;
use testkit::{Dialer, Reply, TestBody, Upstream, get, hyper_builder, ms, read, secs};
use tokio::time::Instant;
use tower::{Layer, Service, ServiceExt};
use tower_deadline::DeadlineLayer;
use tower_idempotent_retry::IdempotentRetryLayer;
use tower_route_rate::{
    Error, ErrorKind, RequestBody, ResponseBody, RouteRateLayer, RouteRateService,
};

const API: &str = "http://api.test";
const LIMITED: ErrorKind = ErrorKind::Rejected("rate_limited");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Http1,
    Http2,
}

const PROTOCOLS: [Protocol; 2] = [Protocol::Http1, Protocol::Http2];

type Hyper = Client<Dialer, RequestBody>;

fn over(
    protocol: Protocol,
    layer: &RouteRateLayer,
    upstream: &Upstream,
) -> RouteRateService<Hyper> {
    layer
        .layer(hyper_builder().http2_only(protocol == Protocol::Http2).build(Dialer::new(upstream)))
}

fn client(layer: &RouteRateLayer, upstream: &Upstream) -> RouteRateService<Hyper> {
    over(Protocol::Http2, layer, upstream)
}

/// Below a deadline of 30 s and the default retries.
fn stack(protocol: Protocol, layer: &RouteRateLayer, upstream: &Upstream) -> impl Caller + use<> {
    let retry = IdempotentRetryLayer::new().layer(over(protocol, layer, upstream));
    DeadlineLayer::new(secs(30)).layer(retry)
}

trait Caller:
    Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error, Future: Send>
    + Clone
    + Send
    + 'static
{
    /// Starts one whole call, body included, and gives its status.
    fn send(
        &self,
        request: Request<TestBody>,
    ) -> impl Future<Output = Result<u16, Error>> + Send + 'static {
        let call = self.clone().oneshot(request);
        let task = tokio::spawn(async move {
            let response = call.await?;
            let status = response.status().as_u16();
            read(response).await.map(|_| status)
        });
        async { task.await.unwrap() }
    }

    /// `count` GETs at once.
    async fn burst(&self, count: usize) -> Vec<Result<u16, Error>> {
        join_all((0..count).map(|_| self.send(get(API)))).await
    }
}

impl<S> Caller for S where
    S: Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error, Future: Send>
        + Clone
        + Send
        + 'static
{
}

fn successes(results: &[Result<u16, Error>]) -> usize {
    results.iter().filter(|result| matches!(result, Ok(200))).count()
}

/// When each request arrived, in milliseconds after the first.
fn arrivals(upstream: &Upstream) -> Vec<u128> {
    let seen = upstream.received();
    seen.iter().map(|it| (it.at - seen[0].at).as_millis()).collect()
}

#[derive(Clone, Copy, Debug)]
enum Meter {
    /// Holds one second's calls.
    TokenBucket,
    FixedWindow,
}

/// Answers in 15 ms, with a bare 429 past the calls a second that `quota` gives for that second.
fn metered(meter: Meter, quota: impl Fn(u64) -> u32 + Send + Sync + 'static) -> Upstream {
    let began = Instant::now();
    let state = Mutex::new((f64::from(quota(0)), secs(0)));
    Upstream::new(move |seen| {
        let ((tokens, before), now) = (&mut *state.lock().unwrap(), seen.at - began);
        let quota = f64::from(quota(now.as_secs()));
        *tokens = match meter {
            Meter::TokenBucket => quota.min(*tokens + (now - *before).as_secs_f64() * quota),
            Meter::FixedWindow if now.as_secs() > before.as_secs() => quota,
            Meter::FixedWindow => *tokens,
        };
        let is_allowed = *tokens >= 1.0;
        (*tokens, *before) = (*tokens - f64::from(u8::from(is_allowed)), now);
        Reply::status(if is_allowed { 200 } else { 429 }).after(ms(15))
    })
}
