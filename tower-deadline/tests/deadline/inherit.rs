//! Where a call's deadline comes from.

use testkit::{RequestExt, get, ms, secs};
use tokio::time::{Instant, sleep};
use tower::buffer::Buffer;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_deadline::{Deadline, DeadlineHeader, DeadlineLayer, InboundDeadlineLayer, Timeout};

use crate::{API, failure, mocked};

#[tokio::test(start_paused = true)]
async fn a_request_replaces_the_default_but_never_outlasts_an_inherited_deadline() {
    let (mut service, _inner) = mocked(DeadlineLayer::new(ms(200)));
    let within = |millis| get(API).with(Timeout::total(ms(millis)));
    assert_eq!(failure(&mut service, within(50)).await.1, ms(50));
    assert_eq!(failure(&mut service, within(900)).await.1, ms(900));
    assert_eq!(failure(&mut service, within(900).with(Deadline::after(ms(300)))).await.1, ms(300));
    assert_eq!(Deadline::after(ms(300)).scope(failure(&mut service, within(900))).await.1, ms(300));
    assert_eq!(Deadline::after(secs(9)).scope(failure(&mut service, get(API))).await.1, ms(200));
    let nested = Deadline::after(ms(70))
        .scope(Deadline::after(secs(9)).scope(failure(&mut service, get(API))));
    assert_eq!(nested.await.1, ms(70));
}

#[tokio::test(start_paused = true)]
async fn a_scope_reaches_through_a_buffer() {
    let (service, _inner) = mocked(DeadlineLayer::new(secs(5)));
    let began = Instant::now();
    Deadline::after(ms(100)).scope(Buffer::new(service, 1).oneshot(get(API))).await.unwrap_err();
    assert_eq!(began.elapsed(), ms(100));
}

#[tokio::test(start_paused = true)]
async fn a_layer_below_can_read_the_time_left() {
    let (mut service, mut inner) = mocked(DeadlineLayer::new(ms(200)));
    let _call = service.call(get(API));
    sleep(ms(50)).await;
    assert_eq!(
        Deadline::of_request(inner.next().await.request.body()).unwrap().remaining(),
        ms(150)
    );
}

#[tokio::test(start_paused = true)]
async fn the_next_hop_is_told_what_the_handler_has_left() {
    let (client, mut next_hop) =
        mocked(DeadlineLayer::new(secs(30)).propagate(DeadlineHeader::envoy()));
    let handler = service_fn(move |_| {
        let client = client.clone();
        async move {
            sleep(ms(100)).await;
            client.oneshot(get(API)).await
        }
    });
    let server = InboundDeadlineLayer::new(secs(10)).margin(ms(20)).layer(handler);
    let handling = tokio::spawn(server.oneshot(get(API).header("grpc-timeout", "300m")));
    let exchange = next_hop.next().await;
    assert_eq!(exchange.request.headers()["x-envoy-upstream-rq-timeout-ms"], "180");
    assert!(handling.await.unwrap().unwrap_err().is_timeout());
}

async fn granted(name: &'static str, value: &str) -> std::time::Duration {
    let layer = InboundDeadlineLayer::new(secs(7200)).default_timeout(secs(5));
    let layer = layer.header(DeadlineHeader::named("x-budget-ms".parse().unwrap()));
    let handler = service_fn(async |request: http::Request<_>| {
        assert_eq!(request.extensions().get(), Deadline::current().as_ref());
        Deadline::current().map(Deadline::remaining).ok_or(())
    });
    layer.layer(handler).oneshot(get(API).header(name, value)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn inbound_headers_are_capped_and_malformed_ones_fall_back() {
    let grpc = [
        ("1H", 3_600_000),
        ("2M", 120_000),
        ("3S", 3000),
        (" 4m ", 4),
        ("5000u", 5),
        ("6000000n", 6),
        ("0m", 0),
        ("9S, 1S", 1000),
    ];
    for (value, millis) in grpc.into_iter().chain([("99999999H", 7_200_000)]) {
        assert_eq!(granted("grpc-timeout", value).await, ms(millis), "{value}");
    }
    for value in ["", "m", "5", "5s", "-5m", "+5m", "1.5S", "123456789m"] {
        assert_eq!(granted("grpc-timeout", value).await, secs(5), "{value}");
    }
    for name in ["x-envoy-expected-rq-timeout-ms", "x-budget-ms"] {
        for (value, millis) in [
            ("250", 250),
            (" 250 ", 250),
            ("0", 5000),
            ("soon", 5000),
            ("-1", 5000),
            ("999999999999", 7_200_000),
        ] {
            assert_eq!(granted(name, value).await, ms(millis), "{name}: {value}");
        }
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for name in ["grpc-timeout", "x-budget-ms"].repeat(1000) {
        assert!(
            granted(name, &testkit::garble(&mut rng, "99999999H, 18446744073709551615")).await
                <= secs(7200)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_scope_put_around_a_call_already_made_covers_its_body_too() {
    let (mut service, mut inner) = mocked(DeadlineLayer::new(ms(200)));
    let began = Instant::now();
    let narrowed = async {
        Deadline::after(secs(1)).scope(service.call(get(API).with(Timeout::head_only()))).await
    };
    let (_open, body) = testkit::streaming();
    let (response, _) = tokio::join!(Deadline::after(secs(9)).scope(narrowed), async {
        inner.next().await.reply(testkit::Reply::ok().body(body))
    });
    testkit::read(response.unwrap()).await.unwrap_err();
    assert_eq!(began.elapsed(), secs(1));
}
