//! Settings from a file.

#![cfg(feature = "serde")]

use testkit::{Reply, Upstream, get, ms, post, secs, settle};
use tower_outbound::{Client, ClientBuilder, Settings};

use crate::{API, over};

fn load(text: &str) -> Result<ClientBuilder, String> {
    let settings: Settings = toml::from_str(text).map_err(|error| error.to_string())?;
    Client::builder().settings(&settings).map_err(|error| error.to_string())
}

#[tokio::test(start_paused = true)]
async fn routes_start_from_the_top_tables_however_they_are_spelled() {
    let builder = load(
        r#"
        deadline = { timeout = "250 ms", propagate = "Envoy" }
        limit = { calls = 7, fairness = "Unfair" }
        retry = { attempts = 2, backoff = { first = "0s", max = "0s" } }

        [routes." HTTP://Reports.test:80/ "]
        deadline.timeout = "1.5s"
        limit.lanes = [{ name = "batch", calls = 2, path_prefix = "/batch" }]
        retry.generate_keys = true

        [routes."http://tail.test"]
        retry.hedge.after = "100ms"
        limit = { calls = 4, adaptive = { min = 2, max = 9 } }
        "#,
    );
    let upstream =
        Upstream::new(
            |seen| if seen.method == "POST" { Reply::status(503) } else { Reply::hang() },
        );
    let client = over(builder.unwrap(), &upstream);
    for (route, deadline, limit, hedges, posts) in [
        (API, ms(250), 7, 0, 1),
        ("http://reports.test", ms(1500), 9, 0, 2),
        ("http://tail.test", ms(250), 4, 1, 1),
    ] {
        let error = client.send(get(route)).await.unwrap_err();
        assert_eq!(
            (error.report().total(), error.attempts()),
            (Some(deadline), 1 + hedges),
            "{route}"
        );
        assert_eq!(client.limits().usage(route).unwrap().limit, limit);
        assert_eq!(client.send(post(route, "")).await.unwrap().body().report().attempts(), posts);
        settle().await;
    }
    assert_eq!(upstream.received()[0].header("x-envoy-upstream-rq-timeout-ms"), Some("250"));
}

#[tokio::test(start_paused = true)]
async fn the_documented_settings_load() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md"))
        .unwrap();
    let text = page.split("```toml").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let client = over(load(text).unwrap(), &Upstream::new(|_| Reply::ok().after(secs(1))));
    assert_eq!(client.send(get(API)).await.unwrap().status(), 200);
}

#[test]
fn an_unknown_key_a_bad_value_or_a_contradiction_is_named() {
    let cases = [
        ("timeout = '1s'", "unknown field `timeout`"),
        ("[routes.'http://a'.limit]\nmax_queu = 1", "unknown field `max_queu`"),
        ("limit.calls = 0", "limit.calls = 0"),
        ("deadline.timeout = 250", "deadline.timeout = 250"),
        ("deadline.timeout = '0s'", "greater than zero"),
        ("deadline = { timeout = '1s', attempt_timeout = '2s' }", "`deadline.attempt_timeout`"),
        ("limit = { max_queue = 0, queue_timeout = '1s' }", "`limit.queue_timeout`"),
        ("limit = { calls = 9, total_calls = 5 }", "`limit.calls`"),
        ("limit.fairness = 'lifo'", "`limit.fairness`"),
        ("limit.adaptive = { min = 5, max = 1 }", "`limit.adaptive.max`"),
        ("retry.backoff = { first = '1s', max = '1ms' }", "`retry.backoff.max`"),
        ("retry.statuses = [200]", "`retry.statuses`"),
        ("retry.grpc_methods = ['Get']", "`retry.grpc_methods`"),
        ("retry.key_headers = ['a b']", "not a header name"),
        ("retry.generate_keys = true", "`retry.generate_keys`"),
        ("retry.budget = { ratio = nan, per_second = 1, window = '1s' }", "`retry.budget.ratio`"),
        ("retry.hedge = { after = '1s', percentile = 95 }", "`retry.hedge`"),
        ("retry.hedge.percentile = 0.95", "`retry.hedge.percentile`"),
        ("retry = { attempts = 1, hedge.after = '1s' }", "`retry.hedge`"),
        ("routes.'api.test' = {}", "`api.test` has no scheme"),
        ("routes.'http://a/batch' = {}", "has a path"),
        ("routes = { 'http://a' = {}, 'http://A:80' = {} }", "given twice"),
        ("routes.'http://a'.limit.total_calls = 1", "`routes.\"http://a:80\".limit.total_calls`"),
    ];
    for (text, expected) in cases {
        let message = load(text).expect_err(text);
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_default_that_is_set_after_a_route_reaches_it() {
    let builder = Client::builder()
        .limit(|it| it.route(API, |it| it.limit(1)).max_queue(0).limit(9))
        .deadline(|it| it.route(API, |it| it.attempt_timeout(ms(100))).timeout(secs(9)))
        .deadline(|it| it.propagate(tower_outbound::deadline::DeadlineHeader::envoy()))
        .retry(|it| it.route(API, |it| it.strict(true)).attempts(2));
    let upstream = Upstream::new(|_| Reply::hang());
    let results = crate::burst(&over(builder, &upstream), API, 2).await;
    let errors: Vec<_> = results.into_iter().map(Result::unwrap_err).collect();
    assert_eq!((errors[0].attempts(), errors[1].kind().as_str()), (2, "queue_full"));
    assert_eq!(upstream.received()[0].header("x-envoy-upstream-rq-timeout-ms"), Some("100"));
}

#[test]
fn a_setting_that_would_split_the_state_that_is_handed_out_is_refused_by_name() {
    use tower_outbound::limit::RouteLimitLayer;
    use tower_outbound::metrics::PoolMetrics;
    let (limit, metrics) = (|| RouteLimitLayer::new(1), PoolMetrics::new);
    let cases: [(&str, &dyn Fn()); 3] = [
        ("`max_queue`", &|| {
            drop(Some(limit()).inspect(|it| _ = it.handle()).unwrap().max_queue(0))
        }),
        ("`limit`", &|| {
            drop(Some(limit()).inspect(|it| _ = it.connector_layer()).unwrap().limit(2));
        }),
        ("`max_routes`", &|| {
            drop(Some(metrics()).inspect(|it| _ = it.connector_layer()).unwrap().max_routes(2));
        }),
    ];
    for (name, build) in cases {
        let message = std::panic::catch_unwind(std::panic::AssertUnwindSafe(build)).unwrap_err();
        assert!(message.downcast::<String>().unwrap().contains(name));
    }
}
