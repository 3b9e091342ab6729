//! One client on several runtimes, of which some stop.

use std::time::Duration;

use futures_util::future::join_all;
use testkit::{Dialer, Reply, Upstream, get, is_pending, ms, read, secs, streaming};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tower::{Layer, Service, service_fn};
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::{Fairness, RouteLimitLayer};
use tower_outbound::{Client, ErrorKind, RequestBody};

use crate::{API, both_pools, every_setup};

fn paused() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn within<F: Future>(runtime: &Runtime, time: Duration, work: F) -> F::Output {
    runtime.block_on(async { timeout(time, work).await.expect("in time") })
}

#[test]
fn a_route_recovers_from_sockets_whose_runtime_is_no_longer_driven() {
    for setup in every_setup() {
        let upstream = Upstream::new(|_| Reply::ok().after(ms(5)));
        let client =
            setup.over(Client::builder().timeout(secs(2)).limit(|it| it.limit(4)), &upstream);
        let (idle, running) = (paused(), paused());
        idle.block_on(client.burst(API, 4));
        let results = (0..20).map(|_| running.block_on(client.fetch(API)));
        assert!(results.filter(Result::is_err).count() <= 4, "{setup:?}");
    }
}

#[test]
fn a_body_expires_on_the_runtime_that_awaits_it() {
    for setup in every_setup() {
        let (_open, body) = streaming();
        let upstream = Upstream::body_once(body);
        let client = setup.over(Client::builder().timeout(secs(1)), &upstream);
        let (idle, running) = (paused(), paused());
        let response = idle.block_on(client.send(get(API))).unwrap();
        let error = within(&running, ms(1100), read(response)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeadlineExceeded);
    }
}

#[test]
fn a_socket_closes_on_time_though_the_runtime_of_its_last_call_is_gone() {
    let home = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    for setup in both_pools(false) {
        let upstream = Upstream::new(|seen| Reply::ok().after(ms(150 * seen.index as u64)));
        let dialer = Dialer::new(&upstream);
        let builder = Client::builder().limit(|it| it.idle_timeout(ms(100)));
        let client = setup.build(builder, dialer.clone());
        home.block_on(client.fetch(API)).unwrap();
        let visitor = Builder::new_current_thread().enable_time().build().unwrap();
        visitor.block_on(client.fetch(API)).unwrap();
        drop(visitor);
        home.block_on(testkit::eventually("the socket closes", || dialer.sockets().now() == 0));
    }
}

#[test]
fn reading_ahead_goes_on_when_the_runtime_that_began_it_is_gone() {
    let (inner, mut exchanges) = testkit::mock();
    let (mut service, (sender, body)) = (RouteLimitLayer::new(1).layer(inner), streaming());
    let (gone, running) = (paused(), paused());
    let (_unread, waiter) = gone.block_on(async {
        let (first, mut waiter) = (service.call(get(API)), Box::pin(service.call(get(API))));
        exchanges.next().await.reply(Reply::ok().body(body));
        let unread = first.await.unwrap();
        assert!(is_pending(&mut waiter).await);
        sleep(ms(10)).await;
        (unread, waiter)
    });
    drop((gone, sender));
    let answer = async { drop(exchanges.next().await.reply(Reply::ok())) };
    within(&running, secs(5), async { tokio::join!(waiter, answer) }).0.unwrap();
}

#[test]
fn an_unfair_queue_moves_on_when_the_runtime_that_freed_a_slot_stops() {
    let (inner, mut exchanges) = testkit::mock();
    let mut service = RouteLimitLayer::new(1).fairness(Fairness::Unfair).layer(inner);
    let (idle, running) = (paused(), paused());
    let (holder, _forgotten, waiter) = running.block_on(async {
        let (holder, mut forgotten) = (service.call(get(API)), Box::pin(service.call(get(API))));
        assert!(is_pending(&mut forgotten).await);
        let waiter = tokio::spawn(service.call(get(API)));
        sleep(ms(10)).await;
        (holder, forgotten, waiter)
    });
    idle.block_on(async { drop((exchanges.next().await, holder)) });
    within(&running, secs(5), exchanges.next()).reply(Reply::ok());
    running.block_on(waiter).unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_request_that_a_layer_has_spawned_is_reset_at_the_deadline() {
    let upstream = Upstream::new(|_| Reply::hang());
    let inner = RouteLimitLayer::new(1).layer(testkit::h2_client(Dialer::new(&upstream)));
    let spawning = service_fn(move |request: http::Request<RequestBody>| {
        let task = tokio::spawn(inner.clone().call(request));
        async { task.await.unwrap() }
    });
    DeadlineLayer::new(secs(1)).layer(spawning).call(get(API)).await.unwrap_err();
    sleep(ms(5)).await;
    assert_eq!((upstream.count(), upstream.calls().now()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_panic_while_one_call_expires_does_not_cost_the_others_their_deadline() {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("in a body's destructor");
        }
    }
    let inner = service_fn(async |request: http::Request<RequestBody>| {
        let trap = (request.uri().path() == "/trap").then(|| PanicsWhenDropped);
        let frames = futures_util::stream::poll_fn(move |_| {
            let _kept = &trap;
            std::task::Poll::<Option<std::io::Result<http_body::Frame<&[u8]>>>>::Pending
        });
        http::Response::builder().body(http_body_util::StreamBody::new(frames))
    });
    let limit = RouteLimitLayer::new(9);
    let mut service = DeadlineLayer::new(secs(1)).layer(limit.layer(inner));
    let _unread =
        join_all(["/trap", "/a", "/b"].map(|it| service.call(get(API.to_owned() + it)))).await;
    sleep(ms(1010)).await;
    assert_eq!(limit.handle().usage(API).unwrap().in_use, 0);
}
