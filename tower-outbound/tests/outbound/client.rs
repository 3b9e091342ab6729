//! `Client`, and the four layers stacked by hand.

use std::time::Duration;

use http::Version;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper_util::client::legacy::connect::{HttpConnector, HttpInfo};
use hyper_util::rt::TokioExecutor;
use testkit::{Reply, Upstream, get, read, request, streaming};
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::{Fairness, RouteLimitLayer};
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::retry::IdempotentRetryLayer;
use tower_outbound::{Client, Error, ErrorKind, RequestBody, ResponseBody};

use crate::{API, over};

#[tokio::test]
async fn the_stack_takes_any_body_over_real_sockets_and_hides_nothing() {
    let metrics = PoolMetrics::new();
    let limit = RouteLimitLayer::new(10).fairness(Fairness::Fair).max_queue(1024);
    let connector = ServiceBuilder::new()
        .layer(limit.connector_layer())
        .layer(metrics.connector_layer())
        .service(HttpConnector::new());
    let client = ServiceBuilder::new()
        .layer(metrics.layer())
        .layer(DeadlineLayer::new(Duration::from_secs(10)))
        .layer(IdempotentRetryLayer::new())
        .layer(limit)
        .service(
            hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector),
        );

    let upstream = Upstream::new(|_| Reply::ok()).listen().await;
    let put = || http::Request::put(upstream.url("/"));
    let frames = futures_util::stream::once(async {
        Ok::<_, testkit::BoxError>(http_body::Frame::data(&b"not Unpin"[..]))
    });
    let responses = [
        client.clone().oneshot(put().body(Empty::<bytes::Bytes>::new()).unwrap()).await,
        client.clone().ready().await.unwrap().call(put().body(String::from("text")).unwrap()).await,
        client
            .clone()
            .oneshot(put().body(Full::new(std::collections::VecDeque::from(*b"any Buf"))).unwrap())
            .await,
        client.clone().oneshot(put().body(StreamBody::new(frames)).unwrap()).await,
    ];
    for response in responses.map(Result::unwrap) {
        assert_eq!(
            response.extensions().get::<HttpInfo>().unwrap().remote_addr(),
            upstream.address()
        );
        assert_eq!(
            (response.extensions().len(), http_body::Body::size_hint(response.body()).exact()),
            (1, Some(2))
        );
        assert_eq!(read(response).await.unwrap(), "ok");
    }
    let bodies: Vec<_> =
        upstream.received().into_iter().map(|seen| String::from_utf8(seen.body).unwrap()).collect();
    assert_eq!(bodies, ["", "text", "any Buf", "not Unpin"]);
    assert_eq!(metrics.snapshot().total.calls, 4);
}

#[test]
fn the_types_go_anywhere() {
    fn shared<T: Send + Sync + Unpin + 'static>() {}
    fn cloned<T: Clone + Default>() {}
    shared::<(Client, Error, RequestBody, ResponseBody, tower_outbound::ResponseFuture)>();
    cloned::<Client>();
    assert_eq!(size_of::<Error>(), size_of::<usize>());
}

#[tokio::test]
#[cfg(feature = "rustls")]
async fn https_negotiates_its_protocol_and_times_each_step() {
    use testkit::tls;
    use tower_outbound::Phase;

    for (alpn, version) in [("h2", Version::HTTP_2), ("http/1.1", Version::HTTP_11)] {
        let upstream = Upstream::new(|_| Reply::ok()).tls(&[alpn]).listen().await;
        let url = format!("https://localhost:{}", upstream.address().port());
        let response = Client::builder()
            .tls_config(tls::client_config())
            .build()
            .get(url.parse().unwrap())
            .await
            .unwrap();
        let report = response.body().report();
        assert_eq!(response.version(), version);
        assert!(
            [Phase::Dns, Phase::Tcp, Phase::Tls].iter().all(|step| report.spent(*step).is_some()),
            "{report}"
        );

        let error = Client::new().send(get(url)).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.phase(), error.attempts()),
            (ErrorKind::Connect, Phase::Tls, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn trailers_pass_both_ways() {
    let upstream = Upstream::new(|_| {
        let (sender, body) = streaming();
        sender.trailer("down", "2");
        Reply::ok().body(body)
    });
    let (sender, body) = streaming();
    sender.trailer("up", "1");
    let mut request = request("POST", API, body);
    *request.version_mut() = Version::HTTP_2;
    let body =
        over(Client::builder(), &upstream).send(request).await.unwrap().collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["down"], "2");
    assert_eq!(upstream.received()[0].trailers.as_ref().unwrap()["up"], "1");
}

#[tokio::test(start_paused = true)]
async fn reading_into_memory_has_a_cap() {
    let upstream = Upstream::new(|seen| {
        let (sender, body) = streaming();
        ["12", "", "345"].into_iter().for_each(|part| sender.data(part));
        if seen.path() == "/sized" { Reply::ok().text("12345") } else { Reply::ok().body(body) }
    });
    let client = over(Client::builder(), &upstream);
    for url in ["http://api.test/sized", "http://api.test/chunked"] {
        let bytes = async |limit| client.send(get(url)).await?.into_body().bytes(limit).await;
        assert_eq!(bytes(5).await.unwrap(), "12345");
        assert_eq!(bytes(4).await.unwrap_err().kind(), ErrorKind::ResponseTooLarge);
    }
    assert_eq!(client.metrics().snapshot().total.in_flight, 0);
}

#[tokio::test(start_paused = true)]
#[cfg(feature = "axum")]
async fn in_an_axum_handler_errors_become_gateway_statuses_with_no_detail() {
    use axum::extract::{Path, State};

    async fn handler(
        State(client): State<Client>,
        Path(path): Path<String>,
    ) -> Result<bytes::Bytes, Error> {
        client.send(get(format!("{API}/{path}"))).await?.into_body().bytes(1024).await
    }
    let upstream =
        Upstream::new(|seen| if seen.path() == "/close" { Reply::close() } else { Reply::hang() });
    let client = over(Client::builder().limit(|limit| limit.limit(1).max_queue(0)), &upstream);
    let app = axum::Router::new().route("/{path}", axum::routing::get(handler)).with_state(client);
    let answer = async |path| {
        let response = app.clone().oneshot(get(path)).await.unwrap();
        assert!(response.extensions().get::<Error>().is_some());
        (response.status().as_u16(), read(response).await.unwrap())
    };
    assert_eq!(answer("/close").await, (502, "Bad Gateway".into()));
    let answers = tokio::join!(answer("/hang"), answer("/hang"));
    assert_eq!(answers, ((504, "Gateway Timeout".into()), (503, "Service Unavailable".into())));
}
