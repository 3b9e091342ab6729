//! Replaying request bodies, and what becomes of response bodies.

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use testkit::{
    Dialer, Reply, RequestExt, TestBody, Upstream, drain, full, get, hyper_builder, mock, ms, read,
    request, settle, streaming,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;
use tower::{Layer, Service};
use tower_idempotent_retry::StopReason::*;
use tower_idempotent_retry::{BodyFactory, ErrorKind, IdempotentRetryLayer};

use crate::{API, client, outcome, report, statuses};

pub(crate) fn chunks(count: usize, size: usize) -> TestBody {
    let (sender, body) = streaming();
    (0..count).for_each(|index| sender.data(vec![index as u8; size]));
    body
}

#[tokio::test(start_paused = true)]
async fn a_body_past_the_cap_goes_out_once_whole_unless_it_has_a_factory() {
    let five_mib = || chunks(80, 64 * 1024);
    let expected = five_mib().collect().await.unwrap().to_bytes();
    let (plain, with_factory) = (
        request("PUT", API, five_mib()),
        request("PUT", API, five_mib()).with(BodyFactory::new(five_mib)),
    );
    for (request, status, stopped) in
        [(plain, 503, (1, NotReplayable)), (with_factory, 200, (2, Final))]
    {
        let upstream = statuses(&[503, 200]);
        let response = client(&IdempotentRetryLayer::new(), &upstream).call(request).await.unwrap();
        assert_eq!(
            (response.status().as_u16(), outcome(response.body().report())),
            (status, stopped)
        );
        assert_eq!(read(response).await.unwrap(), "body");
        assert!(upstream.received().iter().all(|seen| seen.complete && seen.body == expected));
    }
}

#[tokio::test(start_paused = true)]
async fn the_cap_is_exact_and_spares_a_body_that_is_in_memory() {
    let layer = IdempotentRetryLayer::new().replay_buffer(100);
    for (body, attempts) in
        [(chunks(10, 10), 3), (chunks(101, 1), 1), (full(vec![0; 100]), 3), (full(vec![0; 101]), 3)]
    {
        assert_eq!(
            report(&mut client(&layer, &statuses(&[503])), request("PUT", API, body))
                .await
                .attempts(),
            attempts
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_takes_over_an_upload_in_progress() {
    for http2 in [false, true] {
        let upstream =
            Upstream::new(
                |seen| if seen.index == 0 { Reply::status(503).early() } else { Reply::ok() },
            );
        let mut client = IdempotentRetryLayer::new()
            .layer(hyper_builder().http2_only(http2).build(Dialer::new(&upstream)));
        let (sender, body) = streaming();
        sender.data("one ");
        let call =
            tokio::spawn(client.call(request("PUT", API, body).header("trailer", "checksum")));
        testkit::eventually("the retry", || upstream.count() == 2).await;
        sender.data("two");
        sender.trailer("checksum", "7");
        assert_eq!(call.await.unwrap().unwrap().status(), 200);

        let [abandoned, retry] = &upstream.received()[..] else { panic!("two attempts") };
        assert!(!abandoned.complete && retry.complete);
        assert_eq!(
            (&retry.body[..], &retry.trailers.as_ref().unwrap()["checksum"]),
            (&b"one two"[..], &"7".parse().unwrap())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn frames_pass_at_once_and_are_replayed_without_a_copy() {
    let (mock, mut inner) = mock();
    let (sender, body) = streaming();
    let _call =
        tokio::spawn(IdempotentRetryLayer::new().layer(mock).call(request("PUT", API, body)));
    let mut first = inner.next().await;
    let mut addresses = Vec::new();
    for _ in 0..3 {
        let data = Bytes::from(vec![1; 4096]);
        addresses.push(data.as_ptr());
        sender.data(data);
        assert_eq!(
            first.request.frame().await.unwrap().unwrap().into_data().unwrap().as_ptr(),
            addresses[addresses.len() - 1]
        );
    }
    let mut held = first.reply(Reply::status(503));
    let mut second = inner.next().await;
    for address in addresses {
        assert_eq!(
            second.request.frame().await.unwrap().unwrap().into_data().unwrap().as_ptr(),
            address
        );
    }
    drop(sender);
    assert!(second.request.frame().await.is_none());
    assert!(!held.body().is_end_stream() && held.frame().await.unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn slices_do_not_pin_their_buffers() {
    let (mock, mut inner) = mock();
    let (sender, body) = streaming();
    let _call =
        tokio::spawn(IdempotentRetryLayer::new().layer(mock).call(request("PUT", API, body)));
    let buffers: Vec<_> = (0..20).map(|_| Bytes::from(vec![1; 1 << 20])).collect();
    buffers.iter().for_each(|buffer| sender.data(buffer.slice(1000..5000)));
    drop(sender);
    let mut exchange = inner.next().await;
    assert_eq!(drain(exchange.request.body_mut()).await.unwrap(), 80_000);
    assert_eq!(
        buffers.iter().filter(|buffer| !buffer.is_unique()).count(),
        1,
        "only the first is kept"
    );
    exchange.reply(Reply::status(503));
    assert_eq!(drain(inner.next().await.request.into_body()).await.unwrap(), 80_000);
}

#[tokio::test(start_paused = true)]
async fn every_attempt_has_the_same_head_and_length() {
    let upstream = statuses(&[503]);
    let put = request("PUT", "http://api.test/a?b=c", full("12345"))
        .header("x-a", "1")
        .header("x-a", "2");
    client(&IdempotentRetryLayer::new(), &upstream).call(put).await.unwrap();
    let received = upstream.received();
    assert_eq!((received.len(), received[0].header("content-length")), (3, Some("5")));
    assert!(
        received
            .iter()
            .all(|seen| (&seen.uri, &seen.headers) == (&received[0].uri, &received[0].headers))
    );
}

#[tokio::test(start_paused = true)]
async fn a_small_discarded_response_keeps_its_connection_and_a_stalled_one_holds_nothing_up() {
    let eager = IdempotentRetryLayer::new().backoff(ms(0), ms(0));
    for (stalls, sockets, took) in [(false, 1, ms(10)), (true, 2, ms(50))] {
        let upstream = Upstream::new(move |seen| {
            let (sender, body) = streaming();
            tokio::spawn(async move {
                tokio::time::sleep(ms(if stalls { 60_000 } else { 10 })).await;
                sender.data("busy");
            });
            if seen.index == 0 { Reply::status(503).body(body) } else { Reply::ok() }
        });
        let began = Instant::now();
        client(&eager, &upstream).call(get(API)).await.unwrap();
        settle().await;
        assert_eq!(
            (upstream.received()[1].connection + 1, upstream.received()[1].at - began),
            (sockets, took)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_body_is_an_error_unless_responses_are_buffered() {
    let upstream = || {
        Upstream::raw(|connection, mut io| async move {
            _ = io.read(&mut [0; 1024]).await;
            let body = if connection == 0 { "a".repeat(400) } else { "b".repeat(1000) };
            _ = io
                .write_all(
                    format!("HTTP/1.1 200 OK\r\ncontent-length: 1000\r\n\r\n{body}").as_bytes(),
                )
                .await;
        })
    };
    let fetch = async |buffer| {
        read(
            client(&IdempotentRetryLayer::new().buffer_responses(buffer), &upstream())
                .call(get(API))
                .await?,
        )
        .await
    };
    assert_eq!(fetch(0).await.unwrap_err().kind(), ErrorKind::ResponseBody);
    assert_eq!(fetch(999).await.unwrap_err().kind(), ErrorKind::ResponseBody);
    assert_eq!(fetch(1000).await.unwrap(), "b".repeat(1000));
}

#[tokio::test(start_paused = true)]
async fn a_response_larger_than_the_buffer_streams_on_whole() {
    let upstream = Upstream::new(|_| Reply::ok().body(chunks(100, 100)));
    let response = client(&IdempotentRetryLayer::new().buffer_responses(250), &upstream)
        .call(get(API))
        .await
        .unwrap();
    assert_eq!(
        response.collect().await.unwrap().to_bytes(),
        chunks(100, 100).collect().await.unwrap().to_bytes()
    );
}

#[tokio::test(start_paused = true)]
async fn the_response_to_a_plain_post_is_not_held_back() {
    let (mock, mut inner) = mock();
    let call = tokio::spawn(
        IdempotentRetryLayer::new()
            .buffer_responses(1000)
            .layer(mock)
            .call(testkit::post(API, "order")),
    );
    let (_open, body) = streaming();
    inner.next().await.reply(Reply::ok().body(body));
    tokio::time::timeout(ms(1), call).await.unwrap().unwrap().unwrap();
}
