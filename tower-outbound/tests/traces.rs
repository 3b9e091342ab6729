//! Spans through OpenTelemetry's SDK, across two hops. Apart, since it sets the global subscriber.

#![cfg(feature = "tracing-opentelemetry")]

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use testkit::{Reply, Upstream};
use tower_outbound::Client;
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

fn attribute(span: &SpanData, name: &str) -> Option<String> {
    Some(span.attributes.iter().find(|it| it.key.as_str() == name)?.value.to_string())
}

#[tokio::test]
async fn each_attempt_is_a_client_span_whose_context_reaches_the_next_hop() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let spans = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let ours = tracing_subscriber::filter::filter_fn(|it| {
        ["tower_pool_metrics", "traces"].contains(&it.target())
    });
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(spans).with(ours))
        .unwrap();
    let client = |urls| {
        Client::builder()
            .metrics(|it| it.trace_urls(urls).propagate_trace(TraceContextPropagator::new()))
            .build()
    };

    let last =
        Upstream::new(|seen| Reply::status(if seen.index == 0 { 503 } else { 200 })).listen().await;
    let (inner, url) = (client(true), last.url("/items?key=SECRET"));
    let middle = axum::Router::new().fallback(async move |headers: http::HeaderMap| {
        let span = tracing::info_span!("handler");
        span.set_parent(
            TraceContextPropagator::new().extract(&opentelemetry_http::HeaderExtractor(&headers)),
        )
        .unwrap();
        inner.get_url(&url).send().instrument(span).await.unwrap().status()
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/SECRET", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, middle).into_future());
    client(false).get_url(url).send().await.unwrap().bytes().await.unwrap();

    testkit::eventually("all have ended", || exporter.get_finished_spans().unwrap().len() == 6)
        .await;
    let mut spans = exporter.get_finished_spans().unwrap();
    spans.sort_by_key(|span| span.start_time);
    let names = ["http.client.call", "GET", "handler", "http.client.call", "GET", "GET"];
    assert!(spans.iter().map(|span| &*span.name).eq(names), "{spans:#?}");
    for (child, parent) in [(1, 0), (2, 1), (3, 2), (4, 3), (5, 3)] {
        assert_eq!(spans[child].parent_span_id, spans[parent].span_context.span_id());
    }
    for (span, seen) in spans[4..].iter().zip(last.received()) {
        assert!(
            seen.header("traceparent").unwrap().contains(&span.span_context.span_id().to_string())
        );
        assert_eq!(
            (&span.span_kind, attribute(span, "url.full")),
            (&SpanKind::Client, Some(last.url("/items")))
        );
        assert_eq!(attribute(span, "network.peer.address").unwrap(), "127.0.0.1");
    }
    let facts = |span| {
        ["http.response.status_code", "error.type", "http.request.resend_count"]
            .map(|it| attribute(span, it).unwrap_or_default())
    };
    assert_eq!([facts(&spans[4]), facts(&spans[5])], [["503", "503", ""], ["200", "", "1"]]);
    assert!(matches!((&spans[4].status, &spans[3].status), (Status::Error { .. }, Status::Unset)));
    assert!(!format!("{spans:?}").contains("SECRET"));
}
