//! The layers together.

mod client;
mod cooperation;
mod diagnosis;
mod everyday;
mod extras;
mod failover;
mod figures;
mod grpc;
mod mixed;
mod overload;
mod pool;
mod promise;
mod reload;
mod replicas;
mod reqwest;
mod resends;
mod restarts;
mod runtimes;
mod secrets;
mod settings;
mod sharing;
mod stacking;
mod tls;
mod uploads;
mod waits;
mod wire;

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use hyper_util::client::legacy::connect::Connection;
use testkit::{Dialer, Network, TestBody, Upstream};
use tokio::time::Instant;
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceExt};
use tower_outbound::limit::LimitHandle;
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::{BoxError, Client, ClientBuilder, Error, ResponseBody};

const API: &str = "http://api.test";

type Answer = Result<Response<ResponseBody>, Error>;

fn over(builder: ClientBuilder, upstream: &Upstream) -> Client {
    builder.build_with_connector(Dialer::new(upstream))
}

/// A whole call, body included.
fn fetch(client: &Client, url: &str) -> impl Future<Output = Result<String, Error>> + Send + use<> {
    let call = client.send(testkit::get(url));
    async move { testkit::read(call.await?).await }
}

/// `count` calls at once.
async fn burst(client: &Client, url: &str, count: usize) -> Vec<Result<String, Error>> {
    futures_util::future::join_all((0..count).map(|_| fetch(client, url))).await
}

/// What lies below the layers, and whether it speaks HTTP/2 by prior knowledge.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Setup {
    hyper_util: bool,
    http2: bool,
}

/// `Client`, and the layers around hyper-util's client.
fn both_pools(http2: bool) -> [Setup; 2] {
    [false, true].map(|hyper_util| Setup { hyper_util, http2 })
}

fn every_setup() -> impl Iterator<Item = Setup> {
    [false, true].into_iter().flat_map(both_pools)
}

#[derive(Clone)]
struct AnyClient {
    service: BoxCloneSyncService<Request<TestBody>, Response<ResponseBody>, Error>,
    metrics: PoolMetrics,
    limits: LimitHandle,
}

impl Setup {
    fn over(self, builder: ClientBuilder, upstream: &Upstream) -> AnyClient {
        self.build(builder, Dialer::new(upstream))
    }

    fn build<C>(self, builder: ClientBuilder, connector: C) -> AnyClient
    where
        C: Service<http::Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
        C::Response: hyper::rt::Read + hyper::rt::Write + Connection + Unpin + Send + 'static,
    {
        if self.hyper_util {
            let layer = builder.into_layer();
            let transport =
                testkit::hyper_builder().http2_only(self.http2).build(layer.connector(connector));
            let service = BoxCloneSyncService::new(layer.layer(transport));
            AnyClient { service, metrics: layer.metrics().clone(), limits: layer.limits() }
        } else {
            let client =
                builder.hyper(|it| it.http2_only(self.http2)).build_with_connector(connector);
            let (metrics, limits) = (client.metrics().clone(), client.limits());
            AnyClient { service: BoxCloneSyncService::new(client), metrics, limits }
        }
    }
}

impl AnyClient {
    fn send(&self, request: Request<TestBody>) -> BoxFuture<'static, Answer> {
        Box::pin(self.service.clone().oneshot(request))
    }

    fn fetch(&self, url: &str) -> BoxFuture<'static, Result<String, Error>> {
        let call = self.send(testkit::get(url));
        Box::pin(async move { testkit::read(call.await?).await })
    }

    async fn burst(&self, url: &str, count: usize) -> Vec<Result<String, Error>> {
        futures_util::future::join_all((0..count).map(|_| self.fetch(url))).await
    }
}

/// Starts `rate` calls a second for `time`, and returns for each when it began, how long it took,
/// and whether it got a 200.
async fn traffic<F>(
    rate: u32,
    time: Duration,
    call: impl Fn() -> F,
) -> Vec<(Duration, Duration, bool)>
where
    F: Future<Output = Answer> + Send + 'static,
{
    let (start, mut calls) = (Instant::now(), Vec::new());
    while start.elapsed() < time {
        let (began, call) = (Instant::now(), call());
        calls.push(tokio::spawn(async move {
            let is_ok = match call.await {
                Ok(response) => response.status() == 200 && testkit::read(response).await.is_ok(),
                Err(_) => false,
            };
            (began - start, began.elapsed(), is_ok)
        }));
        tokio::time::sleep(Duration::from_secs(1) / rate).await;
    }
    futures_util::future::try_join_all(calls).await.unwrap()
}

fn failures(calls: &[(Duration, Duration, bool)]) -> usize {
    calls.iter().filter(|(_, _, is_ok)| !is_ok).count()
}

/// A client that finds its replicas on `network`.
fn on(network: &Network, builder: ClientBuilder) -> Client {
    builder.pool(|pool| pool.resolver(network.resolver())).build_with_connector(network.clone())
}

fn speaking(http2: bool) -> ClientBuilder {
    Client::builder().hyper(|it| it.http2_only(http2))
}
