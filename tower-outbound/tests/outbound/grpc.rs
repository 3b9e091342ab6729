//! Generated tonic clients, over our `Client` and over a `Channel`.

#![cfg(feature = "tonic")]

use std::future::pending;

use futures_util::stream;
use testkit::grpc::{Echo, EchoClient, EchoServer, incoming, note};
use testkit::{Dialer, Reply, Upstream, closed_port, eventually, get, ms, read, secs};
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Status};
use tower::{ServiceBuilder, ServiceExt};
use tower_outbound::deadline::{DeadlineHeader, DeadlineLayer};
use tower_outbound::{AdaptBodyLayer, CallHandle, Client, Deadline, InboundDeadlineLayer, Timeout};

fn channel(url: &str) -> Channel {
    Channel::from_shared(url.to_owned()).unwrap().connect_lazy()
}

/// Runs `$test` in a task, once with each transport as `$client`.
macro_rules! over_both {
    ($builder:expr, $url:expr, |$client:ident| $test:expr) => {{
        let mut $client = EchoClient::with_origin($builder.build(), $url.parse().unwrap());
        tokio::spawn(async move { $test }).await.unwrap();
        let mut $client = EchoClient::new($builder.into_layer().channel(channel(&$url)));
        tokio::spawn(async move { $test }).await.unwrap();
    }};
}

