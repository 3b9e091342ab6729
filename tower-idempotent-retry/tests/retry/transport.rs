//! Real transport errors: which pass, and what each proves.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use hyper_util::client::legacy::connect::HttpConnector;
use testkit::frames::{Frames, REFUSED_STREAM};
use testkit::{
    Dialer, FakeResolver, Reply, Upstream, closed_port, get, h2_client, hyper_builder,
    hyper_client, ms, post, read, request, settle, streaming, tls,
};
use tokio::time::Instant;
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceBuilder};
use tower_http::follow_redirect::FollowRedirect;
use tower_idempotent_retry::StopReason::*;
use tower_idempotent_retry::{ConnectorLayer, Delivery, ErrorKind, IdempotentRetryLayer};

use crate::{API, client, outcome, report};

fn layer() -> IdempotentRetryLayer {
    IdempotentRetryLayer::new()
}

/// Reads the second request on each connection, and closes.
fn stale_after_one() -> Upstream {
    Upstream::new(|seen| {
        if seen.index_on_connection == 0 { Reply::ok().after(ms(1)) } else { Reply::close() }
    })
}

#[tokio::test(start_paused = true)]
async fn a_stale_connection_costs_a_get_no_wait_and_a_post_its_one_try() {
    let upstream = stale_after_one();
    let mut client = client(&layer(), &upstream);
    read(client.call(get(API)).await.unwrap()).await.unwrap();
    settle().await;

    let began = Instant::now();
    assert_eq!(read(client.call(get(API)).await.unwrap()).await.unwrap(), "ok");
    assert_eq!((began.elapsed(), upstream.count()), (ms(1), 3));
    settle().await;

    let error = client.call(post(API, "order")).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.delivery(), upstream.count()),
        (ErrorKind::Transport, Delivery::PossiblyProcessed, 4)
    );
}

#[tokio::test(start_paused = true)]
async fn a_pool_of_stale_connections_gets_one_free_resend_and_a_new_socket_with_a_connector_layer()
{
    for (is_watched, expected) in [(true, (2, Final)), (false, (4, AttemptsExhausted))] {
        let dialer = testkit::Dialer::new(&stale_after_one());
        let mut client = match is_watched {
            true => {
                let connector = ConnectorLayer::default().layer(dialer);
                BoxCloneSyncService::new(layer().layer(testkit::hyper_builder().build(connector)))
            }
            false => {
                BoxCloneSyncService::new(layer().layer(testkit::hyper_builder().build(dialer)))
            }
        };
        let warm = (0..50).map(|_| client.call(get(API))).map(async |call| read(call.await?).await);
        futures_util::future::try_join_all(warm).await.unwrap();
        settle().await;
        let report = client
            .call(get(API))
            .await
            .map_or_else(|it| it.report().clone(), |it| it.body().report());
        assert_eq!(outcome(report), expected);
    }
}

#[tokio::test]
async fn a_refused_connection_proves_a_post_unsent_unless_strict() {
    let (url, _reserved) = closed_port();
    let quick = layer().backoff(ms(1), ms(1));
    for (layer, expected) in
        [(quick.clone(), (3, AttemptsExhausted)), (quick.strict(true), (1, NotIdempotent))]
    {
        let error =
            layer.layer(hyper_client(HttpConnector::new())).call(post(&url, "")).await.unwrap_err();
        assert_eq!((error.kind(), error.delivery()), (ErrorKind::Connect, Delivery::NeverSent));
        assert_eq!(outcome(error.report().clone()), expected);
    }
}

#[tokio::test]
async fn a_connect_error_after_a_redirect_below_us_proves_nothing() {
    let (dead, _reserved) = closed_port();
    for (body, watched) in [("", false), ("order", false), ("", true), ("order", true)] {
        let dead = dead.clone();
        let upstream =
            Upstream::new(move |_| Reply::status(303).header("location", &dead)).listen().await;
        let request = post(upstream.url("/"), body);
        let error = if watched {
            let connector = ConnectorLayer::default().layer(HttpConnector::new());
            layer().layer(FollowRedirect::new(hyper_client(connector))).call(request).await
        } else {
            layer()
                .layer(FollowRedirect::new(hyper_client(HttpConnector::new())))
                .call(request)
                .await
        };
        assert_eq!(
            (error.unwrap_err().delivery(), upstream.count()),
            (Delivery::PossiblyProcessed, 1)
        );
    }
    // With no first send, the unread body is the proof.
    let mut client = layer()
        .backoff(ms(1), ms(1))
        .layer(FollowRedirect::new(hyper_client(HttpConnector::new())));
    assert_eq!(
        client.call(post(&dead, "order")).await.unwrap_err().delivery(),
        Delivery::NeverSent
    );
}

