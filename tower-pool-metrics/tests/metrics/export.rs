//! What leaves the process.

#![cfg(all(feature = "metrics", feature = "opentelemetry", feature = "serde"))]

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData};
use opentelemetry_sdk::metrics::{InMemoryMetricExporter, SdkMeterProvider};
use testkit::{Dialer, Reply, Upstream, empty, get, ms, read, request};
use tower::Service;
use tower_pool_metrics::{PoolMetrics, Route, histogram_buckets};

use crate::{API, client};

fn prometheus() -> metrics_exporter_prometheus::PrometheusRecorder {
    let add = |builder: PrometheusBuilder, (name, buckets): (&str, _)| {
        builder.set_buckets_for_metric(Matcher::Full(name.into()), buckets).unwrap()
    };
    histogram_buckets().fold(PrometheusBuilder::new(), add).build_recorder()
}

#[tokio::test(start_paused = true)]
async fn both_exporters_use_the_standard_names_units_and_buckets() {
    let (recorder, exporter) = (prometheus(), InMemoryMetricExporter::default());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    let metrics = PoolMetrics::new().export_metrics().export_opentelemetry(&provider.meter("test"));
    let upstream = Upstream::new(|_| Reply::status(404).text("no").after(ms(60)));
    let mut client = client(&metrics, Dialer::new(&upstream), false);
    read(client.call(request("PURGE", API, empty())).await.unwrap()).await.unwrap();

    let (text, route) =
        (recorder.handle().render(), r#"server_address="api.test",server_port="80""#);
    let call = r#"http_request_method="_OTHER",http_response_status_code="404",error_type="404""#;
    for line in [
        format!(r#"http_client_request_duration_bucket{{{route},{call},le="0.05"}} 0"#),
        format!(r#"http_client_request_duration_bucket{{{route},{call},le="0.075"}} 1"#),
        format!("http_client_active_requests{{{route}}} 0"),
        format!(
            r#"http_client_open_connections{{{route},http_connection_state="idle",network_protocol_version="1.1"}} 1"#
        ),
        format!(
            r#"http_client_open_connections{{{route},http_connection_state="active",network_protocol_version="1.1"}} 0"#
        ),
    ] {
        assert!(text.lines().any(|seen| seen == line), "{line} in\n{text}");
    }

    provider.force_flush().unwrap();
    let exported = exporter.get_finished_metrics().unwrap();
    let mut all = exported[0].scope_metrics().flat_map(|scope| scope.metrics());
    let duration = all.find(|metric| metric.name() == "http.client.request.duration").unwrap();
    let AggregatedMetrics::F64(MetricData::Histogram(histogram)) = duration.data() else {
        panic!("a histogram")
    };
    let point = histogram.data_points().next().unwrap();
    assert_eq!((duration.unit(), point.sum()), ("s", 0.06));
    assert!(
        point
            .bounds()
            .eq([0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0])
    );
    assert!(
        point
            .attributes()
            .any(|attribute| *attribute == opentelemetry::KeyValue::new("server.port", 80))
    );
}

#[tokio::test(start_paused = true)]
async fn labels_are_capped_and_a_users_text_stays_text() {
    let recorder = prometheus();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let metrics = PoolMetrics::new().export_metrics().max_labelled_routes(5);
    let metrics =
        metrics.route_by(|request| Route::named(format!("\"}} 9\n{}", request.uri().path())));
    let mut client = client(&metrics, Dialer::new(&Upstream::new(|_| Reply::status(204))), false);
    for index in 0..10_000 {
        client.call(get(format!("{API}/{index}"))).await.unwrap();
    }
    let text = recorder.handle().render();
    let counts = text.lines().filter(|line| line.starts_with("http_client_request_duration_count"));
    let counts: Vec<u64> =
        counts.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!((counts.len(), counts.iter().sum()), (6, 10_000));
    assert!(text.lines().all(|line| line.is_empty() || line.starts_with(['#', 'h'])), "{text}");
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_serialises_with_seconds_and_nulls() {
    let metrics = PoolMetrics::new();
    client(&metrics, Dialer::new(&Upstream::new(|_| Reply::ok().after(ms(250)))), false)
        .call(get(API))
        .await
        .unwrap();
    let route = &serde_json::to_value(metrics.snapshot()).unwrap()["routes"][0];
    assert!(
        route["limit"].is_null()
            && route["route"] == "http://api.test:80"
            && route["sockets"]["dials"] == 1
    );
    assert!((route["latency"]["head"]["p50"].as_f64().unwrap() - 0.25).abs() < 0.01);
}
