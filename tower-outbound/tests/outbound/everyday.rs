//! Building requests, reading responses, and other people's clients over ours.

use std::collections::BTreeMap;
use std::convert::Infallible;

use http::Response;
use testkit::{Reply, Upstream, get, ms, secs};
use tower_outbound::{Client, Delivery, ErrorKind};

use crate::{API, over};

#[tokio::test(start_paused = true)]
async fn the_builder_puts_each_part_on_the_wire() {
    let upstream = Upstream::new(|seen| {
        if seen.index == 0 { Reply::status(503) } else { Reply::ok().text("{\"id\":7}") }
    });
    let client = over(
        Client::builder().base_url("http://api.test/v1").default_header("x-team", "shop"),
        &upstream,
    );
    let request = client
        .post("/orders/a b?x=1")
        .query(&[("q", "é&=")])
        .bearer_auth("token")
        .idempotency_key(17);
    let response = request.json(&["tea"]).send().await.unwrap().error_for_status().unwrap();
    assert_eq!(response.json::<BTreeMap<String, u8>>().await.unwrap()["id"], 7);
    let seen = upstream.received().remove(1);
    assert_eq!(
        (&*seen.uri.to_string(), &*seen.body),
        ("/v1/orders/a%20b?x=1&q=%C3%A9%26%3D", &b"[\"tea\"]"[..])
    );
    let headers = ["authorization", "idempotency-key", "content-type", "x-team"]
        .map(|name| seen.header(name).unwrap());
    assert_eq!(headers, ["Bearer token", "17", "application/json", "shop"]);
    assert!(seen.header("user-agent").unwrap().starts_with("tower-outbound/"));

    client
        .put("x")
        .basic_auth("user", "pa:ss")
        .header("x-team", "own")
        .body("text")
        .send()
        .await
        .unwrap();
    client.send(get("/plain?a")).await.unwrap();
    client.get_url(" HTTP://us%40er:made-up@Other.test ").send().await.unwrap();
    let seen = upstream.received();
    assert_eq!(
        (seen[2].header("authorization"), seen[2].header("x-team")),
        (Some("Basic dXNlcjpwYTpzcw=="), Some("own"))
    );
    assert_eq!(seen[3].uri, "/v1/plain?a");
    assert_eq!(
        (seen[4].header("authorization"), seen[4].header("host")),
        (Some("Basic dXNAZXI6bWFkZS11cA=="), Some("other.test"))
    );
}

#[tokio::test(start_paused = true)]
async fn no_path_leaves_the_host_of_the_base_url() {
    let upstream = Upstream::new(|_| Reply::ok());
    let client = over(Client::builder().base_url(API), &upstream);
    for path in
        ["//other.test/", "\\\\other.test", "@other.test", "../..//other.test", "items:search", ""]
    {
        client.get_url(path).send().await.unwrap();
    }
    assert!(upstream.received().iter().all(|seen| seen.header("host") == Some("api.test")));
}

