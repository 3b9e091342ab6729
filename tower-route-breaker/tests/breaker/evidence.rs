//! Which calls count, and as what.

use futures_util::future::join_all;
use testkit::{Reply, RequestExt, Upstream, get, ms, post, secs, streaming};
use tokio::time::{sleep, timeout};
use tower::{Layer, Service, ServiceBuilder};
use tower_deadline::DeadlineLayer;
use tower_route_breaker::{BreakerState, ErrorKind, Health, RouteBreakerLayer, Verdict};

use crate::{API, Caller, PROTOCOLS, Protocol, client, hyper};

fn touchy() -> RouteBreakerLayer {
    RouteBreakerLayer::new(0.1).min_calls(1)
}

fn is_open(layer: &RouteBreakerLayer) -> bool {
    layer.handle().state(API) == Ok(BreakerState::Open)
}

#[tokio::test(start_paused = true)]
async fn only_502_to_504_are_failures_unless_the_user_says_otherwise() {
    let strict = || {
        touchy().classify(|outcome| match outcome.health() {
            Health::ServerError => Verdict::Failure,
            _ => Verdict::of(outcome),
        })
    };
    for status in [200, 404, 429, 500, 502, 503, 504] {
        for (layer, least) in [(touchy(), 502), (strict(), 500)] {
            let upstream = Upstream::new(move |_| Reply::status(status));
            client(&layer, &upstream).send(get(API)).await.unwrap();
            assert_eq!(is_open(&layer), status >= least, "{status}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_status_counts_in_the_head_and_in_the_trailers() {
    for (code, opens) in [("0", false), ("5", false), ("8", false), ("4", true), ("14", true)] {
        for in_trailers in [false, true] {
            let upstream = Upstream::new(move |_| {
                if !in_trailers {
                    return Reply::status(200).header("grpc-status", code);
                }
                let (sender, body) = streaming();
                sender.trailer("grpc-status", code);
                Reply::ok().body(body)
            });
            let (layer, request) =
                (touchy(), post(API, "").header("content-type", "application/grpc"));
            client(&layer, &upstream).send(request).await.unwrap();
            assert_eq!(is_open(&layer), opens, "{code}, in the trailers: {in_trailers}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn cancelled_calls_and_rejections_below_are_not_evidence() {
    for protocol in PROTOCOLS {
        let upstream = Upstream::new(|_| Reply::hang());
        let (layer, below) = (touchy().classify(|_| Verdict::Failure), touchy());
        let client = layer.layer(below.layer(hyper(&upstream, protocol)));
        timeout(secs(5), client.send(get(API))).await.unwrap_err();
        below.handle().force_open(API).unwrap();
        client.send(get(API)).await.unwrap_err();
        assert!(!is_open(&layer), "{protocol:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_spent_in_a_local_queue_is_not_evidence() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(90)));
    let layer = touchy();
    let client = ServiceBuilder::new()
        .layer(DeadlineLayer::new(ms(100)))
        .layer(&layer)
        .concurrency_limit(1)
        .service(hyper(&upstream, Protocol::Http2));
    let results = join_all((0..2).map(|_| client.send(get(API)))).await;
    assert_eq!(results[1].as_ref().unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    assert_eq!((upstream.count(), is_open(&layer)), (2, false));
}

#[tokio::test(start_paused = true)]
async fn slow_calls_are_failures_if_asked_even_when_the_caller_gives_up() {
    for (delay, opens) in [(ms(90), false), (ms(110), true), (secs(60), true)] {
        let upstream = Upstream::new(move |_| Reply::ok().after(delay));
        let layer = touchy().slow_call(ms(100));
        _ = timeout(secs(1), client(&layer, &upstream).send(get(API))).await;
        assert_eq!(is_open(&layer), opens, "{delay:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_times_out_is_a_failure_only_if_the_caller_was_waiting_for_it() {
    for (protocol, reads) in PROTOCOLS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let (_sender, body) = streaming();
        let (layer, upstream) = (touchy(), Upstream::body_once(body));
        let mut client = DeadlineLayer::new(secs(1)).layer(layer.layer(hyper(&upstream, protocol)));
        let response = client.call(get(API)).await.unwrap();
        if !reads {
            sleep(secs(2)).await;
        }
        assert!(testkit::read(response).await.unwrap_err().is_timeout());
        assert_eq!(is_open(&layer), reads, "{protocol:?}");
    }
}