#[tokio::test]
async fn unary_calls_work_and_a_stream_can_outlive_the_default_deadline() {
    let url = Echo::plain().listen();
    over_both!(Client::builder().timeout(ms(300)), url, |client| {
        assert_eq!(client.get(note("hi")).await.unwrap().into_inner(), note("hi"));

        let chat = || {
            let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
            (
                sender,
                Request::new(stream::unfold(receiver, async |mut it| Some((it.recv().await?, it)))),
            )
        };
        let (sender, mut request) = chat();
        request.extensions_mut().insert(Timeout::head_only());
        let mut lasting = client.chat(request).await.unwrap().into_inner();

        let (_open, request) = chat();
        let mut default = client.chat(request).await.unwrap().into_inner();
        assert_eq!(default.message().await.unwrap_err().code(), Code::DeadlineExceeded);

        sender.send(note("still here")).unwrap();
        assert_eq!(lasting.message().await.unwrap(), Some(note("still here")));
        drop(sender);
        assert_eq!(lasting.message().await.unwrap(), None);
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn the_code_is_deadline_exceeded_whichever_timer_fires_first() {
    let url = Echo::new(|_| pending()).listen();
    let attempt_capped = Client::builder().deadline(|it| it.attempt_timeout(ms(5)));
    for (builder, own_timeout) in [
        (Client::builder().timeout(ms(5)), false),
        (Client::builder(), true),
        (attempt_capped, false),
    ] {
        over_both!(builder.clone(), url, |client| for _ in 0..40 {
            let mut request = Request::new(note("hi"));
            if own_timeout {
                request.set_timeout(ms(5));
            }
            let status = client.get(request).await.unwrap_err();
            assert_eq!(status.code(), Code::DeadlineExceeded, "{status}");
        });
    }
}

#[tokio::test]
async fn a_full_queue_a_failed_dial_and_a_servers_own_status_have_their_codes() {
    let url = Echo::new(|_| pending()).listen();
    over_both!(Client::builder().limit(|it| it.limit(1).max_queue(0)), url, |client| {
        let mut other = client.clone();
        tokio::select! {
            biased;
            _ = other.get(note("hi")) => unreachable!("the server hangs"),
            second = client.get(note("hi")) => assert_eq!(second.unwrap_err().code(), Code::ResourceExhausted),
        }
    });
    let (dead, _reserved) = closed_port();
    over_both!(Client::builder().retry(|it| it.backoff(ms(1), ms(1))), dead, |client| {
        let status = client.create(note("hi")).await.unwrap_err();
        assert_eq!(status.code(), Code::Unavailable);
        assert!(
            status.message().contains("3 attempts") && status.message().ends_with("never sent"),
            "{status}"
        );
    });
    let url = Echo::new(|_| async { Err(Status::cancelled("mine")) }).listen();
    over_both!(Client::builder(), url, |client| {
        let status = client.get(note("hi")).await.unwrap_err();
        assert_eq!((status.code(), status.message()), (Code::Cancelled, "mine"));
    });
}

#[tokio::test]
async fn only_a_listed_method_is_retried_on_unavailable() {
    let server = Echo::new(
        async |index| if index % 4 == 2 { Ok(()) } else { Err(Status::unavailable("busy")) },
    );
    let url = server.listen();
    over_both!(Client::builder().retry(|it| it.grpc_methods(["test.Echo/Get"])), url, |client| {
        let response = client.get(note("hi")).await.unwrap();
        assert_eq!(response.extensions().get::<CallHandle>().unwrap().report().attempts(), 3);
        assert_eq!(client.create(note("hi")).await.unwrap_err().code(), Code::Unavailable);
    });
    let previous = server.seen("grpc-previous-rpc-attempts");
    assert_eq!(
        previous.iter().map(Option::as_deref).collect::<Vec<_>>(),
        [None, Some("1"), Some("2"), None].repeat(2)
    );
}

#[tokio::test]
async fn a_layer_crate_alone_gives_the_same_codes_over_a_channel() {
    let stack = ServiceBuilder::new()
        .layer(DeadlineLayer::new(ms(20)))
        .layer(AdaptBodyLayer::new(tonic::body::Body::new));
    let mut client = EchoClient::new(stack.service(channel(&Echo::new(|_| pending()).listen())));
    assert_eq!(client.get(note("hi")).await.unwrap_err().code(), Code::DeadlineExceeded);
}

async fn serve(app: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

#[tokio::test]
async fn a_budget_shrinks_through_axum_axum_and_tonic() {
    let header = DeadlineHeader::named("x-budget-ms".parse().unwrap());
    let inbound = InboundDeadlineLayer::new(secs(600)).margin(secs(1)).header(header.clone());
    let builder =
        || Client::builder().timeout(secs(300)).deadline(|it| it.propagate(header.clone()));

    // The last hop makes a call of its own, which shows what is left of the budget.
    let end = Upstream::new(|_| Reply::ok());
    let last = builder().build_with_connector(Dialer::new(&end));
    let echo = Echo::new(move |_| {
        let call = last.send(get("http://end.test"));
        async move { call.await.map(drop).map_err(|error| Status::from_error(error.into())) }
    });
    let (incoming, third) = incoming();
    tokio::spawn(
        Server::builder()
            .serve_with_incoming(tower::Layer::layer(&inbound, EchoServer::new(echo)), incoming),
    );

    // Only `grpc-timeout` carries the budget on this hop.
    let grpc = EchoClient::with_origin(
        Client::builder().timeout(secs(300)).build(),
        third.parse().unwrap(),
    );
    let call_third =
        move || async move { grpc.clone().get(note("hi")).await.unwrap().into_inner().text };
    let second = serve(axum::Router::new().fallback(call_third).layer(inbound.clone())).await;
    let client = builder().build();
    let call_second =
        move || async move { read(client.send(get(second)).await.unwrap()).await.unwrap() };
    let first = serve(axum::Router::new().fallback(call_second).layer(inbound)).await;

    let response =
        Deadline::after(secs(10)).scope(builder().build().oneshot(get(first))).await.unwrap();
    assert_eq!(read(response).await.unwrap(), "hi");
    eventually("the last call", || end.count() == 1).await;
    let left: u64 = end.received()[0].header("x-budget-ms").unwrap().parse().unwrap();
    assert!((4000..7000).contains(&left), "{left} ms left of 10 s, after three margins of 1 s");
}

/// Reads a request, perhaps sends a head, and then resets the stream with `code` or closes.
async fn breaking(after_head: bool, code: Option<u32>) -> Upstream {
    let upstream = Upstream::raw(move |_, io| async move {
        let mut frames = testkit::frames::Frames::accept(io).await;
        while let Some(stream) = frames.next_request().await {
            if after_head {
                frames.head(stream).await;
                frames.ping().await;
            }
            let Some(code) = code else { return };
            frames.reset(stream, code).await;
        }
    });
    upstream.listen().await
}

#[tokio::test]
async fn a_reset_stream_or_lost_connection_has_the_code_that_grpc_gives_it() {
    let internal = [0, 1, 2, 3, 4, 6, 9, 10].map(|code| (Some(code), Code::Internal));
    let others = [
        (Some(7), Code::Unavailable),
        (Some(8), Code::Cancelled),
        (Some(11), Code::ResourceExhausted),
        (Some(12), Code::PermissionDenied),
        (None, Code::Unavailable),
    ];
    for (reset, code) in internal.into_iter().chain(others) {
        for after_head in [false, true] {
            let upstream = breaking(after_head, reset).await;
            over_both!(Client::builder().retry(|it| it.attempts(1)), upstream.url(""), |client| {
                let status = client.create(note("hi")).await.unwrap_err();
                assert_eq!(status.code(), code, "{reset:?} {after_head}: {status}");
            });
        }
    }
}
