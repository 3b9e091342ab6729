//! A user's layer between ours that makes calls: copies of a request that failed, or its own.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use testkit::{Dialer, Reply, Upstream, get, hyper_client, ms, post, read, secs};
use tower::{Layer, Service, ServiceBuilder, service_fn};
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::RouteLimitLayer;
use tower_outbound::retry::IdempotentRetryLayer;
use tower_outbound::{
    Delivery, Error, ErrorKind, HttpService, OutboundLayer, RequestBody, ResponseBody,
};

use crate::API;

type Answer = Result<Response<ResponseBody>, Error>;

/// Takes 50 ms over `/slow`, and runs anything else without answering.
fn upstream() -> Upstream {
    Upstream::new(
        |seen| if seen.path() == "/slow" { Reply::ok().after(ms(50)) } else { Reply::close() },
    )
}

/// Offers a payment to a primary that turns it away unsent, and then sends a copy to `backup`.
fn failover(backup: &Upstream) -> impl HttpService<Body = ResponseBody, Error = Error> + use<> {
    let backup = RouteLimitLayer::new(9).layer(hyper_client(Dialer::new(backup)));
    let primary = RouteLimitLayer::new(1).max_queue(0).layer(testkit::mock().0);
    let busy = std::sync::Arc::new(std::sync::Mutex::new(primary.clone().call(get(API))));
    service_fn(move |request: Request<RequestBody>| -> BoxFuture<'static, Answer> {
        let (mut primary, mut backup, _busy) = (primary.clone(), backup.clone(), &busy);
        Box::pin(async move {
            if request.uri().path() == "/slow" {
                return backup.call(request).await;
            }
            assert_eq!(primary.call(request).await.unwrap_err().delivery(), Delivery::NeverSent);
            backup.call(post(format!("{API}/pay"), "1")).await
        })
    })
}

/// Pays through the deadline and the retry layer, and checks that it happened once.
async fn pays_once(inner: impl HttpService, backup: &Upstream, behind_a_slow_call: bool) {
    let mut stack = DeadlineLayer::new(secs(5)).layer(IdempotentRetryLayer::new().layer(inner));
    if behind_a_slow_call {
        let slow = stack.call(get(format!("{API}/slow")));
        tokio::spawn(async { read(slow.await.unwrap()).await });
    }
    let error = stack.call(post(format!("{API}/pay"), "1")).await.unwrap_err();
    let payments = backup.received().iter().filter(|seen| seen.path() == "/pay").count();
    assert_eq!((payments, error.delivery()), (1, Delivery::PossiblyProcessed));
}

#[tokio::test(start_paused = true)]
async fn a_copy_counts_as_sent_after_a_wait_for_readiness() {
    let backup = upstream();
    pays_once(ServiceBuilder::new().concurrency_limit(1).service(failover(&backup)), &backup, true)
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_counts_as_sent_below_a_limit_whether_or_not_it_queued() {
    for queued in [false, true] {
        let backup = upstream();
        pays_once(RouteLimitLayer::new(1).layer(failover(&backup)), &backup, queued).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_timed_out_in_the_queue_does_not_stand_in_the_way_of_its_copy() {
    let limit = RouteLimitLayer::new(1).queue_timeout(ms(40));
    let mut inner = limit.layer(hyper_client(Dialer::new(&upstream())));
    let slow = inner.call(get(format!("{API}/slow")));
    tokio::spawn(async { read(slow.await.unwrap()).await });
    let twice = service_fn(move |request: Request<RequestBody>| {
        let mut inner = inner.clone();
        async move {
            assert_eq!(inner.call(request).await.unwrap_err().kind(), ErrorKind::QueueTimeout);
            inner.call(get(format!("{API}/slow"))).await
        }
    });
    let response = DeadlineLayer::new(secs(5)).layer(twice).call(get(API)).await.unwrap();
    assert_eq!(read(response).await.unwrap(), "ok");
}

/// Asks for a token each time it is asked whether it is ready, and never gets one.
#[derive(Clone)]
struct AwaitsToken<S>(S);

impl<S: Service<Request<RequestBody>>> Service<Request<RequestBody>> for AwaitsToken<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        drop(self.0.call(get("http://auth.test").map(RequestBody::new)));
        Poll::Pending
    }

    fn call(&mut self, request: Request<RequestBody>) -> S::Future {
        self.0.call(request)
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_made_to_get_ready_is_no_copy() {
    let inner = AwaitsToken(RouteLimitLayer::new(1).layer(testkit::mock().0));
    let error = OutboundLayer::new().layer(inner).call(post(API, "1")).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.delivery()),
        (ErrorKind::DeadlineExceeded, Delivery::NeverSent)
    );
}
