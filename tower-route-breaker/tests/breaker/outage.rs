//! Opening, trials and closing.

use std::sync::Mutex;

use futures_util::future::join_all;
use testkit::{Reply, Upstream, get, mock, ms, secs, settle, streaming};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service};
use tower_deadline::DeadlineLayer;
use tower_idempotent_retry::IdempotentRetryLayer;
use tower_route_breaker::{BreakerState, Delivery, RouteBreakerLayer};

use crate::{API, Caller, OPEN, PROTOCOLS, client, hyper};

/// Fails one call, which opens a breaker with `min_calls(1)`, and answers the rest with `later`.
fn failing_once(later: impl Fn() -> Reply + Send + Sync + 'static) -> Upstream {
    Upstream::new(move |seen| if seen.index == 0 { Reply::status(503) } else { later() })
}

fn touchy() -> RouteBreakerLayer {
    RouteBreakerLayer::new(0.5).min_calls(1)
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_spared_the_calls_and_other_routes_lose_none() {
    let failures: [fn() -> Reply; 3] = [|| Reply::status(503), Reply::close, Reply::hang];
    for (protocol, failure) in PROTOCOLS.into_iter().flat_map(|it| failures.map(|f| (it, f))) {
        let began = Instant::now();
        let upstream = Upstream::new(move |seen| {
            let is_down = (secs(2)..ms(15_300)).contains(&(seen.at - began));
            if is_down && seen.path() == "/a" { failure() } else { Reply::ok().after(ms(20)) }
        });
        let breaker = RouteBreakerLayer::new(0.5).layer(hyper(&upstream, protocol));
        let client = DeadlineLayer::new(ms(500)).layer(breaker);
        let (failing, healthy) = tokio::join!(
            client.traffic("http://api.test/a", secs(20)),
            client.traffic("http://other.test/b", secs(20)),
        );

        let mut seen = upstream.received();
        seen.retain(|it| it.path() == "/a" && (secs(5)..secs(15)).contains(&(it.at - began)));
        assert!((1..=50).contains(&seen.len()), "{protocol:?}: {} of 1,000", seen.len());
        assert!(failing[1730..].iter().all(|ok| *ok), "{protocol:?}: open 2 s after recovery");
        assert!(healthy.iter().all(|ok| *ok), "{protocol:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fifth_of_calls_failing_does_not_open_it_in_an_hour() {
    let (inner, mut upstream) = mock();
    let (mut client, mut rng) =
        (RouteBreakerLayer::new(0.5).layer(inner), fastrand::Rng::with_seed(1));
    for second in 0..3600 {
        let calls: Vec<_> = (0..100).map(|_| client.call(get(API))).collect();
        assert_eq!(upstream.pending(), 100, "open after {second} s");
        for call in calls {
            upstream.next().await.reply(Reply::status(if rng.f64() < 0.2 { 503 } else { 200 }));
            call.await.unwrap();
        }
        sleep(secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejection_is_never_sent_nor_retried_and_names_the_next_trial() {
    let upstream = Upstream::new(|_| Reply::status(503));
    let client = client(&RouteBreakerLayer::new(0.5), &upstream);
    assert_eq!(client.rejected_of(25, API).await, 5);
    sleep(ms(300)).await;

    let error = IdempotentRetryLayer::new().layer(client).send(get(API)).await.unwrap_err();
    assert_eq!((error.kind(), error.delivery(), error.attempts()), (OPEN, Delivery::NeverSent, 1));
    assert_eq!((error.retry_after(), upstream.count()), (Some(ms(700)), 20));
    assert_eq!(error.gateway_status(), 503);
}

#[tokio::test(start_paused = true)]
async fn failures_leave_the_window() {
    let upstream = Upstream::new(|_| Reply::status(503));
    let client = client(&RouteBreakerLayer::new(0.5), &upstream);
    for _ in 0..5 {
        assert_eq!(client.rejected_of(9, API).await, 0);
        sleep(secs(6)).await;
    }
    assert_eq!(client.rejected_of(12, API).await, 1);
}

#[tokio::test(start_paused = true)]
async fn trials_that_hang_or_are_dropped_are_bounded_and_wedge_nothing() {
    for protocol in PROTOCOLS {
        let upstream = Upstream::new(|seen| match seen.index {
            0 => Reply::status(503),
            1 | 2 => Reply::hang(),
            _ => Reply::ok(),
        });
        let layer = touchy();
        let client = layer.layer(hyper(&upstream, protocol));
        client.send(get(API)).await.unwrap();

        sleep(secs(1)).await;
        let hanging = tokio::spawn(client.send(get(API)));
        settle().await;
        assert_eq!(client.rejected_of(5, API).await, 5);

        sleep(secs(1)).await;
        timeout(ms(10), client.send(get(API))).await.unwrap_err();
        assert_eq!(client.rejected_of(5, API).await, 5);

        sleep(secs(1)).await;
        assert_eq!(client.rejected_of(3, API).await, 0);
        assert_eq!(layer.handle().state(API), Ok(BreakerState::Closed));
        hanging.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn it_takes_three_successful_trials_in_a_row() {
    let statuses = [503, 200, 200, 503, 200, 200, 200];
    let upstream = Upstream::new(move |seen| Reply::status(statuses[seen.index]));
    let layer = touchy();
    let (client, mut open) = (client(&layer, &upstream), Vec::new());
    for _ in statuses {
        client.send(get(API)).await.unwrap();
        open.push(layer.handle().state(API).unwrap().is_open());
        sleep(secs(1)).await;
    }
    assert_eq!(open, [true, true, true, true, true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_trial_that_streams_for_ever_closes_it() {
    let senders = Mutex::new(Vec::new());
    let upstream = failing_once(move || {
        let (sender, body) = streaming();
        senders.lock().unwrap().push(sender);
        Reply::ok().body(body)
    });
    let layer = touchy().trials(1);
    let mut client = client(&layer, &upstream);
    client.send(get(API)).await.unwrap();
    sleep(secs(1)).await;
    let _stream = client.call(get(API)).await.unwrap();
    sleep(ms(1010)).await;
    assert_eq!(layer.handle().state(API), Ok(BreakerState::Closed));
}

#[tokio::test(start_paused = true)]
async fn calls_from_before_the_outage_do_not_close_it() {
    let upstream = failing_once(|| Reply::ok().after(ms(100)));
    let layer = touchy();
    let client = client(&layer, &upstream);
    join_all((0..10).map(|_| client.send(get(API)))).await;
    assert_eq!((upstream.count(), layer.handle().state(API)), (10, Ok(BreakerState::Open)));
}

#[tokio::test(start_paused = true)]
async fn an_old_outage_rejects_nothing() {
    let upstream = failing_once(Reply::ok);
    let client = client(&touchy(), &upstream);
    client.send(get(API)).await.unwrap();
    sleep(secs(11)).await;
    assert!(join_all((0..10).map(|_| client.send(get(API)))).await.iter().all(Result::is_ok));
}
