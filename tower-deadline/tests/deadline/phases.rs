//! Up to the head: when time runs out, and what the error says.

use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use testkit::{
    Dialer, FakeResolver, Reply, RequestExt, Upstream, get, h2_client, hyper_client, ms, post,
    read, secs, settle, tls,
};
use tokio::time::sleep;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service};
use tower_deadline::{DeadlineLayer, Delivery, ErrorKind, Phase, TimedResolver, TimedTcp, Timeout};

use crate::{API, failure, mocked};

#[tokio::test(start_paused = true)]
async fn the_wait_for_readiness_counts() {
    let (mock, mut inner) = testkit::mock();
    let mut service = DeadlineLayer::new(ms(200)).layer(ConcurrencyLimit::new(mock, 1));
    let busy = service.call(get(API).with(Timeout::total(secs(1))));
    let (error, after) = failure(&mut service, post(API, "order")).await;
    assert_eq!(
        (after, error.phase(), error.delivery()),
        (ms(200), Phase::Ready, Delivery::NeverSent)
    );

    drop((inner.next().await, busy));
    let call = service.call(get(API));
    inner.next().await.reply(Reply::ok());
    assert_eq!(read(call.await.unwrap()).await.unwrap(), "ok");
}

#[tokio::test(start_paused = true)]
async fn each_stall_is_named() {
    let layer = DeadlineLayer::new(ms(200));
    macro_rules! stall {
        ($connector:expr, $url:expr) => {{
            let mut client = layer.layer(hyper_client(layer.connector_layer().layer($connector)));
            let (error, after) = failure(&mut client, post($url, "order")).await;
            assert_eq!((error.kind(), after), (ErrorKind::DeadlineExceeded, ms(200)));
            assert_eq!(error.report().spent(error.phase()), Some(ms(200)));
            (error.phase(), error.delivery())
        }};
    }
    let hung = Upstream::new(|_| Reply::hang());
    let mute = Upstream::raw(|_, io| async move {
        let _open = io;
        std::future::pending().await
    });
    let (_sender, body) = testkit::streaming();
    let stalled = Upstream::body_once(body);

    let resolver = TimedResolver::new(FakeResolver(secs(60)));
    assert_eq!(
        stall!(HttpConnector::new_with_resolver(resolver), API),
        (Phase::Dns, Delivery::NeverSent)
    );
    assert_eq!(stall!(Dialer::slow(&hung, secs(60)), API), (Phase::Connect, Delivery::NeverSent));
    assert_eq!(
        stall!(TimedTcp::new(Dialer::slow(&hung, secs(60))), API),
        (Phase::Tcp, Delivery::NeverSent)
    );
    assert_eq!(
        stall!(tls::connector(TimedTcp::new(Dialer::new(&mute))), "https://api.test"),
        (Phase::Tls, Delivery::NeverSent)
    );
    assert_eq!(stall!(Dialer::new(&hung), API), (Phase::Head, Delivery::PossiblyProcessed));
    assert_eq!(stall!(Dialer::new(&stalled), API), (Phase::Body, Delivery::Answered));
}

#[tokio::test(start_paused = true)]
async fn alone_it_names_what_it_can_know_and_no_more() {
    let (layer, hung) = (DeadlineLayer::new(ms(200)), Upstream::new(|_| Reply::hang()));
    let seen = |(error, _): (tower_deadline::Error, _)| (error.phase(), error.delivery());

    let mut dialling = layer.layer(hyper_client(Dialer::slow(&hung, secs(60))));
    assert_eq!(
        seen(failure(&mut dialling, post(API, "")).await),
        (Phase::Connect, Delivery::NeverSent)
    );
    let mut connected = layer.layer(hyper_client(Dialer::new(&hung)));
    assert_eq!(
        seen(failure(&mut connected, post(API, "")).await),
        (Phase::Head, Delivery::PossiblyProcessed)
    );
    let (mut opaque, _inner) = mocked(layer.clone());
    assert_eq!(
        seen(failure(&mut opaque, post(API, "unread")).await),
        (Phase::Send, Delivery::PossiblyProcessed)
    );

    // The caller's own capture is kept, at the price of ours.
    let mut request = post(API, "");
    let capture = hyper_util::client::legacy::connect::capture_connection(&mut request);
    assert_eq!(
        seen(failure(&mut connected, request).await),
        (Phase::Send, Delivery::PossiblyProcessed)
    );
    assert!(capture.connection_metadata().is_some());
}

