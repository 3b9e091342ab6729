//! What the server is told.

use std::time::Duration;

use http::Request;
use testkit::{RequestExt, TestBody, get, ms, post, secs};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_deadline::{Deadline, DeadlineHeader, DeadlineLayer, InboundDeadlineLayer, Timeout};

use crate::{API, failure, mocked};

const ENVOY: &str = "x-envoy-upstream-rq-timeout-ms";

fn grpc() -> Request<TestBody> {
    post(API, "").header("content-type", "application/grpc+proto")
}

async fn told(layer: &DeadlineLayer, request: Request<TestBody>, header: &str) -> Option<String> {
    let (mut service, mut inner) = mocked(layer.clone());
    let _call = service.call(request);
    Some(inner.next().await.request.headers().get(header)?.to_str().unwrap().to_owned())
}

#[tokio::test(start_paused = true)]
async fn only_grpc_calls_are_told_by_default() {
    let layer = DeadlineLayer::new(ms(200));
    assert_eq!(told(&layer, grpc(), "grpc-timeout").await.unwrap(), "200000u");
    assert_eq!(told(&layer, get(API), "grpc-timeout").await, None);
    assert_eq!(told(&layer, get(API), ENVOY).await, None);
    assert_eq!(told(&layer.propagate_grpc(false), grpc(), "grpc-timeout").await, None);
}

#[tokio::test(start_paused = true)]
async fn a_shorter_header_of_the_callers_wins() {
    let layer = DeadlineLayer::new(ms(200)).propagate(DeadlineHeader::envoy());
    for (theirs, sent) in [("50", "50"), ("900", "200"), ("0", "200"), ("soon", "200")] {
        assert_eq!(told(&layer, get(API).header(ENVOY, theirs), ENVOY).await.unwrap(), sent);
    }
    for (theirs, sent) in [("50m", "50m"), ("9S", "200000u")] {
        assert_eq!(
            told(&layer, grpc().header("grpc-timeout", theirs), "grpc-timeout").await.unwrap(),
            sent
        );
    }
    let (mut service, _inner) = mocked(layer);
    assert_eq!(failure(&mut service, grpc().header("grpc-timeout", "50m")).await.1, ms(50));
}

#[tokio::test(start_paused = true)]
async fn a_fraction_of_a_millisecond_is_not_rounded_to_no_limit() {
    let layer = DeadlineLayer::new(Duration::from_micros(300)).propagate(DeadlineHeader::envoy());
    assert_eq!(told(&layer, get(API), ENVOY).await.unwrap(), "1");
}

#[tokio::test(start_paused = true)]
async fn a_head_only_deadline_is_never_sent_but_an_inherited_one_is() {
    let layer = DeadlineLayer::new(ms(200)).attempt_timeout(ms(100));
    let stream = || grpc().with(Timeout::head_only());
    assert_eq!(told(&layer, stream(), "grpc-timeout").await, None);
    assert_eq!(
        told(&layer, stream().with(Deadline::after(secs(9))), "grpc-timeout").await.unwrap(),
        "9000000u"
    );
}

#[tokio::test(start_paused = true)]
async fn any_budget_survives_the_trip_through_grpc_timeout() {
    let server = InboundDeadlineLayer::new(Duration::MAX)
        .layer(service_fn(async |_| Deadline::current().ok_or(())));
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let budget = Duration::from_nanos((rng.u64(..1 << 59) >> rng.u32(..59)).max(1));
        let value = told(&DeadlineLayer::new(budget), grpc(), "grpc-timeout").await.unwrap();
        let read = server
            .clone()
            .oneshot(get(API).header("grpc-timeout", &value))
            .await
            .unwrap()
            .remaining();
        assert!(
            value.len() <= 9 && read >= budget && read - budget <= budget / 99_999,
            "{budget:?} as {value}"
        );
    }
}
