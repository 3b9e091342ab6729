//! What is retried and when, and the clocks of an upload.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use testkit::frames::{Frames, REFUSED_STREAM};
use testkit::{Dialer, Reply, RequestExt, Upstream, full, get, ms, post, request, secs, streaming};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt};
use tower_outbound::retry::IdempotentRetryLayer;
use tower_outbound::{Client, Delivery, ErrorKind, Phase};

use crate::{API, both_pools, every_setup, over, speaking};

#[tokio::test(start_paused = true)]
async fn the_first_retry_is_quick_and_the_last_outlasts_a_blip() {
    let began = Instant::now();
    let upstream =
        Upstream::new(move |seen| Reply::status(if seen.at < began + ms(500) { 503 } else { 200 }));
    let client = IdempotentRetryLayer::new().layer(testkit::hyper_client(Dialer::new(&upstream)));
    let responses = try_join_all((0..20).map(|_| client.clone().oneshot(get(API)))).await.unwrap();
    assert!(responses.iter().all(|response| response.status() == 200));
    assert_eq!(upstream.received().iter().filter(|seen| seen.at <= began + ms(100)).count(), 40);
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_told_the_same_wait_do_not_return_together() {
    let upstream = Upstream::new(|seen| {
        if seen.index < 80 { Reply::status(429).header("retry-after", "2") } else { Reply::ok() }
    });
    let (client, began) = (over(Client::builder(), &upstream), Instant::now());
    join_all((0..80).map(|_| client.send(get(API)))).await;
    let mut returns: Vec<_> =
        upstream.received()[80..].iter().map(|seen| seen.at - began).collect();
    assert!(returns.len() == 80 && returns.iter().all(|at| (secs(2)..=ms(2201)).contains(at)));
    returns.dedup();
    assert!(returns.len() > 40);
}

/// Reads once, answers with `answer`, and closes.
fn proxy(answer: &'static [u8]) -> Upstream {
    Upstream::raw(move |_, mut io| async move {
        _ = io.read(&mut [0; 1024]).await;
        _ = io.write_all(answer).await;
        _ = io.read(&mut [0; 1024][..answer.len().min(2) * 512]).await;
    })
}

#[tokio::test(start_paused = true)]
async fn a_proxy_that_fails_is_transient_unless_it_wants_credentials() {
    let uri = || "http://proxy.test".parse().unwrap();
    for setup in both_pools(false) {
        let tunnel = |answer| {
            setup.build(Client::builder(), Tunnel::new(uri(), Dialer::new(&proxy(answer))))
        };
        let socks =
            setup.build(Client::builder(), SocksV5::new(uri(), Dialer::new(&proxy(b"\x05\x00"))));
        for (client, attempts) in [
            (tunnel(b"HTTP/1.1 502 Bad Gateway\r\n\r\n"), 3),
            (tunnel(b"HTTP/1.1 503 Unavailable\r\n\r\n"), 3),
            (tunnel(b""), 3),
            (socks, 3),
            (tunnel(b"HTTP/1.1 407 Who are you\r\n\r\n"), 1),
        ] {
            let error = client.send(post(API, "order")).await.unwrap_err();
            assert_eq!(
                (error.kind(), error.delivery(), error.attempts()),
                (ErrorKind::Connect, Delivery::NeverSent, attempts),
                "{setup:?}: {error:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_scheme_that_is_not_http_gets_one_attempt() {
    let error = Client::new().send(get("ftp://127.0.0.1:1/")).await.unwrap_err();
    assert_eq!((error.attempts(), error.delivery()), (1, Delivery::NeverSent));
}

#[test]
fn a_get_whose_connection_goes_with_its_runtime_is_retried() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for setup in every_setup() {
        let (servers, gone, running) =
            (tokio::runtime::Runtime::new().unwrap(), runtime(), runtime());
        let upstream = servers.block_on(
            Upstream::new(|seen| if seen.index == 1 { Reply::hang() } else { Reply::ok() })
                .listen(),
        );
        let client = setup.over(Client::builder(), &upstream);
        gone.block_on(client.fetch(API)).unwrap();
        let mut call = client.fetch(API);
        running.block_on(testkit::is_pending(&mut call));
        gone.block_on(testkit::eventually("it has arrived", || upstream.count() == 2));
        drop(gone);
        assert_eq!(running.block_on(call).unwrap(), "ok", "{setup:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_body_in_memory_is_replayed_and_each_attempt_is_on_record() {
    for setup in every_setup() {
        let upstream = Upstream::new(|seen| match seen.index {
            0 => Reply::status(503),
            1 => Reply::close().after(ms(7)),
            _ => Reply::status(404),
        });
        let response = setup
            .over(Client::builder(), &upstream)
            .send(request("PUT", API, full(vec![7; 5 << 20])))
            .await;
        let report = response.unwrap().body().report();
        let history: Vec<_> =
            report.history().iter().map(|it| (it.status, it.error, it.delivery)).collect();
        let expected = [
            (Some(StatusCode::SERVICE_UNAVAILABLE), None, Delivery::Answered),
            (None, Some(ErrorKind::Transport), Delivery::PossiblyProcessed),
            (Some(StatusCode::NOT_FOUND), None, Delivery::Answered),
        ];
        assert_eq!((&history[..], report.history()[1].time), (&expected[..], ms(7)), "{setup:?}");
        assert!(upstream.received().iter().all(|seen| seen.body.len() == 5 << 20));
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_refusal_of_a_grpc_call_costs_no_attempt() {
    for setup in both_pools(true) {
        let refused = Arc::new(AtomicUsize::new(0));
        let count = refused.clone();
        let upstream = Upstream::raw(move |_, io| {
            let count = count.clone();
            async move {
                let mut frames = Frames::accept(io).await;
                while let Some(stream) = frames.next_request().await {
                    count.fetch_add(1, SeqCst);
                    frames.reset(stream, REFUSED_STREAM).await;
                }
            }
        });
        let call = post(API, "message").header("content-type", "application/grpc");
        let error = setup.over(Client::builder(), &upstream).send(call).await.unwrap_err();
        assert_eq!((error.delivery(), refused.load(SeqCst)), (Delivery::Refused, 4), "{setup:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_stalls_fails_in_its_own_phase_but_a_quiet_one_goes_on() {
    for setup in every_setup() {
        let builder =
            || Client::builder().deadline(|it| it.idle_timeout(ms(500)).response_timeout(ms(700)));
        let (stalling, began) =
            (Upstream::new(|_| Reply::hang().without_reading()), Instant::now());
        let upload = request("POST", API, full(vec![7; 8 << 20]));
        let error = setup.over(builder(), &stalling).send(upload).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.phase(), began.elapsed()),
            (ErrorKind::IdleTimeout, Phase::Upload, ms(500)),
            "{setup:?}"
        );

        let ((sender, body), began) = (streaming(), Instant::now());
        let feed = async move {
            for _ in 0..3 {
                sender.data("part");
                sleep(secs(2)).await;
            }
        };
        let client = setup.over(builder(), &Upstream::new(|_| Reply::hang()));
        let error = tokio::join!(client.send(request("POST", API, body)), feed).0.unwrap_err();
        assert_eq!(
            (error.phase(), error.report().uploaded(), began.elapsed()),
            (Phase::Head, 12, ms(6700)),
            "{setup:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_body_that_panics_fails_its_call_at_once() {
    for setup in every_setup() {
        let frames = futures_util::stream::poll_fn(
            |_| -> std::task::Poll<Option<std::io::Result<http_body::Frame<Bytes>>>> {
                panic!("a broken body")
            },
        );
        let client = setup.over(Client::builder(), &Upstream::new(|_| Reply::hang()));
        let error =
            client.send(request("POST", API, StreamBody::new(frames).boxed())).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.report().total()),
            (ErrorKind::RequestBody, Some(ms(0))),
            "{setup:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn tonics_own_timeout_can_lengthen_a_call_and_a_forwarded_header_cannot() {
    for (is_tonics, length) in [(true, 120), (false, 30)] {
        let mut call: Request<_> = post(API, "message")
            .header("content-type", "application/grpc")
            .header("grpc-timeout", "120S");
        if is_tonics {
            call = call.with(tonic::GrpcMethod::new("echo.Echo", "Get"));
        }
        let error =
            over(speaking(true), &Upstream::new(|_| Reply::hang())).send(call).await.unwrap_err();
        assert_eq!(error.report().total(), Some(secs(length)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_inbound_default_spares_a_stream_but_the_callers_own_deadline_does_not() {
    for sent in [None, Some("5S")] {
        let (sender, body) = streaming();
        let client =
            over(Client::builder().deadline(|it| it.head_only(true)), &Upstream::body_once(body));
        let handler = tower::service_fn(move |_: Request<_>| client.send(get(API)));
        let inbound =
            sent.into_iter().fold(get("/"), |request, time| request.header("grpc-timeout", time));
        let response = tower_outbound::InboundDeadlineLayer::new(secs(10))
            .layer(handler)
            .oneshot(inbound)
            .await
            .unwrap();
        sleep(secs(60)).await;
        drop(sender);
        assert_eq!(testkit::read(response).await.is_ok(), sent.is_none());
    }
}
