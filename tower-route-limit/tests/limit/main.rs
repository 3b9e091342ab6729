//! The limit layer alone, over a mock and over real hyper.

mod calls;
mod changes;
mod lifetime;
mod queue;
mod release;
mod sockets;

use http::{Request, Response};
use hyper_util::client::legacy::Client;
use testkit::{Dialer, Mock, MockHandle, TestBody, hyper_client, mock};
use tokio::task::JoinHandle;
use tower::{Layer, Service};
use tower_route_limit::{
    Connector, Error, RequestBody, ResponseBody, RouteLimit, RouteLimitLayer, Usage,
};

const API: &str = "http://api.test";

type Answer = Result<Response<ResponseBody>, Error>;

fn mocked(layer: &RouteLimitLayer) -> (RouteLimit<Mock<RequestBody>>, MockHandle<RequestBody>) {
    let (service, handle) = mock();
    (layer.layer(service), handle)
}

fn client(
    layer: &RouteLimitLayer,
    dialer: &Dialer,
) -> RouteLimit<Client<Connector<Dialer>, RequestBody>> {
    layer.layer(hyper_client(layer.connector_layer().layer(dialer.clone())))
}

/// Makes the call now, so that calls arrive in the order written, and runs it in a task.
fn start<S>(service: &S, request: Request<TestBody>) -> JoinHandle<Answer>
where
    S: Service<
            Request<TestBody>,
            Response = Response<ResponseBody>,
            Error = Error,
            Future: Send + 'static,
        > + Clone,
{
    tokio::spawn(service.clone().call(request))
}

/// A whole call, body included.
fn fetch<S>(service: &S, url: &str) -> impl Future<Output = Result<String, Error>> + Send + use<S>
where
    S: Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error, Future: Send>
        + Clone
        + Send,
{
    let (mut service, request) = (service.clone(), testkit::get(url));
    async move { testkit::read(service.call(request).await?).await }
}

/// `callers` tasks, each making `calls` calls to `url` one after another.
async fn hammer<S>(service: &S, url: &str, callers: usize, calls: usize)
where
    S: Service<Request<TestBody>, Response = Response<ResponseBody>, Error = Error, Future: Send>
        + Clone
        + Send
        + 'static,
{
    let caller = |_| {
        let calls: Vec<_> = (0..calls).map(|_| fetch(service, url)).collect();
        tokio::spawn(async move {
            for call in calls {
                call.await.unwrap();
            }
        })
    };
    futures_util::future::try_join_all((0..callers).map(caller)).await.unwrap();
}

fn usage(layer: &RouteLimitLayer) -> Usage {
    layer.handle().usage(API).unwrap()
}
