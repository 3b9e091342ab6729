//! Which requests go out again, and for which answers.

use http::{Request, StatusCode};
use testkit::{Reply, RequestExt, TestBody, Upstream, empty, get, post, read, request};
use tower::Service;
use tower_idempotent_retry::StopReason::*;
use tower_idempotent_retry::{
    Delivery, Idempotency, IdempotentRetryLayer, Outcome, StopReason, Verdict,
};

use crate::{API, client, outcome, report, statuses};

/// What becomes of `request` before an upstream that always answers 503.
async fn tried(layer: &IdempotentRetryLayer, request: Request<TestBody>) -> (u32, StopReason) {
    let upstream = statuses(&[503]);
    let outcome = outcome(report(&mut client(layer, &upstream), request).await);
    assert_eq!(upstream.count(), outcome.0 as usize);
    outcome
}

#[tokio::test(start_paused = true)]
async fn only_idempotent_methods_are_retried() {
    let layer = IdempotentRetryLayer::new();
    for method in ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"] {
        assert_eq!(
            tried(&layer, request(method, API, empty())).await,
            (3, AttemptsExhausted),
            "{method}"
        );
    }
    for method in ["POST", "PATCH", "PURGE", "get"] {
        assert_eq!(
            tried(&layer, request(method, API, empty())).await,
            (1, NotIdempotent),
            "{method}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn keys_and_extensions_override_the_method() {
    let (layer, order) = (IdempotentRetryLayer::new(), || post(API, "order"));
    assert_eq!(tried(&layer, order().header("idempotency-key", "\"k\"")).await.0, 3);
    assert_eq!(tried(&layer, order().header("x-idempotency-key", "k")).await.0, 3);
    for blank in ["", " ", "\"\""] {
        assert_eq!(
            tried(&layer, order().header("idempotency-key", blank)).await,
            (1, NotIdempotent)
        );
    }
    assert_eq!(tried(&layer, order().with(Idempotency::Safe)).await.0, 3);
    assert_eq!(tried(&layer, get(API).with(Idempotency::NeverRetry)).await, (1, Forbidden));

    let vendor = layer.key_headers(["paypal-request-id".parse().unwrap()]);
    assert_eq!(tried(&vendor, order().header("paypal-request-id", "k")).await.0, 3);
    assert_eq!(tried(&vendor, order().header("idempotency-key", "k")).await.0, 1);
}

#[tokio::test(start_paused = true)]
async fn a_made_up_key_is_per_route_and_per_call() {
    let layer = IdempotentRetryLayer::new().route(API, |route| route.generate_keys(true));
    let upstream = statuses(&[503]);
    let mut client = client(&layer, &upstream);
    for request in [
        post(API, ""),
        post(API, ""),
        post(API, "").header("idempotency-key", "mine"),
        post("http://other.test", ""),
    ] {
        client.call(request).await.unwrap();
    }
    let received = upstream.received();
    let keys: Vec<_> = received.iter().map(|seen| seen.header("idempotency-key")).collect();
    let (first, second, mine) = (keys[0], keys[3], Some("mine"));
    assert!(first.is_some() && second.is_some() && first != second);
    assert_eq!(keys, [first, first, first, second, second, second, mine, mine, mine, None]);
}

#[tokio::test(start_paused = true)]
async fn a_keyed_post_survives_a_drop_and_a_conflict_unchanged() {
    let upstream = Upstream::new(|seen| match seen.index {
        0 => Reply::close(),
        1 => Reply::status(409),
        _ => Reply::ok(),
    });
    let keyed = || post(API, "order").header("idempotency-key", "k1");
    let response = client(&IdempotentRetryLayer::new(), &upstream).call(keyed()).await.unwrap();
    assert_eq!(outcome(response.body().report()), (3, Final));
    assert_eq!(read(response).await.unwrap(), "ok");
    for seen in upstream.received() {
        assert_eq!((seen.header("idempotency-key"), &seen.body[..]), (Some("k1"), &b"order"[..]));
    }
    // With no earlier attempt of ours, a 409 is the application's answer.
    assert_eq!(
        outcome(
            report(&mut client(&IdempotentRetryLayer::new(), &statuses(&[409])), keyed()).await
        ),
        (1, Final)
    );
}

#[tokio::test(start_paused = true)]
async fn a_conditional_write_that_may_have_been_applied_is_not_resent() {
    for (name, value) in [
        ("if-none-match", "*"),
        ("if-match", "\"v1\""),
        ("if-unmodified-since", "Sun, 06 Nov 1994 08:49:37 GMT"),
    ] {
        let upstream = Upstream::new(|_| Reply::close());
        let mut client = client(&IdempotentRetryLayer::new(), &upstream);
        let error = client
            .call(request("PUT", API, testkit::full("v2")).header(name, value))
            .await
            .unwrap_err();
        assert_eq!(
            (error.delivery(), outcome(error.report().clone())),
            (Delivery::PossiblyProcessed, (1, ConditionalWrite))
        );
        assert_eq!(report(&mut client, get(API).header(name, value)).await.attempts(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn only_transient_statuses_are_retried() {
    for (status, attempts) in
        [(408, 3), (429, 3), (502, 3), (503, 3), (504, 3), (200, 1), (404, 1), (409, 1), (500, 1)]
    {
        let upstream = Upstream::new(move |_| Reply::status(status));
        assert_eq!(
            report(&mut client(&IdempotentRetryLayer::new(), &upstream), get(API)).await.attempts(),
            attempts,
            "{status}"
        );
    }
    let layer =
        IdempotentRetryLayer::new().statuses([StatusCode::INTERNAL_SERVER_ERROR]).attempts(5);
    assert_eq!(
        outcome(report(&mut client(&layer, &statuses(&[500, 500, 503])), get(API)).await),
        (3, Final)
    );
}

#[tokio::test(start_paused = true)]
async fn a_classifier_sees_headers_and_cannot_make_a_post_eligible() {
    let layer = IdempotentRetryLayer::new().classify(|outcome| match outcome {
        Outcome::Response { headers, .. } if headers["x-retry"] == "yes" => Verdict::Transient,
        _ => Verdict::Final,
    });
    let answering = |status, retry| {
        client(&layer, &Upstream::new(move |_| Reply::status(status).header("x-retry", retry)))
    };
    assert_eq!(outcome(report(&mut answering(500, "yes"), get(API)).await), (3, AttemptsExhausted));
    assert_eq!(outcome(report(&mut answering(503, "no"), get(API)).await), (1, Final));
    assert_eq!(
        outcome(report(&mut answering(500, "yes"), post(API, "")).await),
        (1, NotIdempotent)
    );
}

#[tokio::test(start_paused = true)]
async fn response_headers_commit_a_grpc_call() {
    let layer = IdempotentRetryLayer::new().grpc_methods(["test.Echo/*"]).buffer_responses(1024);
    let call = |service: &str| {
        post(format!("{API}/{service}/Get"), "").header("content-type", "application/grpc")
    };
    let trailers_only =
        |code| Upstream::new(move |_| Reply::status(200).header("grpc-status", code));
    assert_eq!(
        report(&mut client(&layer, &trailers_only("14")), call("test.Echo")).await.attempts(),
        3
    );
    assert_eq!(
        report(&mut client(&layer, &trailers_only("14")), call("test.EchoTwo")).await.attempts(),
        1
    );
    assert_eq!(
        report(&mut client(&layer, &trailers_only("13")), call("test.Echo")).await.attempts(),
        1
    );
    let committed = Upstream::new(|_| {
        let (sender, body) = testkit::streaming();
        sender.trailer("grpc-status", "14");
        Reply::ok().body(body)
    });
    assert_eq!(
        outcome(report(&mut client(&layer, &committed), call("test.Echo")).await),
        (1, Final)
    );
}

#[test]
fn a_grpc_method_that_could_match_nothing_is_refused() {
    for method in ["Get", "test.Echo/", "//Get", "a/b/c"] {
        assert!(
            std::panic::catch_unwind(|| drop(IdempotentRetryLayer::new().grpc_methods([method])))
                .is_err(),
            "{method}"
        );
    }
}