#[tokio::test(start_paused = true)]
async fn a_bad_part_is_named_and_nothing_is_sent() {
    let upstream = Upstream::new(|_| Reply::ok());
    let client = over(Client::builder(), &upstream);
    for (request, expected) in [
        (client.get_url("api.test/items"), "needs a scheme"),
        (client.get_url("localhost:8080"), "needs a scheme"),
        (client.get_url("http://api.test:99999"), "invalid port"),
        (client.get_url(API).header("x-note", "SECRET\r\nb: c"), "the value of `x-note`"),
        (client.get_url(API).bearer_auth("SECRET\n"), "the bearer token"),
        (client.get_url(API).query("SECRET"), "the query"),
        (client.post(API).json(&BTreeMap::from([((1, 2), 3)])), "no JSON"),
    ] {
        let error = request.send().await.unwrap_err();
        assert_eq!(
            (error.kind(), error.delivery()),
            (ErrorKind::InvalidRequest, Delivery::NeverSent)
        );
        assert!(
            error.to_string().contains(expected) && !format!("{error:?}").contains("SECRET"),
            "{error}"
        );
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_response_is_read_within_its_cap_and_its_errors_hold_no_body() {
    let upstream = Upstream::new(|seen| match seen.path() {
        "/latin" => Reply::ok()
            .header("content-type", "Text/Plain; Charset=\"ISO-8859-1\"")
            .text(&b"caf\xE9"[..]),
        "/large" => Reply::ok().text(vec![b' '; 101]),
        "/slow" => Reply::hang(),
        _ => Reply::status(404).text("\"SECRET\""),
    });
    let client = over(Client::builder().base_url(API).max_response_size(100), &upstream);
    let fetch = async |path| client.get_url(path).timeout(secs(2)).send().await;
    assert_eq!(fetch("latin").await.unwrap().text().await.unwrap(), "café");
    assert_eq!(
        fetch("large").await.unwrap().text().await.unwrap_err().kind(),
        ErrorKind::ResponseTooLarge
    );
    assert_eq!(fetch("large").await.unwrap().max_size(101).bytes().await.unwrap().len(), 101);
    assert_eq!(fetch("slow").await.unwrap_err().report().total(), Some(secs(2)));

    let error = fetch("").await.unwrap().error_for_status().unwrap_err();
    assert_eq!(
        error.to_string(),
        "status 404 Not Found from http://api.test:80; the request was answered"
    );
    assert_eq!(error.status().unwrap(), 404);
    let error = fetch("").await.unwrap().json::<u8>().await.unwrap_err();
    assert!(
        error.to_string().contains("does not fit `u8` at line 1")
            && !format!("{error:?}").contains("SECRET"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_mock_is_retried_and_timed_like_a_server() {
    let mock = tower::service_fn(async |_| {
        tokio::time::sleep(ms(40)).await;
        Ok::<_, Infallible>(Response::builder().status(503).body(String::new()).unwrap())
    });
    let client = Client::builder().build_with_service(mock);
    assert_eq!(client.get_url(API).send().await.unwrap().body().report().attempts(), 3);
    assert!(client.get_url(API).timeout(ms(30)).send().await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn octocrab_runs_over_the_client() {
    let upstream = Upstream::new(|seen| {
        if seen.index == 0 { Reply::status(502) } else { Reply::ok().text("[\"Rust\"]") }
    });
    let upstream = upstream.listen().await;
    let client = Client::builder().base_url(upstream.url("")).build();
    let github = octocrab::OctocrabBuilder::new_empty()
        .with_service(client.clone())
        .with_auth(octocrab::AuthState::None)
        .build()
        .unwrap();
    assert_eq!(github.gitignore().list().await.unwrap(), ["Rust"]);
    assert_eq!(
        (upstream.received()[1].path(), client.metrics().snapshot().total.calls),
        ("/gitignore/templates", 1)
    );
}

#[cfg(feature = "reqwest-middleware")]
#[tokio::test]
async fn as_reqwest_middleware_it_retries_reads_and_never_resends_a_plain_write() {
    let upstream = Upstream::new(|seen| match (seen.path(), seen.index) {
        ("/hang", _) => Reply::hang(),
        (_, 0 | 2) => Reply::close(),
        _ => Reply::ok(),
    });
    let (upstream, (dead, _reserved)) = (upstream.listen().await, testkit::closed_port());
    let layers = Client::builder().retry(|it| it.backoff(ms(1), ms(1))).into_middleware().unwrap();
    let reqwest = reqwest::Client::builder().no_proxy().build().unwrap();
    let client = reqwest_middleware::ClientBuilder::new(reqwest).with(layers.clone()).build();
    let ours = |error| match error {
        reqwest_middleware::Error::Middleware(error) => {
            error.downcast::<tower_outbound::Error>().unwrap()
        }
        other => panic!("{other}"),
    };
    assert_eq!(client.get(upstream.url("/")).send().await.unwrap().text().await.unwrap(), "ok");
    for url in [upstream.url("/"), dead] {
        assert_eq!(ours(client.post(url).body("order").send().await.unwrap_err()).attempts(), 1);
    }
    assert!(
        ours(client.get(upstream.url("/hang")).timeout(ms(200)).send().await.unwrap_err())
            .is_timeout()
    );
    testkit::eventually("the attempt is dropped", || upstream.calls().now() == 0).await;
    assert_eq!(layers.metrics().snapshot().total.calls, 4);
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn a_server_has_one_limit_whatever_host_its_callers_name() {
    use tower::ServiceExt;
    let limit = tower_outbound::limit::RouteLimitLayer::new(2).max_queue(0).for_server();
    let app: axum::Router =
        axum::Router::new().fallback(async || tokio::time::sleep(ms(10)).await).layer(limit);
    let calls = (0..6).map(|host| app.clone().oneshot(get(format!("http://{host}.test/"))));
    let responses = futures_util::future::try_join_all(calls).await.unwrap();
    assert_eq!(
        responses.iter().map(|it| it.status().as_u16()).collect::<Vec<_>>(),
        [200, 200, 503, 503, 503, 503]
    );
}
