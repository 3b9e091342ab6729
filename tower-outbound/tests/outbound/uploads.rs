//! Uploads that outlast their answer, stall, or move slowly.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use testkit::{Reply, RequestExt, Upstream, full, get, ms, request, secs};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::sleep;
use tower_outbound::{Client, Timeout};

use crate::{API, Setup, both_pools};

/// Over HTTP/2 with small windows, answers a POST at once and reads it slowly, and never answers a
/// GET. Tells how much of each POST it got.
fn slow_reader(first_pause: Duration, pause: Duration) -> (Upstream, UnboundedReceiver<usize>) {
    let (report, reports) = unbounded_channel();
    let upstream = Upstream::raw(move |_, io| {
        let report = report.clone();
        let service = hyper::service::service_fn(move |request: http::Request<_>| {
            let report = report.clone();
            async move {
                if request.method() == "GET" {
                    std::future::pending::<()>().await;
                }
                let mut body: hyper::body::Incoming = request.into_body();
                tokio::spawn(async move {
                    sleep(first_pause).await;
                    let mut total = 0;
                    while let Some(Ok(frame)) = body.frame().await {
                        total += frame.data_ref().map_or(0, |data| data.len());
                        sleep(pause).await;
                    }
                    report.send(total)
                });
                http::Response::builder().body(String::new())
            }
        });
        let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(65_535);
        async move { _ = builder.serve_connection(TokioIo::new(io), service).await }
    });
    (upstream, reports)
}

#[tokio::test(start_paused = true)]
async fn another_calls_timeout_does_not_cut_an_upload_that_was_answered_early() {
    for setup in both_pools(true) {
        let (upstream, mut received) = slow_reader(secs(1), ms(10));
        let client = setup.over(Client::builder(), &upstream);
        client.send(request("POST", API, full(vec![1; 200_000]))).await.unwrap();
        sleep(ms(10)).await;
        client.send(get(API).with(Timeout::total(ms(100)))).await.unwrap_err();
        assert_eq!(received.recv().await, Some(200_000), "{setup:?}");
    }
}

async fn outlasts_the_maximum_age(setup: Setup, on_a_socket: bool) {
    let (upstream, mut received) = slow_reader(ms(0), ms(1));
    let upstream = if on_a_socket { upstream.listen().await } else { upstream };
    let client = setup.over(Client::builder().limit(|it| it.max_age(ms(100))), &upstream);
    client.send(request("POST", API, full(vec![1; 4 << 20]))).await.unwrap();
    assert_eq!(received.recv().await, Some(4 << 20), "{setup:?}");
    testkit::eventually("the socket closes", || upstream.sockets().now() == 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_maximum_age_does_not_cut_an_upload_that_was_answered_early() {
    for setup in both_pools(true) {
        outlasts_the_maximum_age(setup, false).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_does_it_on_a_real_socket() {
    futures_util::future::join_all(both_pools(true).map(|it| outlasts_the_maximum_age(it, true)))
        .await;
}

#[tokio::test(start_paused = true)]
async fn an_http2_upload_that_the_server_stops_reading_is_let_go() {
    for (setup, status) in both_pools(true).into_iter().flat_map(|it| [(it, 413), (it, 200)]) {
        let upstream = Upstream::new(move |_| Reply::status(status).without_reading());
        let client = setup.over(Client::builder().timeout(secs(2)), &upstream);
        let data = bytes::Bytes::from(vec![1; 4 << 20]);
        drop(client.send(request("POST", API, full(data.clone()))).await.unwrap());
        sleep(if status == 200 { ms(2010) } else { ms(10) }).await;
        assert!(data.is_unique() && upstream.sockets().now() == 0, "{setup:?} {status}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_early_answer_is_returned_though_the_upload_breaks() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let upstream = Upstream::raw(|_, mut io| async move {
        _ = io.read(&mut [0; 1024]).await;
        _ = io.write_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 3\r\n\r\nbig").await;
    });
    let (upstream, data) = (upstream.listen().await, bytes::Bytes::from(vec![1; 16 << 20]));
    for setup in both_pools(false) {
        for _ in 0..100 {
            let client = setup.over(Client::builder(), &upstream);
            let response = client.send(request("POST", API, full(data.clone()))).await.unwrap();
            assert_eq!(response.status(), 413);
            assert_eq!(testkit::read(response).await.unwrap(), "big");
        }
    }
}
