//! How long a socket stays.

use testkit::{Dialer, Reply, Upstream, get, hyper_builder, ms, post, read, secs, streaming};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tower::{Layer, Service};
use tower_route_limit::RouteLimitLayer;

use crate::{API, client, fetch};

#[tokio::test(start_paused = true)]
async fn an_idle_socket_closes_on_time_and_one_in_use_never() {
    for http2 in [false, true] {
        let upstream = Upstream::new(|_| Reply::ok().after(secs(120)));
        let (layer, dialer) = (RouteLimitLayer::new(1), Dialer::new(&upstream));
        let client = layer.layer(
            hyper_builder().http2_only(http2).build(layer.connector_layer().layer(dialer.clone())),
        );
        fetch(&client, API).await.unwrap();
        sleep(ms(49_990)).await;
        assert_eq!(dialer.sockets().now(), 1);
        sleep(ms(20)).await;
        assert_eq!((dialer.sockets().now(), upstream.sockets().now()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn posts_never_meet_the_servers_keep_alive_timeout() {
    // The close takes 100 ms to reach the client, and a request sent meanwhile is lost.
    let upstream = Upstream::raw(|_, mut io| async move {
        while let Ok(Ok(1..)) = timeout(secs(2), io.read(&mut [0; 1024])).await {
            _ = io
                .write_all(b"HTTP/1.1 200 OK\r\nKeep-Alive: timeout=2\r\ncontent-length: 0\r\n\r\n")
                .await;
        }
        sleep(ms(100)).await;
    });
    let mut client = client(&RouteLimitLayer::new(1), &Dialer::new(&upstream));
    for gap in (1900..2200).step_by(20) {
        client.call(post(API, "order")).await.unwrap();
        sleep(ms(gap)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn keep_alive_is_read_as_servers_write_it() {
    let closes_within = async |value: String, limit| {
        let upstream = Upstream::new(move |_| Reply::ok().header("keep-alive", &value));
        let dialer = Dialer::new(&upstream);
        let client = client(&RouteLimitLayer::new(1), &dialer);
        fetch(&client, API).await.unwrap();
        sleep(limit).await;
        dialer.sockets().now() == 0
    };
    for value in
        ["timeout=5", "Timeout = 5 , max=100", "max=100,TIMEOUT=\"5\"", "timeout=5.0; max=3"]
    {
        assert!(!closes_within(value.into(), ms(3990)).await, "{value}");
        assert!(closes_within(value.into(), ms(4010)).await, "{value}");
    }
    for value in [
        "timeout=",
        "timeout=-1",
        "timeout=NaN",
        "timeout=inf",
        "timeout=99999999999999999999999",
        "max=5",
    ] {
        assert!(!closes_within(value.into(), secs(49)).await, "{value}");
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let value = testkit::garble(&mut rng, "timeout=5, max=\"100\"; 1e308");
        assert!(closes_within(value.clone(), secs(51)).await, "{value}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_maximum_age_moves_traffic_without_failing_a_call_or_cutting_a_stream() {
    for http2 in [false, true] {
        let (sender, body) = streaming();
        let old = Upstream::body_then(body, || Reply::ok().after(ms(7)));
        let new = Upstream::new(|_| Reply::ok().after(ms(7)));
        let (layer, dialer) = (RouteLimitLayer::new(5).max_age(ms(200)), Dialer::slow(&old, ms(3)));
        let mut client = layer.layer(
            hyper_builder().http2_only(http2).build(layer.connector_layer().layer(dialer.clone())),
        );
        let stream = client.call(get(API)).await.unwrap();

        let moving = async {
            sleep(ms(100)).await;
            dialer.redirect(&new);
            sleep(ms(220)).await;
            old.count()
        };
        let ((), at_max_age) = tokio::join!(crate::hammer(&client, API, 8, 60), moving);
        assert_eq!(old.count(), at_max_age);
        assert!(new.count() > 200 && dialer.sockets().peak() <= 5);
        sender.data("whole");
        drop(sender);
        assert_eq!(read(stream).await.unwrap(), "whole");
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_was_answered_early_is_not_cut_by_an_eviction() {
    const SIZE: usize = 4 << 20;
    let (report, mut reports) = tokio::sync::mpsc::unbounded_channel();
    let upstream = Upstream::raw(move |_, mut io| {
        let report = report.clone();
        async move {
            let (mut buffer, mut total) = (vec![0; 16 << 10], 0);
            while let Ok(length @ 1..) = io.read(&mut buffer).await {
                if total == 0 {
                    _ = io.write_all(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n").await;
                }
                total += length;
                sleep(ms(5)).await;
            }
            _ = report.send(total);
        }
    });
    let mut client = client(&RouteLimitLayer::new(1), &Dialer::new(&upstream));
    client.call(testkit::request("PUT", API, testkit::full(vec![b'A'; SIZE]))).await.unwrap();
    fetch(&client, "http://api.test:80").await.unwrap();
    assert!(reports.recv().await.unwrap() > SIZE);
}

#[tokio::test(start_paused = true)]
async fn idle_time_counts_from_the_servers_last_byte_though_the_reader_was_late() {
    let upstream = Upstream::new(|seen| {
        Reply::ok().header("keep-alive", "timeout=2").after(ms(500 * seen.index as u64))
    });
    let dialer = Dialer::new(&upstream);
    let mut client = client(&RouteLimitLayer::new(1), &dialer);
    fetch(&client, API).await.unwrap();
    testkit::settle().await;
    let held = client.call(get(API)).await.unwrap();
    sleep(ms(1100)).await;
    read(held).await.unwrap();
    sleep(ms(410)).await;
    assert_eq!(dialer.sockets().now(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_retired_http2_socket_does_not_block_the_lane_that_dialled_it() {
    let upstream = Upstream::new(|seen| {
        if seen.path() == "/lane" { Reply::ok().after(ms(10)) } else { Reply::hang() }
    });
    let layer = RouteLimitLayer::new(2)
        .max_age(secs(1))
        .lane(tower_route_limit::Lane::path_prefix("lane", 1, "/lane"));
    let client =
        layer.layer(testkit::h2_client(layer.connector_layer().layer(Dialer::new(&upstream))));
    let first = tokio::spawn(fetch(&client, "http://api.test/lane"));
    sleep(ms(5)).await;
    let _stream = tokio::spawn(fetch(&client, API));
    first.await.unwrap().unwrap();
    sleep(secs(2)).await;
    timeout(ms(50), fetch(&client, "http://api.test/lane")).await.unwrap().unwrap();
}
