//! The reqwest adapter.

#![cfg(feature = "reqwest")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use testkit::frames::{Frames, REFUSED_STREAM};
use testkit::{Reply, Upstream, closed_port, ms, streaming};
use tower_outbound::{CallHandle, Client, Delivery, ErrorKind, Idempotency, ReqwestClient};

fn adapter(
    reqwest: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
) -> ReqwestClient {
    let builder = Client::builder().retry(|retry| retry.backoff(ms(1), ms(1)));
    builder.build_reqwest(reqwest(reqwest::Client::builder().no_proxy())).unwrap()
}

#[tokio::test]
async fn the_builder_redirects_and_the_url_are_reqwests_and_the_retries_ours() {
    let upstream = Upstream::new(|seen| match seen.index {
        0 => Reply::status(503),
        1 => Reply::status(307).header("location", "/moved"),
        _ => Reply::ok(),
    });
    let (upstream, client) = (upstream.listen().await, adapter(|it| it));
    let request = client
        .post(upstream.url("/"))
        .bearer_auth("token")
        .header("idempotency-key", "k")
        .body("order");
    let response = client.send(request).await.unwrap();
    assert_eq!(
        (response.url().as_str(), response.remote_addr()),
        (&*upstream.url("/moved"), Some(upstream.address()))
    );
    assert_eq!(response.extensions().get::<CallHandle>().unwrap().report().attempts(), 2);
    assert_eq!((response.content_length(), response.text().await.unwrap()), (Some(2), "ok".into()));
    assert!(
        upstream
            .received()
            .iter()
            .all(|seen| seen.body == b"order"
                && seen.header("authorization") == Some("Bearer token"))
    );
    assert_eq!(client.metrics().snapshot().total.calls, 1);
}

#[tokio::test]
async fn a_streamed_body_is_replayed_and_extensions_reach_the_layers() {
    let upstream =
        Upstream::new(|seen| Reply::status(if seen.index == 0 { 503 } else { 200 })).listen().await;
    let (client, (sender, body)) = (adapter(|it| it), streaming());
    sender.data("streamed");
    drop(sender);
    let request = client.post(upstream.url("/")).body(reqwest::Body::wrap(body)).build().unwrap();
    let mut extensions = http::Extensions::new();
    extensions.insert(Idempotency::Safe);
    assert_eq!(client.execute(request, extensions).await.unwrap().status(), 200);
    assert_eq!(upstream.received()[1].body, b"streamed");
}

#[tokio::test]
async fn is_timeout_holds_for_the_head_the_body_and_reqwests_own_timer() {
    let senders = std::sync::Mutex::new(Vec::new());
    let upstream = Upstream::new(move |seen| {
        let (sender, body) = streaming();
        senders.lock().unwrap().push(sender);
        if seen.path() == "/body" { Reply::ok().body(body) } else { Reply::hang() }
    });
    let (upstream, client) = (upstream.listen().await, adapter(|it| it));
    assert!(
        client.send(client.get(upstream.url("/")).timeout(ms(30))).await.unwrap_err().is_timeout()
    );
    let response = client.send(client.get(upstream.url("/body")).timeout(ms(500))).await.unwrap();
    assert!(response.bytes().await.unwrap_err().is_timeout());

    let client = adapter(|it| it.timeout(ms(30)));
    let error = client.send(client.get(upstream.url("/"))).await.unwrap_err();
    assert_eq!((error.is_timeout(), error.attempts()), (true, 3));
}

#[tokio::test]
async fn our_attempts_do_not_multiply_with_its_own() {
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
    let (upstream, client) = (upstream.listen().await, adapter(|it| it.http2_prior_knowledge()));
    client.send(client.get(upstream.url("/"))).await.unwrap_err();
    assert_eq!(refused.load(SeqCst), 3);
}

#[tokio::test]
async fn a_connect_error_is_proof_only_for_the_first_request() {
    let ((dead, _reserved), client) = (closed_port(), adapter(|it| it));
    let error = client.send(client.post(&dead).body("order")).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.delivery(), error.attempts()),
        (ErrorKind::Connect, Delivery::NeverSent, 3)
    );

    let upstream = Upstream::new(move |seen| {
        if seen.index == 1 { Reply::ok() } else { Reply::status(303).header("location", &dead) }
    });
    let upstream = upstream.listen().await;
    // On a new connection, and then on a pooled one.
    for (index, body) in ["order", "", ""].into_iter().enumerate() {
        let result = client.send(client.post(upstream.url("/")).body(body)).await;
        assert_eq!(
            result.err().map(|error| error.delivery()),
            (index != 1).then_some(Delivery::PossiblyProcessed)
        );
        assert_eq!(upstream.count(), index + 1);
    }
    assert_eq!(
        client.send(client.get("not a url")).await.unwrap_err().kind(),
        ErrorKind::InvalidRequest
    );
}

#[tokio::test]
async fn the_builders_own_send_goes_through_the_layers() {
    let upstream =
        Upstream::new(|seen| Reply::status(if seen.index == 0 { 503 } else { 200 })).listen().await;
    let client = adapter(|it| it);
    assert_eq!(client.get(upstream.url("/")).send().await.unwrap().status(), 200);
    assert_eq!(client.metrics().snapshot().total.calls, 1);
}

#[tokio::test]
async fn a_requests_timeout_replaces_that_of_reqwests_builder() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(150))).listen().await;
    let client = adapter(|it| it.timeout(ms(50)));
    client.send(client.get(upstream.url("/")).timeout(ms(5000))).await.unwrap();
    let mut extensions = http::Extensions::new();
    extensions.insert(tower_outbound::Timeout::total(ms(5000)));
    client.execute(client.get(upstream.url("/")).build().unwrap(), extensions).await.unwrap();
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn a_get_sends_its_streamed_body() {
    let upstream = Upstream::new(|_| Reply::ok()).listen().await;
    let (client, (sender, body)) = (adapter(|it| it), streaming());
    sender.data("query");
    drop(sender);
    client.send(client.get(upstream.url("/")).body(reqwest::Body::wrap(body))).await.unwrap();
    assert_eq!(upstream.received()[0].body, b"query");
}

#[test]
fn a_setting_that_reqwest_cannot_apply_is_refused_by_name() {
    for (builder, name) in [
        (Client::builder().hyper(|it| it.http2_only(true)), "`hyper`"),
        (Client::builder().limit(|it| it.max_age(ms(1))), "max_age`"),
        (Client::builder().limit(|it| it.total_sockets(1)), "total_sockets`"),
    ] {
        let error = builder.build_reqwest(reqwest::Client::builder()).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
}

/// Fails each lookup, or never answers.
struct BadResolver {
    hangs: bool,
}

impl reqwest::dns::Resolve for BadResolver {
    fn resolve(&self, _: reqwest::dns::Name) -> reqwest::dns::Resolving {
        if self.hangs {
            Box::pin(std::future::pending())
        } else {
            Box::pin(async { Err("no answer".into()) })
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_fails_or_outlasts_the_dial_timeout_is_transient_and_never_sent() {
    for (hangs, kind) in [(false, ErrorKind::Connect), (true, ErrorKind::ConnectTimeout)] {
        let reqwest = reqwest::Client::builder().no_proxy().dns_resolver(BadResolver { hangs });
        let client = Client::builder()
            .deadline(|it| it.dial_timeout(ms(200)))
            .build_reqwest(reqwest)
            .unwrap();
        let error = client.post("http://api.test").body("order").send().await.unwrap_err();
        assert_eq!(
            (error.kind(), error.delivery(), error.attempts()),
            (kind, Delivery::NeverSent, 3)
        );
    }
}
