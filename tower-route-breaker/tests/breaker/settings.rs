//! Routes, keys, the handle and memory.

use std::sync::{Arc, Mutex};

use http::Request;
use testkit::{Reply, RequestExt, Upstream, get, secs};
use tokio::time::sleep;
use tower::Layer;
use tower_outbound_core::kit::{Action, Answer, Call, Policy, PolicyLayer};
use tower_route_breaker::{BreakerState, InvalidSetting, RequestBody, Route, RouteBreakerLayer};

use crate::{API, Caller, OPEN, client};

fn down() -> Upstream {
    Upstream::new(|_| Reply::status(503))
}

#[tokio::test(start_paused = true)]
async fn only_routes_that_are_switched_on_have_a_breaker_and_order_does_not_matter() {
    let layer = RouteBreakerLayer::default()
        .route("http://*.store.test", |route| route.failure_ratio(0.5))
        .route("http://c.store.test", RouteBreakerLayer::off)
        .min_calls(2);
    let upstream = down();
    for (host, rejected) in [("api", 0), ("a.store", 3), ("b.store", 3), ("c.store", 0)] {
        let uri = format!("http://{host}.test");
        assert_eq!(client(&layer, &upstream).rejected_of(5, &uri).await, rejected, "{host}");
    }
    assert_eq!(layer.handle().route_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn each_key_has_a_breaker_and_stays_out_of_errors() {
    let layer = RouteBreakerLayer::default()
        .route(API, |route| route.failure_ratio(0.5).min_calls(1))
        .route_by(|request| Route::named(request.headers()["tenant"].to_str().unwrap()));
    let upstream = down();
    let client = client(&layer, &upstream);
    let call = |tenant| client.send(get(API).header("tenant", tenant));
    call("secret").await.unwrap();
    let error = call("secret").await.unwrap_err();
    assert!(!format!("{error:?} {layer:?}").contains("secret"));
    assert_eq!(layer.handle().state(Route::named("secret")), Ok(BreakerState::Open));
    assert_eq!(call("other").await.unwrap(), 503);
}

#[tokio::test(start_paused = true)]
async fn a_handle_forces_it_until_it_is_reset() {
    let (layer, upstream) = (RouteBreakerLayer::new(0.5), down());
    let (client, handle) = (client(&layer, &upstream), layer.handle());
    handle.force_open(API).unwrap();
    sleep(secs(3600)).await;
    let error = client.send(get(API)).await.unwrap_err();
    assert_eq!((error.kind(), error.retry_after(), upstream.count()), (OPEN, None, 0));

    handle.force_closed(API).unwrap();
    assert_eq!(client.rejected_of(50, API).await, 0);
    handle.reset(API).unwrap();
    assert_eq!(client.rejected_of(50, API).await, 30);
}

#[tokio::test(start_paused = true)]
async fn idle_routes_are_forgotten_but_not_open_or_forced_ones() {
    let (layer, upstream) = (RouteBreakerLayer::new(0.5).min_calls(1), down());
    let (client, handle) = (client(&layer, &upstream), layer.handle());
    let crowd = |round: usize| {
        (0..2000).for_each(|host| drop(handle.state(format!("http://h{round}-{host}.test"))));
    };
    handle.force_open("http://forced.test").unwrap();
    for host in 0..1000 {
        client.send(get(format!("http://dead{host}.test"))).await.unwrap();
    }
    crowd(0);
    assert_eq!(handle.state("http://dead0.test"), Ok(BreakerState::Open));
    sleep(secs(11)).await;
    (1..3).for_each(crowd);
    assert!(handle.route_count() < 600, "{}", handle.route_count());
    assert_eq!(handle.state("http://forced.test"), Ok(BreakerState::ForcedOpen));
}

#[tokio::test(start_paused = true)]
async fn its_state_is_noted_for_the_metrics() {
    type Noted = Arc<Mutex<Vec<(&'static str, f64)>>>;
    struct Observer(Noted);
    impl Policy for Observer {
        type State = Noted;

        fn before(self: &Arc<Self>, _: &Call, _: &mut Request<RequestBody>) -> Action<Noted> {
            Action::go(self.0.clone())
        }

        fn after(noted: Noted, call: &Call, _: &mut Answer) {
            noted.lock().unwrap().extend(call.figures().map(|it| (it.name, it.value)));
        }
    }
    let (noted, upstream) = (Noted::default(), down());
    let breaker = client(&RouteBreakerLayer::new(0.5).min_calls(2), &upstream);
    PolicyLayer::new(Observer(noted.clone())).layer(breaker).rejected_of(3, API).await;
    assert_eq!(*noted.lock().unwrap(), [0.0, 1.0, 1.0].map(|value| ("breaker_open", value)));
}

#[test]
fn nonsense_is_refused_by_name() {
    fn name<T: std::fmt::Debug>(result: Result<T, InvalidSetting>) -> String {
        result.unwrap_err().setting().to_owned()
    }
    let layer = RouteBreakerLayer::default;
    for ratio in [0.0, -1.0, 1.1, f64::NAN] {
        assert_eq!(name(layer().try_failure_ratio(ratio)), "failure_ratio");
    }
    assert_eq!(name(layer().try_window(secs(0))), "window");
    assert_eq!(name(layer().try_min_calls(0)), "min_calls");
    assert_eq!(name(layer().try_trial_interval(secs(0))), "trial_interval");
    assert_eq!(name(layer().try_trials(0)), "trials");
    assert_eq!(name(layer().try_slow_call(secs(0))), "slow_call");
    assert_eq!(name(layer().try_route(API, |it| Ok(it.route_by(|_| Route::named("a"))))), "route");
    assert_eq!(name(layer().handle().force_open(API)), "route");

    let in_use = RouteBreakerLayer::new(0.5);
    assert_eq!(name(in_use.handle().force_open("http://*.store.test")), "route");
    assert_eq!(name(in_use.try_trials(2)), "trials");
}
