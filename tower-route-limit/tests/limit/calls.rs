//! Which calls count against which limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use testkit::{Dialer, Reply, RequestExt, Upstream, get, is_pending, ms, secs, settle};
use tokio::time::Instant;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_route_limit::{Lane, RequestBody, Route, RouteLimitLayer};

use crate::{API, client, fetch, mocked, start, usage};

#[tokio::test(start_paused = true)]
async fn a_hung_route_does_not_block_another() {
    let upstream =
        Upstream::new(|seen| if seen.path() == "/hang" { Reply::hang() } else { Reply::ok() });
    let client = client(&RouteLimitLayer::new(4), &Dialer::new(&upstream));
    let _hung: Vec<_> = (0..200).map(|_| start(&client, get("http://a.test/hang"))).collect();
    settle().await;
    assert_eq!(upstream.count(), 4);

    let began = Instant::now();
    assert_eq!(fetch(&client, "http://b.test/").await.unwrap(), "ok");
    assert_eq!(began.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn every_spelling_of_an_origin_is_one_route() {
    let groups: [&[&str]; 5] = [
        &[
            "http://api.test/a",
            "HTTP://API.Test:80/b?c",
            "http://user:pw@api.test./",
            "http://api.test:080/",
        ],
        &["https://api.test/", "https://api.test:443/", "api.test:443"],
        &["http://api.test:81/"],
        &["http://[::1]/", "http://[0:0:0:0:0:0:0:1]:80/"],
        &["/test.Echo/Get", "/other"],
    ];
    let (service, inner) = mocked(&RouteLimitLayer::new(1));
    let _calls: Vec<_> = groups.concat().into_iter().map(|uri| start(&service, get(uri))).collect();
    settle().await;
    assert_eq!(inner.pending(), groups.len());
}

#[tokio::test(start_paused = true)]
async fn routes_can_come_from_a_function_and_have_their_own_limits() {
    let by_tenant = |request: &http::Request<RequestBody>| {
        Route::named(request.headers()["tenant"].to_str().unwrap())
    };
    let layer = RouteLimitLayer::new(1)
        .route_by(by_tenant)
        .route(Route::named("big"), |route| route.limit(3));
    let (service, inner) = mocked(&layer);
    let tenants = ["small", "big"].repeat(5);
    let _calls: Vec<_> =
        tenants.iter().map(|tenant| start(&service, get(API).header("tenant", tenant))).collect();
    settle().await;
    assert_eq!(inner.pending(), 1 + 3);
    assert_eq!(Route::named("a\nb").as_str(), "a\\nb");
}

#[tokio::test(start_paused = true)]
async fn a_slow_lane_starves_neither_the_slots_nor_the_sockets_of_its_route() {
    let upstream = Upstream::new(|seen| {
        Reply::ok().after(if seen.path() == "/batch" { secs(30) } else { ms(50) })
    });
    let dialer = Dialer::new(&upstream);
    let client =
        client(&RouteLimitLayer::new(2).lane(Lane::path_prefix("batch", 2, "/batch")), &dialer);
    // The batch calls will take the sockets that these leave in the pool.
    crate::hammer(&client, API, 2, 1).await;
    let _batches: Vec<_> = (0..10).map(|_| start(&client, get("http://api.test/batch"))).collect();
    settle().await;

    let began = Instant::now();
    crate::hammer(&client, API, 4, 1).await;
    assert_eq!(began.elapsed(), ms(100));
    assert_eq!(dialer.sockets().peak(), 4);
}

#[tokio::test(start_paused = true)]
async fn routes_take_turns_at_a_full_total() {
    for fairness in [tower_route_limit::Fairness::Fair, tower_route_limit::Fairness::Unfair] {
        let (service, mut inner) =
            mocked(&RouteLimitLayer::new(10).fairness(fairness).total_calls(1));
        let hosts = ["a", "a", "a", "a", "b", "b", "c"];
        let _calls = hosts.map(|host| start(&service, get(format!("http://{host}/"))));
        let mut order = String::new();
        for _ in hosts {
            let exchange = inner.next().await;
            settle().await;
            assert_eq!(inner.pending(), 0);
            order += exchange.reply(Reply::status(204)).uri().host().unwrap();
        }
        assert_eq!(order, "aabcaba");
    }
}

#[tokio::test(start_paused = true)]
async fn services_that_are_merely_ready_hold_nothing() {
    let (service, mut inner) = mocked(&RouteLimitLayer::new(1));
    let mut idle = vec![service.clone(); 10];
    for clone in &mut idle {
        ServiceExt::<http::Request<RequestBody>>::ready(clone).await.unwrap();
    }
    let call = start(&service, get(API));
    inner.next().await.reply(Reply::ok());
    call.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn queued_calls_hold_none_of_the_inner_capacity() {
    let (mock, mut inner) = testkit::mock();
    let service = RouteLimitLayer::new(1).layer(ConcurrencyLimit::new(mock, 2));
    let _full: Vec<_> = (0..50).map(|_| start(&service, get("http://a/"))).collect();
    let _other = start(&service, get("http://b/"));
    let (first, second) = (inner.next().await, inner.next().await);
    assert_eq!([first.request.uri().host(), second.request.uri().host()], [Some("a"), Some("b")]);

    // The instance that waited for readiness is the one called, or `ConcurrencyLimit` would panic.
    let mut third = Box::pin(service.clone().call(get("http://c/")));
    assert!(is_pending(&mut third).await);
    second.reply(Reply::ok());
    let (answer, ()) = tokio::join!(third, async { drop(inner.next().await.reply(Reply::ok())) });
    answer.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_million_routes_pass_without_disturbing_a_busy_one() {
    let (in_flight, peak) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let seen = peak.clone();
    let inner = service_fn(move |request: http::Request<RequestBody>| {
        let (in_flight, peak) = (in_flight.clone(), seen.clone());
        async move {
            if request.uri().host() == Some("api.test") {
                peak.fetch_max(in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
                tokio::task::yield_now().await;
                in_flight.fetch_sub(1, SeqCst);
            }
            Ok::<_, std::io::Error>(http::Response::new(String::new()))
        }
    });
    let layer = RouteLimitLayer::new(1);
    let (mut service, done) = (layer.layer(inner), Arc::new(AtomicBool::new(false)));
    let hammers: Vec<_> = (0..8)
        .map(|_| {
            let (service, done) = (service.clone(), done.clone());
            tokio::spawn(async move {
                while !done.load(SeqCst) {
                    fetch(&service, API).await.unwrap();
                }
            })
        })
        .collect();
    for index in 0..1_000_000 {
        service.call(get(format!("http://{index}.test/"))).await.unwrap();
    }
    done.store(true, SeqCst);
    futures_util::future::try_join_all(hammers).await.unwrap();
    assert_eq!(peak.load(SeqCst), 1);
    assert!(layer.handle().route_count() < 400, "{}", layer.handle().route_count());
    assert_eq!(usage(&layer).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_route_forgotten_while_it_awaited_its_turn_costs_the_others_nothing() {
    let layer = RouteLimitLayer::new(1).total_calls(1);
    let (mut service, mut inner) = mocked(&layer);
    let holder = service.call(get("http://holder"));
    assert_eq!(inner.pending(), 1, "a free slot needs no wait");
    let waiter = start(&service, get(API));
    for index in 0..5000 {
        drop(service.call(get(format!("http://{index}.test"))));
    }
    assert!(layer.handle().route_count() < 400);
    drop((inner.next().await, holder));
    inner.next().await.reply(Reply::status(204));
    waiter.await.unwrap().unwrap();
    let _next = service.call(get("http://next"));
    assert_eq!(inner.pending(), 1);
}
