//! When a slot comes back.

use futures_util::future::try_join_all;
use http_body::Body;
use http_body_util::BodyExt;
use testkit::{
    Dialer, Reply, Upstream, eventually, get, h2_client, is_pending, ms, read, request, secs,
    settle, streaming,
};
use tokio::time::timeout;
use tower::{Layer, Service, service_fn};
use tower_route_limit::{Delivery, ErrorKind, RequestBody, RouteLimitLayer};

use crate::{API, client, fetch, mocked, start, usage};

#[tokio::test]
async fn an_unread_response_holds_its_slot_and_the_error_says_so() {
    let upstream = Upstream::new(|_| Reply::ok().text(vec![0; 10 << 20])).listen().await;
    let mut client =
        client(&RouteLimitLayer::new(1).queue_timeout(ms(150)), &Dialer::new(&upstream));
    let unread = client.call(get(API)).await.unwrap();

    let error = client.call(get(API)).await.unwrap_err();
    assert_eq!((error.kind(), error.delivery()), (ErrorKind::QueueTimeout, Delivery::NeverSent));
    assert!(error.to_string().contains("an unread response holds a slot"), "{error}");
    assert_eq!(upstream.count(), 1);

    drop(unread);
    assert_eq!(fetch(&client, API).await.unwrap().len(), 10 << 20);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_turned_away_at_once_is_told_of_an_unread_response() {
    let upstream = Upstream::new(|_| Reply::ok());
    let mut client = client(&RouteLimitLayer::new(1).max_queue(0), &Dialer::new(&upstream));
    let _unread = client.call(get(API)).await.unwrap();
    let error = client.call(get(API)).await.unwrap_err();
    assert!(error.to_string().contains("an unread response holds a slot"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn many_calls_can_be_joined_before_any_response_is_read() {
    let upstream = Upstream::new(|seen| {
        if seen.index % 2 == 0 {
            return Reply::ok().text("x".repeat(64 * 1024));
        }
        let (sender, body) = streaming();
        tokio::spawn(async move {
            for _ in 0..64 {
                tokio::time::sleep(ms(1)).await;
                sender.data("x".repeat(1024));
            }
        });
        Reply::ok().body(body)
    });
    let mut client = client(&RouteLimitLayer::new(4), &Dialer::new(&upstream));
    let calls: Vec<_> = (0..50).map(|_| client.call(get(API))).collect();
    for response in timeout(secs(10), try_join_all(calls)).await.unwrap().unwrap() {
        assert_eq!(read(response).await.unwrap(), "x".repeat(64 * 1024));
    }
}

#[tokio::test(start_paused = true)]
async fn reading_ahead_starts_with_the_first_waiter_and_keeps_data_trailers_and_errors() {
    let layer = RouteLimitLayer::new(1);
    let (service, mut inner) = mocked(&layer);
    let mut call = start(&service, get(API));
    let mut bodies = Vec::new();
    for fails in [false, true] {
        let (sender, body) = streaming();
        inner.next().await.reply(Reply::ok().body(body));
        bodies.push(call.await.unwrap().unwrap().into_body());
        ["one ", "two ", "three"].into_iter().for_each(|part| sender.data(part));
        if fails {
            sender.fail(std::io::ErrorKind::ConnectionReset.into())
        } else {
            sender.trailer("checksum", "7")
        }
        tokio::time::sleep(secs(1)).await;
        assert_eq!(usage(&layer).in_use, 1);
        call = start(&service, get(API));
    }
    inner.next().await;

    let (mut broken, whole) = (bodies.pop().unwrap(), bodies.pop().unwrap());
    assert_eq!(whole.size_hint().exact(), None, "a length would cut off the trailers");
    let whole = whole.collect().await.unwrap();
    assert_eq!(whole.trailers().unwrap()["checksum"], "7");
    assert_eq!(whole.to_bytes(), "one two three");
    let mut before = Vec::new();
    let error = loop {
        match broken.frame().await.expect("never a clean end") {
            Ok(frame) => before.extend(frame.into_data().unwrap()),
            Err(error) => break error,
        }
    };
    assert_eq!((&before[..], error.kind()), (&b"one two three"[..], ErrorKind::ResponseBody));
}

#[tokio::test(start_paused = true)]
async fn reading_ahead_stops_at_its_cap() {
    let (service, mut inner) = mocked(&RouteLimitLayer::new(1).read_ahead(10));
    let (first, _second) = (start(&service, get(API)), start(&service, get(API)));
    let (sender, body) = streaming();
    inner.next().await.reply(Reply::ok().body(body));
    let response = first.await.unwrap().unwrap();
    (0..4).for_each(|_| sender.data("12345"));
    drop(sender);
    tokio::time::sleep(secs(1)).await;
    assert_eq!(inner.pending(), 0);
    assert_eq!(read(response).await.unwrap(), "12345".repeat(4));
    inner.next().await;
}

#[tokio::test(start_paused = true)]
async fn the_slot_lasts_until_an_upload_that_was_answered_early_has_ended() {
    let upstream = Upstream::new(|_| Reply::ok().early());
    let layer = RouteLimitLayer::new(1);
    let mut client = client(&layer, &Dialer::new(&upstream));
    let (sender, body) = streaming();
    sender.data("first ");
    assert_eq!(read(client.call(request("PUT", API, body)).await.unwrap()).await.unwrap(), "ok");
    settle().await;
    assert_eq!(usage(&layer).in_use, 1);

    sender.data("second");
    drop(sender);
    settle().await;
    assert_eq!(usage(&layer).in_use, 0);
    let received = &upstream.received()[0];
    assert_eq!((&received.body[..], received.complete), (&b"first second"[..], true));
}

#[tokio::test(start_paused = true)]
async fn dropping_an_early_answer_frees_the_slot_of_a_stalled_upload() {
    for (http2, status) in [(true, 503), (true, 200), (false, 503)] {
        let upstream = Upstream::new(move |_| Reply::status(status).without_reading());
        let layer = RouteLimitLayer::new(1);
        let connector = layer.connector_layer().layer(Dialer::new(&upstream));
        let mut client = layer.layer(testkit::hyper_builder().http2_only(http2).build(connector));
        let (sender, body) = streaming();
        (0..64).for_each(|_| sender.data(vec![0; 1 << 20]));
        let response = client.call(request("PUT", API, body)).await.unwrap();
        settle().await;
        assert_eq!(usage(&layer).in_use, 1);

        drop(response);
        let next = timeout(ms(5), client.call(get(API))).await;
        assert_eq!(next.expect("the slot and a socket").unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_with_no_body_left_frees_the_slot_while_it_is_kept() {
    let layer = RouteLimitLayer::new(1);
    let (service, mut inner) = mocked(&layer);
    let call = start(&service, get(API));
    inner.next().await.reply(Reply::status(204));
    let _empty = call.await.unwrap().unwrap();
    assert_eq!(usage(&layer).in_use, 0);

    let call = start(&service, get(API));
    inner.next().await.reply(Reply::ok());
    let mut body = call.await.unwrap().unwrap().into_body();
    assert_eq!(usage(&layer).in_use, 1);
    body.frame().await.unwrap().unwrap();
    assert_eq!(usage(&layer).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn a_call_dropped_at_any_point_frees_its_slot() {
    let (kept, body) = streaming();
    let upstream = Upstream::body_once(body);
    let (layer, dialer) = (RouteLimitLayer::new(1), Dialer::slow(&upstream, ms(50)));
    let mut client = client(&layer, &dialer);
    let assert_free =
        |when: &str| assert_eq!((usage(&layer).in_use, usage(&layer).waiting), (0, 0), "{when}");

    drop(client.call(get(API)));
    assert_free("unpolled");
    let (holder, mut queued, mut granted) =
        (client.call(get(API)), Box::pin(client.call(get(API))), Box::pin(client.call(get(API))));
    assert!(is_pending(&mut queued).await && is_pending(&mut granted).await);
    drop((queued, holder, granted));
    assert_free("queued, and just granted");
    timeout(ms(10), client.call(get(API))).await.unwrap_err();
    assert_free("mid-dial");
    assert_eq!(usage(&layer).sockets, 0);

    let mut response = client.call(get(API)).await.unwrap();
    kept.data("part");
    response.frame().await.unwrap().unwrap();
    drop(response);
    assert_free("mid-body");
    eventually("the socket closes", || usage(&layer).sockets + dialer.sockets().now() == 0).await;
}

#[tokio::test]
async fn a_panic_frees_the_slot() {
    let layer = RouteLimitLayer::new(1);
    let panicking = service_fn(|_: http::Request<RequestBody>| async {
        Ok::<http::Response<String>, std::io::Error>(std::hint::black_box(None).expect("a bug"))
    });
    assert!(start(&layer.layer(panicking), get(API)).await.unwrap_err().is_panic());
    assert_eq!(usage(&layer).in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn streams_can_free_their_slot_at_the_head() {
    let senders = std::sync::Mutex::new(Vec::new());
    let upstream = Upstream::new(move |_| {
        let (sender, body) = streaming();
        senders.lock().unwrap().push(sender);
        Reply::ok().body(body)
    });
    let mut client =
        RouteLimitLayer::new(1).release_at_head(true).layer(h2_client(Dialer::new(&upstream)));
    let streams = try_join_all((0..5).map(|_| client.call(get(API))));
    assert_eq!(timeout(secs(1), streams).await.unwrap().unwrap().len(), 5);
}