#[tokio::test(start_paused = true)]
async fn a_refused_stream_is_resent_a_bounded_number_of_times() {
    for (refusals, expected, runs) in [(1, (2, Final), 1), (usize::MAX, (3, AttemptsExhausted), 0)]
    {
        let ran = Arc::new(AtomicUsize::new(0));
        let count = ran.clone();
        let upstream = Upstream::raw(move |_, io| {
            let count = count.clone();
            async move {
                let mut frames = Frames::accept(io).await;
                for _ in 0..refusals {
                    let Some(stream) = frames.next_request().await else { return };
                    frames.reset(stream, REFUSED_STREAM).await;
                }
                frames.serve(|| _ = count.fetch_add(1, SeqCst)).await;
            }
        });
        let report =
            report(&mut layer().layer(h2_client(Dialer::new(&upstream))), post(API, "order")).await;
        assert_eq!(
            report.delivery(),
            if runs == 0 { Delivery::Refused } else { Delivery::Answered }
        );
        assert_eq!((outcome(report), ran.load(SeqCst)), (expected, runs));
    }
}

#[tokio::test(start_paused = true)]
async fn goaway_frees_only_the_streams_above_its_last_id() {
    for code in [0, 2] {
        let upstream = Upstream::raw(move |connection, io| async move {
            let mut frames = Frames::accept(io).await;
            if connection > 0 {
                return frames.serve(|| ()).await;
            }
            assert_eq!(
                (frames.next_request().await, frames.next_request().await),
                (Some(1), Some(3))
            );
            frames.go_away(1, code).await;
        });
        let mut client = layer().layer(h2_client(Dialer::new(&upstream)));
        let first = tokio::spawn(client.call(post(API, "one")));
        settle().await;
        assert_eq!(outcome(report(&mut client, post(API, "three")).await), (2, Final));
        let error = first.await.unwrap().unwrap_err();
        assert_eq!((error.delivery(), error.attempts()), (Delivery::PossiblyProcessed, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn goaway_proves_nothing_unless_the_body_was_read() {
    let upstream = Upstream::raw(|connection, io| async move {
        let mut frames = Frames::accept(io).await;
        if connection > 0 {
            return frames.serve(|| ()).await;
        }
        assert_eq!(frames.next_request().await, Some(1));
        frames.go_away(0, 0).await;
    });
    let mut client = layer().layer(h2_client(Dialer::new(&upstream)));
    let report = report(&mut client, post(API, "")).await;
    assert_eq!(
        (report.delivery(), outcome(report)),
        (Delivery::PossiblyProcessed, (1, NotIdempotent))
    );
}

#[tokio::test(start_paused = true)]
async fn a_reset_stream_or_a_cut_tls_connection_is_transient_and_proves_nothing() {
    for alpn in ["h2", "http/1.1"] {
        let upstream = Upstream::new(|_| Reply::close()).tls(&[alpn]);
        let mut client = layer().layer(hyper_client(tls::connector(Dialer::new(&upstream))));
        assert_eq!(report(&mut client, get(upstream.url("/"))).await.attempts(), 3, "{alpn}");
        let report = report(&mut client, post(upstream.url("/"), "order")).await;
        assert_eq!(
            (report.delivery(), outcome(report)),
            (Delivery::PossiblyProcessed, (1, NotIdempotent))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn permanent_failures_get_one_attempt() {
    let upstream = Upstream::new(|_| Reply::ok()).tls(&["http/1.1"]);
    let distrustful =
        hyper_rustls::HttpsConnector::from((Dialer::new(&upstream), tls::distrustful_config()));
    let error =
        layer().layer(hyper_client(distrustful)).call(get(upstream.url("/"))).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.attempts(), upstream.sockets().total()),
        (ErrorKind::Connect, 1, 1)
    );

    let garbage = Upstream::raw(|_, mut io| async move {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        _ = io.read(&mut [0; 1024]).await;
        _ = io.write_all(b"SSH-2.0-OpenSSH\r\n").await;
    });
    assert_eq!(outcome(report(&mut client(&layer(), &garbage), get(API)).await), (1, Final));

    let error = client(&layer(), &garbage).call(get("/relative")).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.delivery(), error.attempts()),
        (ErrorKind::InvalidRequest, Delivery::NeverSent, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_lookup_is_transient() {
    let connector = HttpConnector::new_with_resolver(FakeResolver(ms(1)));
    let report =
        report(&mut layer().layer(hyper_client(connector)), post("http://host.invalid", "")).await;
    assert_eq!((report.delivery(), report.attempts()), (Delivery::NeverSent, 3));
}

#[tokio::test]
async fn a_failing_request_body_gets_one_attempt_even_if_its_error_is_a_connect_error() {
    let (url, _reserved) = closed_port();
    for http2 in [false, true] {
        let other_call = hyper_client(HttpConnector::new()).request(get(&url)).await.unwrap_err();
        let upstream = Upstream::new(|_| Reply::hang());
        let mut client = ServiceBuilder::new()
            .layer(layer())
            .service(hyper_builder().http2_only(http2).build(Dialer::new(&upstream)));
        let (sender, body) = streaming();
        sender.data("part");
        sender.fail(std::io::Error::other(other_call));
        let error = client.call(request("PUT", API, body)).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.attempts(), error.delivery()),
            (ErrorKind::RequestBody, 1, Delivery::PossiblyProcessed)
        );
        assert!(std::error::Error::source(&error).unwrap().is::<std::io::Error>());
    }
}

#[tokio::test]
async fn a_body_that_hyper_does_not_read_is_no_proof() {
    use testkit::RequestExt;
    let (dead, _reserved) = closed_port();
    let upstream =
        Upstream::new(move |_| Reply::status(303).header("location", &dead)).listen().await;
    let empty_stream =
        request("POST", upstream.url("/"), streaming().1).header("content-length", "0");
    let error = layer()
        .layer(FollowRedirect::new(hyper_client(HttpConnector::new())))
        .call(empty_stream)
        .await;
    assert_eq!((error.unwrap_err().delivery(), upstream.count()), (Delivery::PossiblyProcessed, 1));
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_closes_before_any_write_proves_a_post_unsent_to_a_connector_layer() {
    let dialer = Dialer::slow(&Upstream::raw(|_, _closed_at_once| async {}), ms(10));
    let watched = report(
        &mut layer().layer(hyper_client(ConnectorLayer::default().layer(dialer.clone()))),
        post(API, "order"),
    )
    .await;
    assert_eq!((watched.delivery(), watched.attempts()), (Delivery::NeverSent, 3));
    let unwatched = report(&mut layer().layer(hyper_client(dialer)), post(API, "order")).await;
    assert_eq!((unwatched.delivery(), unwatched.attempts()), (Delivery::PossiblyProcessed, 1));
}

#[tokio::test]
async fn a_conditional_write_that_never_left_is_resent() {
    use testkit::RequestExt;
    let (dead, _reserved) = closed_port();
    let put = request("PUT", dead, testkit::full("v2")).header("if-none-match", "*");
    let mut client = layer().backoff(ms(1), ms(1)).layer(hyper_client(HttpConnector::new()));
    assert_eq!(outcome(report(&mut client, put).await), (3, AttemptsExhausted));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_hyper_hands_back_on_http1_was_never_sent() {
    let upstream = Upstream::new(|_| Reply::status(204));
    let connector = ConnectorLayer::default().layer(Dialer::new(&upstream));
    let mut client = layer().layer(hyper_builder().retry_canceled_requests(false).build(connector));
    client.call(get(API)).await.unwrap();
    settle().await;
    // The close and the request reach the connection's task together.
    upstream.restart();
    assert_eq!(
        (outcome(report(&mut client, post(API, "order")).await), upstream.count()),
        ((2, Final), 2)
    );
}
