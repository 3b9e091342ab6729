//! Figures and findings that must not mislead.

use std::time::Duration;

use testkit::{
    Dialer, FakeResolver, Host, Network, Reply, RequestExt, Upstream, get, ms, post, read, secs,
    streaming,
};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_outbound::metrics::FindingKind::{self, *};
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::{Client, OutboundLayer, Timeout};

use crate::{API, fetch, on, over, speaking, traffic};

fn kinds(metrics: &PoolMetrics) -> Vec<FindingKind> {
    metrics.diagnose().iter().map(|finding| finding.kind).collect()
}

#[cfg(feature = "metrics")]
fn recorder(idle: Option<Duration>) -> metrics_exporter_prometheus::PrometheusRecorder {
    metrics_exporter_prometheus::PrometheusBuilder::new()
        .idle_timeout(metrics_util::MetricKindMask::ALL, idle)
        .build_recorder()
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn a_grpc_status_in_the_head_or_the_trailers_is_a_failure_unless_it_is_the_callers() {
    let recorder = recorder(None);
    let _recording = metrics::set_default_local_recorder(&recorder);
    let upstream = Upstream::new(|seen| {
        let (sender, body) = streaming();
        sender.trailer("grpc-status", &seen.path()[1..]);
        if seen.index % 2 == 0 {
            Reply::status(200).header("grpc-status", &seen.path()[1..])
        } else {
            Reply::ok().body(body)
        }
    });
    let client = over(speaking(true).metrics(|it| it.export_metrics()), &upstream);
    for code in [14, 13, 5, 0].into_iter().flat_map(|code| [code; 10]) {
        let call =
            post(format!("{API}/{code}"), "message").header("content-type", "application/grpc");
        read(client.send(call).await.unwrap()).await.unwrap();
    }
    let total = client.metrics().snapshot().total;
    assert_eq!(
        (total.errors, total.upstream_failures),
        ([("INTERNAL", 10), ("UNAVAILABLE", 10)].into(), 20)
    );
    assert_eq!(kinds(client.metrics()), [UpstreamFailing]);
    assert!(recorder.handle().render().contains("error_type=\"UNAVAILABLE\"} 10"));
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn failed_lookups_and_replicas_are_exported_and_a_cancelled_call_is_no_error() {
    let recorder = recorder(None);
    let _recording = metrics::set_default_local_recorder(&recorder);
    let builder = Client::builder()
        .metrics(|it| it.export_metrics())
        .pool(|it| it.resolver(FakeResolver(ms(300))));
    let client = over(builder, &Upstream::new(|_| Reply::hang()));
    fetch(&client, "http://api.invalid").await.unwrap_err();
    _ = tokio::time::timeout(secs(1), fetch(&client, "http://[::1]")).await;
    let text = recorder.handle().render();
    for line in [
        r#"dns_lookup_duration_count{dns_question_name="api.invalid",error_type="lookup_failed"} 3"#,
        r#"http_client_request_duration_count{server_address="::1",server_port="80",http_request_method="GET"} 1"#,
        r#"http_client_replicas{server_address="::1",server_port="80",state="healthy"} 1"#,
    ] {
        assert!(text.contains(line), "{line} in {text}");
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn series_return_after_a_recorder_has_dropped_them_as_idle() {
    let recorder = recorder(Some(ms(150)));
    let _recording = metrics::set_default_local_recorder(&recorder);
    let client =
        over(Client::builder().metrics(|it| it.export_metrics()), &Upstream::new(|_| Reply::ok()));
    fetch(&client, API).await.unwrap();
    testkit::eventually("they are dropped", || !recorder.handle().render().contains("api.test"))
        .await;
    fetch(&client, API).await.unwrap();
    let text = recorder.handle().render();
    assert!(
        text.contains("status_code=\"200\"} 1")
            && text.contains("\"idle\",network_protocol_version=\"1.1\"} 1"),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_outage_draws_no_advice_to_raise_the_limit() {
    for (host, setup) in [Host::Dropping, Host::Refusing]
        .into_iter()
        .flat_map(|it| crate::both_pools(false).map(|setup| (it.clone(), setup)))
    {
        let network = Network::default();
        network.set(0, host);
        let client = setup.build(Client::builder(), network);
        traffic(20, secs(60), || client.send(get(API))).await;
        let kinds = kinds(&client.metrics);
        assert!(kinds[0] == Unreachable && !kinds.contains(&LimitTooSmall), "{setup:?}: {kinds:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_in_a_buffer_below_the_layers_is_named_as_ours() {
    let (layer, upstream) = (OutboundLayer::new(), Upstream::new(|_| Reply::ok().after(ms(5))));
    let hyper = testkit::hyper_client(layer.connector(Dialer::new(&upstream)));
    let client =
        layer.layer(ServiceBuilder::new().buffer(100).rate_limit(10, secs(1)).service(hyper));
    traffic(40, secs(3), || client.clone().oneshot(get(API))).await;
    assert_eq!(kinds(layer.metrics()), [LocalWait]);
}

#[tokio::test(start_paused = true)]
async fn streams_that_hold_every_slot_are_named() {
    let senders = std::sync::Mutex::new(Vec::new());
    let upstream = Upstream::new(move |_| {
        let (sender, body) = streaming();
        senders.lock().unwrap().push(sender);
        Reply::ok().body(body)
    });
    let client = on(&Network::of(&[upstream]), speaking(true));
    for _ in 0..100 {
        tokio::spawn(read(client.send(get(API).with(Timeout::head_only())).await.unwrap()));
    }
    fetch(&client, API).await.unwrap_err();
    let findings = client.metrics().diagnose();
    assert!(
        findings.len() == 1
            && findings[0].kind == StreamsHoldSlots
            && findings[0].remedy.contains("Lane"),
        "{findings:?}"
    );
}

#[tokio::test]
async fn without_a_connector_layer_no_call_on_a_closing_server_counts_as_reused() {
    let upstream = Upstream::new(|_| Reply::ok().header("connection", "close")).listen().await;
    let metrics = PoolMetrics::new();
    let client = metrics
        .layer()
        .layer(testkit::hyper_client(hyper_util::client::legacy::connect::HttpConnector::new()));
    for _ in 0..200 {
        read(client.clone().oneshot(get(upstream.url("/"))).await.unwrap()).await.unwrap();
    }
    assert_eq!(metrics.snapshot().total.reused.unwrap_or(0), 0);
}
