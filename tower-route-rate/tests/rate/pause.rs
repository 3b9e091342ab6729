//! `Retry-After`, and gRPC's pushback.

use futures_util::future::join_all;
use testkit::{Reply, RequestExt, Upstream, get, ms, post, secs};
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_deadline::DeadlineLayer;
use tower_route_rate::{Delivery, RouteRateLayer};

use crate::{API, Caller, LIMITED, PROTOCOLS, arrivals, client, stack, successes};

fn adaptive() -> RouteRateLayer {
    RouteRateLayer::default().adaptive(true)
}

fn refusing_once(reply: impl Fn() -> Reply + Send + Sync + 'static) -> Upstream {
    Upstream::new(move |seen| if seen.index == 0 { reply() } else { Reply::ok() })
}

#[tokio::test(start_paused = true)]
async fn calls_that_arrive_in_a_pause_wait_it_out_and_resume_gradually() {
    for (protocol, status) in PROTOCOLS.into_iter().flat_map(|it| [(it, 429), (it, 503)]) {
        for layer in [adaptive(), RouteRateLayer::new(1000, secs(1)).burst(1000)] {
            let ends = Instant::now() + secs(3);
            let upstream = Upstream::new(move |seen| {
                let busy = || Reply::status(status).header("retry-after", "3");
                if seen.at < ends { busy() } else { Reply::ok() }.after(ms(15))
            });
            let (client, mut calls) = (stack(protocol, &layer, &upstream), Vec::new());
            for _ in 0..400 {
                calls.push(client.send(get(API)));
                sleep(ms(7)).await;
            }
            assert_eq!(successes(&join_all(calls).await), 400);
            let sent_by = |time| arrivals(&upstream).into_iter().filter(|at| *at < time).count();
            // Three calls leave before the first answer is back.
            assert!(sent_by(3000) <= 3 && sent_by(3500) < 20, "{}", sent_by(3500));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_needs_a_busy_status_and_has_a_ceiling() {
    let stated = || RouteRateLayer::new(10, secs(1));
    for (layer, status, retry_after, next) in [
        (stated(), 503, "2", 2000),
        (stated(), 429, "99999999999999999999999", 30_000),
        (stated().max_pause(secs(1)), 429, "5", 1000),
        (stated().max_pause(secs(0)), 429, "5", 100),
        (stated(), 429, "soon", 100),
        (stated(), 301, "5", 100),
        (RouteRateLayer::default(), 429, "5", 0),
    ] {
        let upstream =
            refusing_once(move || Reply::status(status).header("retry-after", retry_after));
        let client = client(&layer, &upstream);
        for _ in 0..2 {
            client.send(get(API)).await.unwrap();
        }
        assert_eq!(arrivals(&upstream), [0, next], "{status} {retry_after}");
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_pushback_pauses_its_own_route_only() {
    let upstream = refusing_once(|| {
        Reply::status(200).header("grpc-status", "14").header("grpc-retry-pushback-ms", "750")
    });
    let client = client(&adaptive(), &upstream);
    for uri in [API, "http://other.test", API] {
        client.send(post(uri, "").header("content-type", "application/grpc")).await.unwrap();
    }
    assert_eq!(arrivals(&upstream), [0, 0, 750]);
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_fail_as_soon_as_a_pause_outlasts_their_deadline() {
    let upstream = refusing_once(|| Reply::status(429).header("retry-after", "9").after(ms(15)));
    let rate = client(&RouteRateLayer::new(1, secs(1)), &upstream);
    let began = Instant::now();
    let results = DeadlineLayer::new(secs(5)).layer(rate).burst(4).await;
    assert_eq!((began.elapsed(), upstream.count()), (ms(15), 1));
    for error in results[1..].iter().map(|result| result.as_ref().unwrap_err()) {
        assert_eq!((error.kind(), error.delivery()), (LIMITED, Delivery::NeverSent));
        assert_eq!(error.retry_after(), Some(secs(9)));
    }
}
