//! Settings, and changing them at run time.

use std::panic::{AssertUnwindSafe, catch_unwind};

use testkit::{Dialer, Reply, Upstream, get, ms, settle};
use tower_route_limit::{Adaptive, Lane, RouteLimitLayer};

use crate::{API, client, hammer, mocked, start, usage};

#[tokio::test(start_paused = true)]
async fn raising_a_limit_admits_waiters_and_lowering_it_cuts_no_call() {
    let layer = RouteLimitLayer::new(1);
    let ((service, mut inner), handle) = (mocked(&layer), layer.handle());
    let calls: Vec<_> = (0..5).map(|_| start(&service, get(API))).collect();
    handle.set_limit(3).unwrap();
    let running = [inner.next().await, inner.next().await, inner.next().await];

    handle.set_route_limit(API, 1).unwrap();
    for (exchange, admitted) in running.into_iter().zip([0, 0, 1]) {
        exchange.reply(Reply::status(204));
        settle().await;
        assert_eq!(inner.pending(), admitted);
    }
    for call in calls.into_iter().take(3) {
        call.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_total_and_lanes_change_too_and_new_routes_follow() {
    let layer = RouteLimitLayer::new(1).total_calls(1).lane(Lane::path_prefix("batch", 1, "batch"));
    let ((service, inner), handle) = (mocked(&layer), layer.handle());
    handle.set_lane_limit("batch", 4).unwrap();
    let _calls: Vec<_> = (0..9).map(|_| start(&service, get("http://api.test/batch/1"))).collect();
    for (total, admitted) in [(1, 1), (3, 3), (100, 4)] {
        handle.set_total_calls(total).unwrap();
        settle().await;
        assert_eq!(inner.pending(), admitted);
    }
}

#[tokio::test(start_paused = true)]
async fn sockets_follow_a_limit_down() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(10)));
    let (layer, dialer) = (RouteLimitLayer::new(8), Dialer::new(&upstream));
    let client = client(&layer, &dialer);
    hammer(&client, API, 8, 1).await;
    layer.handle().set_limit(5).unwrap();
    settle().await;
    assert_eq!(dialer.sockets().now(), 5);

    let shrink = async {
        tokio::time::sleep(ms(15)).await;
        layer.handle().set_limit(2).unwrap();
    };
    tokio::join!(hammer(&client, API, 8, 10), shrink);
    settle().await;
    assert_eq!((dialer.sockets().now(), usage(&layer).sockets), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_backs_off_from_overload_answers_and_recovers() {
    let upstream = Upstream::new(|seen| {
        Reply::status(if seen.path() == "/busy" { 503 } else { 200 }).after(ms(10))
    });
    let (layer, dialer) =
        (RouteLimitLayer::new(32).adaptive(Adaptive::new(4, 48)), Dialer::new(&upstream));
    let client = client(&layer, &dialer);
    hammer(&client, "http://api.test/busy", 64, 8).await;
    settle().await;
    assert_eq!((usage(&layer).limit, dialer.sockets().now()), (4, 4));
    hammer(&client, API, 64, 20).await;
    assert_eq!((usage(&layer).limit, dialer.sockets().now()), (48, 48));
}

#[test]
fn nonsense_settings_are_refused_by_name() {
    let layer = || RouteLimitLayer::new(1);
    let lane = || Lane::path_prefix("a", 1, "/");
    let cases: [(&str, &dyn Fn() -> RouteLimitLayer); 9] = [
        ("`limit`", &|| RouteLimitLayer::new(0)),
        ("`total_calls`", &|| layer().total_calls(0)),
        ("`total_sockets`", &|| layer().total_sockets(0)),
        ("`queue_timeout`", &|| layer().queue_timeout(ms(0))),
        ("`max_age`", &|| layer().max_age(ms(0))),
        ("`adaptive.max`", &|| layer().adaptive(Adaptive::new(2, 1))),
        ("defined twice", &|| layer().lane(lane()).lane(lane())),
        ("`api.test` has no scheme", &|| layer().route("api.test", |route| route)),
        ("apply to all routes", &|| layer().route(API, |route| route.total_calls(1))),
    ];
    for (expected, build) in cases {
        let message =
            catch_unwind(AssertUnwindSafe(build)).unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains(expected), "{message}");
    }
    let handle = layer().handle();
    assert_eq!(handle.set_limit(0).unwrap_err().setting(), "limit");
    assert_eq!(handle.set_total_calls(5).unwrap_err().setting(), "total_calls");
    assert_eq!(handle.set_lane_limit("none", 5).unwrap_err().setting(), "lane");
}

#[tokio::test(start_paused = true)]
async fn an_adapted_limit_is_remembered_for_a_minute_however_many_routes_pass() {
    let inner =
        tower::service_fn(async |_| http::Response::builder().status(503).body(String::new()));
    let layer = RouteLimitLayer::new(32).adaptive(Adaptive::new(4, 48));
    let service = tower::Layer::layer(&layer, inner);
    hammer(&service, API, 1, 40).await;
    for (pause, limit) in [(0, 4), (61, 32)] {
        tokio::time::sleep(testkit::secs(pause)).await;
        for index in 0..10_000 {
            crate::fetch(&service, &format!("http://{}.test", index / 2)).await.unwrap();
        }
        assert_eq!(usage(&layer).limit, limit);
    }
}