#[tokio::test(start_paused = true)]
async fn each_phase_gets_the_smaller_of_its_cap_and_the_time_left() {
    let hung = Upstream::new(|_| Reply::hang());
    let layer = || DeadlineLayer::new(ms(500));
    let cases = [
        (layer().dial_timeout(ms(50)), ErrorKind::ConnectTimeout, 50),
        (layer().head_timeout(ms(50)), ErrorKind::AttemptTimeout, 150),
        (layer().attempt_timeout(ms(120)), ErrorKind::AttemptTimeout, 120),
        (layer().head_timeout(ms(450)), ErrorKind::DeadlineExceeded, 500),
    ];
    for (layer, kind, millis) in cases {
        let dialer = Dialer::slow(&hung, ms(100));
        let bare = failure(&mut layer.layer(hyper_client(dialer.clone())), get(API)).await;
        let watched = failure(
            &mut layer.layer(hyper_client(layer.connector_layer().layer(dialer))),
            get(API),
        )
        .await;
        for (error, after) in [bare, watched] {
            assert_eq!((error.kind(), after), (kind, ms(millis)), "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_dial_that_outlives_its_call_has_a_cap_of_its_own() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(10)));
    let (layer, dialer) = (DeadlineLayer::new(secs(60)), Dialer::new(&upstream));
    let mut client = layer.layer(hyper_client(layer.connector_layer().layer(dialer.clone())));
    read(client.call(get(API)).await.unwrap()).await.unwrap();
    settle().await;
    dialer.set_handshake(secs(3600));
    let calls = [(); 2].map(|()| client.call(get(API))).map(async |call| read(call.await?).await);
    futures_util::future::try_join_all(calls).await.unwrap();
    assert_eq!(dialer.sockets().now(), 2);
    sleep(secs(10)).await;
    assert_eq!(dialer.sockets().now(), 1);
}

#[tokio::test(start_paused = true)]
async fn no_time_left_means_no_dial() {
    let upstream = Upstream::new(|_| Reply::ok());
    let dialer = Dialer::new(&upstream);
    let (error, _) =
        failure(&mut DeadlineLayer::new(ms(0)).layer(hyper_client(dialer.clone())), get(API)).await;
    assert_eq!(
        (error.kind(), error.delivery(), dialer.sockets().total()),
        (ErrorKind::DeadlineExceeded, Delivery::NeverSent, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn no_duration_is_too_large() {
    let max = Duration::MAX;
    let layer = DeadlineLayer::new(max)
        .dial_timeout(max)
        .attempt_timeout(max)
        .head_timeout(max)
        .idle_timeout(max);
    let layer = layer.propagate(tower_deadline::DeadlineHeader::envoy());
    let upstream = Upstream::new(|_| Reply::ok().after(secs(3600)));
    let mut client =
        layer.layer(hyper_client(layer.connector_layer().layer(Dialer::slow(&upstream, secs(60)))));
    let request = post(API, "")
        .header("content-type", "application/grpc")
        .with(tower_deadline::Deadline::after(max));
    assert_eq!(read(client.call(request).await.unwrap()).await.unwrap(), "ok");
}

#[tokio::test(start_paused = true)]
async fn a_silent_http2_connection_stops_receiving_calls() {
    let upstream = Upstream::raw(|connection, io| async move {
        let mut frames = testkit::frames::Frames::accept(io).await;
        if connection > 0 {
            return frames.serve(|| ()).await;
        }
        let stream = frames.next_request().await.unwrap();
        frames.ok(stream).await;
        std::future::pending().await
    });
    let (layer, dialer) = (DeadlineLayer::new(ms(200)), Dialer::new(&upstream));
    let mut client = layer.layer(h2_client(layer.connector_layer().layer(dialer.clone())));
    client.call(get(API)).await.unwrap();
    failure(&mut client, get(API)).await;
    client.call(get(API)).await.unwrap();
    settle().await;
    assert_eq!((dialer.sockets().total(), dialer.sockets().now()), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn one_slow_call_on_a_healthy_http2_connection_disturbs_no_other() {
    let upstream = Upstream::new(|seen| {
        if seen.path() == "/slow" { Reply::hang() } else { Reply::ok().after(ms(30)) }
    });
    let (layer, dialer) = (DeadlineLayer::new(ms(200)), Dialer::new(&upstream));
    let mut client = layer.layer(h2_client(layer.connector_layer().layer(dialer.clone())));
    client.call(get(API)).await.unwrap();
    let slow = tokio::spawn(client.call(get("http://api.test/slow")));
    for _ in 0..20 {
        client.call(get(API)).await.unwrap();
    }
    assert!(slow.await.unwrap().unwrap_err().is_timeout());
    assert_eq!(dialer.sockets().total(), 1);
}

#[test]
fn a_layer_is_built_outside_a_runtime_and_used_from_several() {
    let (mut service, _inner) = mocked(DeadlineLayer::new(ms(20)));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (first, second) = (runtime(), runtime());
    for runtime in [&first, &second, &first] {
        assert!(runtime.block_on(service.call(get(API))).unwrap_err().is_timeout());
    }
    let mut moved = Box::pin(service.call(get(API)));
    assert!(first.block_on(testkit::is_pending(&mut moved)));
    drop(first);
    assert!(second.block_on(moved).unwrap_err().is_timeout());
}

#[tokio::test(start_paused = true)]
async fn an_http2_connection_that_never_answers_is_left_under_overlapping_calls() {
    let upstream = Upstream::raw(|connection, io| async move {
        let frames = testkit::frames::Frames::accept(io).await;
        if connection == 0 {
            std::future::pending::<()>().await;
        }
        frames.serve(|| ()).await;
    });
    let layer = DeadlineLayer::new(ms(200));
    let mut client = layer.layer(h2_client(layer.connector_layer().layer(Dialer::new(&upstream))));
    for _ in 0..10 {
        tokio::spawn(client.call(get(API)));
        sleep(ms(50)).await;
    }
    client.call(get(API)).await.unwrap();
}
