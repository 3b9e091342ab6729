//! A stated rate, its queue and its settings.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use http::Request;
use testkit::{Reply, RequestExt, Upstream, get, is_pending, ms, post, secs};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, Service};
use tower_deadline::DeadlineLayer;
use tower_outbound_core::kit::{Action, Call, Policy, PolicyLayer};
use tower_route_rate::{Delivery, Phase, RequestBody, Route, RouteRateLayer};

use crate::{
    API, Caller, LIMITED, Meter, PROTOCOLS, arrivals, client, metered, over, stack, successes,
};

fn ten_a_second() -> RouteRateLayer {
    RouteRateLayer::new(10, secs(1))
}

fn healthy() -> Upstream {
    Upstream::new(|_| Reply::ok())
}

#[tokio::test(start_paused = true)]
async fn a_hundred_posts_keep_to_the_quota_and_to_their_order() {
    for protocol in PROTOCOLS {
        for meter in [Meter::TokenBucket, Meter::FixedWindow] {
            let (upstream, began) = (metered(meter, |_| 10), Instant::now());
            let client = stack(protocol, &ten_a_second(), &upstream);
            let results = join_all((0..100).map(|n| client.send(post(API, &n.to_string())))).await;
            assert_eq!((successes(&results), upstream.count()), (100, 100));
            assert!(began.elapsed() < ms(10_500), "{:?}", began.elapsed());
            assert!(
                upstream.received().iter().all(|it| it.body == it.index.to_string().as_bytes())
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn retries_take_turns_too() {
    for protocol in PROTOCOLS {
        let upstream = Upstream::new(|_| Reply::status(502));
        stack(protocol, &ten_a_second(), &upstream).burst(5).await;
        let times = arrivals(&upstream);
        assert!(times.len() == 15 && times.windows(2).all(|it| it[1] - it[0] >= 100), "{times:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_earned_back_and_no_more() {
    let upstream = healthy();
    let client = client(&ten_a_second().burst(3), &upstream);
    client.burst(4).await;
    sleep(ms(9900)).await;
    client.burst(4).await;
    assert_eq!(arrivals(&upstream), [0, 0, 0, 100, 10_000, 10_000, 10_000, 10_100]);
}

#[tokio::test(start_paused = true)]
async fn a_rate_finer_than_the_timers_is_reached() {
    let upstream = healthy();
    client(&RouteRateLayer::new(5000, secs(1)), &upstream).burst(1000).await;
    let last = arrivals(&upstream)[999];
    assert!((197..=203).contains(&last), "{last}");
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_turn_in_time_or_no_room_fails_at_once() {
    let upstream = healthy();
    for (layer, deadline) in [(ten_a_second(), ms(250)), (ten_a_second().max_queue(2), secs(9))] {
        let mut client = DeadlineLayer::new(deadline).layer(client(&layer, &upstream));
        let (admitted, began) = ([(); 3].map(|()| client.call(get(API))), Instant::now());
        let error = client.call(get(API)).await.unwrap_err();
        assert_eq!((error.kind(), error.delivery()), (LIMITED, Delivery::NeverSent));
        assert_eq!((error.phase(), began.elapsed()), (Phase::Wait("rate"), ms(0)));
        assert!(error.retry_after().unwrap().abs_diff(ms(300)) < ms(1), "{error}");
        assert!(join_all(admitted).await.iter().all(Result::is_ok));
    }
    assert_eq!(upstream.count(), 6);
}

#[tokio::test(start_paused = true)]
async fn under_overload_the_calls_that_are_sent_have_time_for_their_answer() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(150)));
    let client = DeadlineLayer::new(secs(1)).layer(client(&ten_a_second(), &upstream));
    let mut calls = Vec::new();
    for _ in 0..500 {
        calls.push(client.send(get(API)));
        sleep(ms(20)).await;
    }
    let served = successes(&join_all(calls).await);
    assert!(served >= 100 && served == upstream.count(), "{served} of {}", upstream.count());
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_gives_its_turn_to_the_next() {
    for protocol in PROTOCOLS {
        let upstream = healthy();
        let mut client = over(protocol, &ten_a_second(), &upstream);
        client.send(get(API)).await.unwrap();
        let cancelled = timeout(ms(50), client.call(get(API)));
        let (cancelled, _) = tokio::join!(cancelled, client.burst(2));
        assert!(cancelled.is_err());
        assert_eq!(arrivals(&upstream), [0, 100, 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_nobody_polls_hold_up_no_others_and_still_take_a_turn() {
    let upstream = healthy();
    let mut client = client(&ten_a_second(), &upstream);
    client.send(get(API)).await.unwrap();
    let mut parked = [(); 2].map(|()| client.call(get(API)));
    assert!(is_pending(&mut parked[0]).await);
    timeout(secs(1), client.burst(2)).await.expect("they are passed over");
    assert!(join_all(parked).await.iter().all(Result::is_ok));
    assert_eq!(arrivals(&upstream), [0, 400, 500, 600, 700]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_real_threads_cancellations_neither_strand_a_call_nor_exceed_the_rate() {
    let (upstream, began) = (healthy(), Instant::now());
    let mut client = client(&RouteRateLayer::new(1000, secs(1)), &upstream);
    let patience = |n: u64| if n.is_multiple_of(2) { secs(20) } else { ms(n / 4) };
    let calls = (0..600).map(|n| tokio::spawn(timeout(patience(n), client.call(get(API)))));
    let results = join_all(calls).await;
    assert!(results.iter().step_by(2).all(|result| matches!(result, Ok(Ok(Ok(_))))));
    assert!(upstream.received().iter().all(|it| it.at + ms(2) >= began + ms(it.index as u64)));
}

#[tokio::test(start_paused = true)]
async fn only_routes_that_are_switched_on_are_limited_and_order_does_not_matter() {
    let layer = RouteRateLayer::default()
        .route("http://*.store.test", |route| route.rate(1, secs(1)))
        .route("http://c.store.test", RouteRateLayer::off)
        .max_queue(0);
    let upstream = healthy();
    for (host, served) in [("api", 3), ("a.store", 1), ("b.store", 1), ("c.store", 3)] {
        // Services made from one layer share its limits.
        let call = |_| client(&layer, &upstream).call(get(format!("http://{host}.test")));
        assert_eq!(join_all((0..3).map(call)).await.iter().flatten().count(), served, "{host}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_credential_has_a_rate_however_many_there_are_and_stays_out_of_errors() {
    let layer = RouteRateLayer::default()
        .route(API, |route| route.rate(1, secs(60)).max_queue(0))
        .route_by(|request| Route::named(request.headers()["authorization"].to_str().unwrap()));
    let upstream = healthy();
    let client = client(&layer, &upstream);
    let call = |key| client.send(get(API).header("authorization", &format!("secret{key}")));
    for key in 0..1000 {
        call(key).await.unwrap();
    }
    let error = call(0).await.unwrap_err();
    assert_eq!(error.kind(), LIMITED);
    assert!(!format!("{error:?} {layer:?}").contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn the_rate_is_noted_for_the_metrics() {
    #[derive(Clone, Default)]
    struct Observer(Arc<Mutex<Vec<Call>>>);
    impl Policy for Observer {
        type State = ();

        fn before(self: &Arc<Self>, call: &Call, _: &mut Request<RequestBody>) -> Action<()> {
            self.0.lock().unwrap().push(call.clone());
            Action::go(())
        }
    }
    let (observer, upstream) = (Observer::default(), healthy());
    let rate = client(&RouteRateLayer::new(30, secs(60)), &upstream);
    PolicyLayer::new(observer.clone()).layer(rate).send(get(API)).await.unwrap();
    let figure = observer.0.lock().unwrap()[0].figures().next().unwrap();
    assert_eq!((figure.name, figure.value), ("rate", 0.5));
}

#[test]
fn nonsense_is_refused_by_name() {
    let layer = RouteRateLayer::default;
    for (result, name) in [
        (layer().try_rate(0, secs(1)), "calls"),
        (layer().try_rate(1, secs(0)), "per"),
        (layer().try_burst(0), "burst"),
        (layer().try_route("api.test", Ok), "route"),
        (layer().try_route(API, |it| Ok(it.route_by(|_| Route::named("a")))), "route"),
    ] {
        assert_eq!(result.unwrap_err().setting(), name);
    }
}
