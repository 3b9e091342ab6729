//! From the head on.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use testkit::{
    Dialer, Reply, RequestExt, Upstream, get, h2_client, hyper_client, ms, read, request, secs,
    settle, streaming,
};
use tokio::runtime::Handle;
use tokio::time::sleep;
use tower::{Layer, Service, service_fn};
use tower_deadline::{Deadline, DeadlineLayer, ErrorKind, Phase, Timeout};

use crate::{API, failure, mocked};

/// Sends the head after `head`, and then a byte after each of `gaps`.
fn dripping(head: Duration, gaps: Vec<Duration>) -> Upstream {
    Upstream::new(move |_| {
        let ((sender, body), gaps) = (streaming(), gaps.clone());
        tokio::spawn(async move {
            sleep(head).await;
            for gap in gaps {
                sleep(gap).await;
                sender.data("x");
            }
        });
        Reply::ok().body(body).after(head)
    })
}

#[tokio::test(start_paused = true)]
async fn the_body_gets_only_what_the_head_left() {
    let mut client = DeadlineLayer::new(ms(300))
        .layer(hyper_client(Dialer::new(&dripping(ms(200), vec![ms(50); 9]))));
    let (error, after) = failure(&mut client, get(API)).await;
    assert_eq!(
        (error.kind(), error.phase(), after),
        (ErrorKind::DeadlineExceeded, Phase::Body, ms(300))
    );
    let message = error.to_string();
    assert!(
        message.contains("head 200.0ms, body 100.0ms") && message.contains("use `head_only`"),
        "{message}"
    );
}

#[tokio::test]
async fn an_expired_body_fails_however_fast_its_frames_come() {
    struct Endless;
    impl Body for Endless {
        type Data = Bytes;
        type Error = std::io::Error;

        fn poll_frame(
            self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<std::io::Result<Frame<Bytes>>>> {
            Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(b"x")))))
        }
    }
    let endless = service_fn(async |_| Ok::<_, std::io::Error>(http::Response::new(Endless)));
    let mut body =
        DeadlineLayer::new(ms(200)).layer(endless).call(get(API)).await.unwrap().into_body();
    assert!(testkit::drain(&mut body).await.unwrap_err().is_timeout());
    assert!(body.frame().await.unwrap().is_err() && !body.is_end_stream());
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_response_closes_its_http1_socket_and_fails_a_later_read() {
    let upstream = Upstream::new(|_| Reply::ok().text(vec![0; 1 << 20]));
    let mut client = DeadlineLayer::new(ms(200)).layer(hyper_client(Dialer::new(&upstream)));
    let forgotten = client.call(get(API)).await.unwrap();
    assert_eq!(Deadline::of_response(forgotten.body()).unwrap().remaining(), ms(200));
    sleep(ms(199)).await;
    assert_eq!(upstream.sockets().now(), 1);
    sleep(ms(2)).await;
    assert_eq!(upstream.sockets().now(), 0);

    assert_eq!(forgotten.body().size_hint().exact(), None);
    let error = read(forgotten).await.unwrap_err();
    assert!(error.is_timeout() && error.to_string().contains("never read"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_response_resets_only_its_http2_stream() {
    let (sender, body) = streaming();
    let upstream = Upstream::body_then(body, Reply::ok);
    let layer = DeadlineLayer::new(ms(200));
    let mut client = layer.layer(h2_client(layer.connector_layer().layer(Dialer::new(&upstream))));
    let _forgotten = client.call(get(API)).await.unwrap();
    sleep(ms(201)).await;
    assert!(sender.is_closed());
    client.call(get(API)).await.unwrap();
    assert_eq!(upstream.sockets().total(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_outlasts_its_answer_ends_at_the_deadline_and_never_looks_complete() {
    let upstream = Upstream::new(|_| Reply::status(200).early());
    let mut client = DeadlineLayer::new(ms(200)).layer(hyper_client(Dialer::new(&upstream)));
    let (sender, body) = streaming();
    sender.data("part");
    client.call(request("PUT", API, body)).await.unwrap();
    sleep(ms(199)).await;
    assert!(!sender.is_closed());
    sleep(ms(2)).await;
    assert!(sender.is_closed() && !upstream.received()[0].complete);
}

#[tokio::test(start_paused = true)]
async fn a_stream_has_only_an_idle_limit_that_a_slow_reader_does_not_hit() {
    let (default, idle) = (DeadlineLayer::new(ms(200)), Timeout::head_only().idle(ms(100)));
    let per_layer = default.clone().head_only(true).idle_timeout(ms(100));
    let per_route = default.clone().route(API, |route| route.head_only(true).idle_timeout(ms(100)));
    for (layer, timeout) in [(default, Some(idle)), (per_layer, None), (per_route, None)] {
        let request = || timeout.into_iter().fold(get(API), RequestExt::with);
        let client = |head, gaps| layer.layer(hyper_client(Dialer::new(&dripping(head, gaps))));

        let mut steady = client(ms(0), vec![ms(50); 20]);
        assert_eq!(read(steady.call(request()).await.unwrap()).await.unwrap().len(), 20);

        let mut slowly_read = steady.call(request()).await.unwrap();
        while slowly_read.frame().await.transpose().unwrap().is_some() {
            sleep(secs(5)).await;
        }

        let (error, after) = failure(&mut client(ms(0), vec![ms(50), ms(300)]), request()).await;
        assert_eq!((error.kind(), after), (ErrorKind::IdleTimeout, ms(150)));
        let (error, after) = failure(&mut client(secs(1), vec![]), request()).await;
        assert_eq!((error.kind(), after), (ErrorKind::DeadlineExceeded, ms(200)));
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_cap_covers_the_body() {
    let upstream = dripping(ms(0), vec![ms(30); 9]);
    let mut client = DeadlineLayer::new(secs(1))
        .attempt_timeout(ms(100))
        .layer(hyper_client(Dialer::new(&upstream)));
    let (error, after) = failure(&mut client, get(API)).await;
    assert_eq!((error.kind(), after), (ErrorKind::AttemptTimeout, ms(100)));
}

#[tokio::test(start_paused = true)]
async fn calls_share_one_task_that_ends_with_the_traffic() {
    let (mut service, mut inner) = mocked(DeadlineLayer::new(secs(3600)));
    let calls: Vec<_> = (0..100).map(|_| service.call(get(API))).collect();
    sleep(secs(5)).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 1);
    for call in calls {
        inner.next().await.reply(Reply::ok());
        read(call.await.unwrap()).await.unwrap();
    }
    sleep(secs(2)).await;
    settle().await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}
