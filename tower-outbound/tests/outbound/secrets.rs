//! What reaches errors, logs, labels and `Debug` output.

#![cfg(all(feature = "metrics", feature = "reqwest", feature = "tracing"))]

use std::fmt::Write;
use std::io::{Read, Seek};

use testkit::{Reply, RequestExt, Upstream, closed_port, ms, post};
use tower::Service;
use tower_outbound::{Client, RequestBody};
use tracing_subscriber::fmt::format::FmtSpan;

#[tokio::test]
async fn no_secret_is_printed_and_each_retry_shed_and_expiry_is() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let mut log = tempfile::tempfile().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_writer(log.try_clone().unwrap())
        .with_span_events(FmtSpan::CLOSE);
    // Global, since tracing caches for all threads that a span has no subscriber.
    let thread = std::thread::current().id();
    let mine = tracing_subscriber::filter::dynamic_filter_fn(move |_, _| {
        std::thread::current().id() == thread
    });
    tracing::subscriber::set_global_default(tracing_subscriber::layer::SubscriberExt::with(
        subscriber.finish(),
        mine,
    ))
    .unwrap();

    let upstream = Upstream::new(|seen| match seen.index {
        0..3 => Reply::status(503).header("x-token", "SECRET").text("SECRET"),
        _ => Reply::hang(),
    });
    let (upstream, (dead, _reserved)) = (upstream.listen().await, closed_port());
    let builder = Client::builder()
        .timeout(ms(500))
        .metrics(|it| it.export_metrics())
        .retry(|it| it.backoff(ms(1), ms(1)));
    let builder = builder.limit(|it| it.limit(1).max_queue(0));
    let (mut client, adapter) = (
        builder.clone().build(),
        builder.clone().build_reqwest(reqwest::Client::builder().no_proxy()).unwrap(),
    );
    let url = |base: &str| format!("{}/SECRET?key=SECRET", base.replace("//", "//SECRET:SECRET@"));
    let secret = |base: &str| {
        post(url(base), "SECRET")
            .header("authorization", "SECRET")
            .header("idempotency-key", "SECRET")
    };

    let mut text = format!("{:?}", client.send(secret(&upstream.url(""))).await.unwrap().body());
    let hanging = client.call(secret(&upstream.url("")));
    write!(
        text,
        "{hanging:?} {:?} {builder:?} {client:?} {adapter:?}",
        secret(&dead).map(RequestBody::new).body()
    )
    .unwrap();
    let errors = [
        client.send(secret(&upstream.url(""))).await.unwrap_err(),
        hanging.await.unwrap_err(),
        client.send(secret(&dead)).await.unwrap_err(),
        client.send(post("/SECRET?SECRET", "")).await.unwrap_err(),
        adapter.send(adapter.get(url(&dead))).await.unwrap_err(),
        adapter.send(adapter.get("ftp://SECRET@host/SECRET")).await.unwrap_err(),
    ];
    for error in &errors {
        for cause in
            std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
        {
            write!(text, "{cause} {cause:?} {:?}", error.report()).unwrap();
        }
    }
    let snapshot = client.metrics().snapshot();
    write!(
        text,
        "{snapshot} {snapshot:?} {:?} {}",
        client.metrics().diagnose(),
        recorder.handle().render()
    )
    .unwrap();
    log.rewind().unwrap();
    log.read_to_string(&mut text).unwrap();

    assert!(!text.to_uppercase().contains("SECRET"), "{text}");
    for expected in [
        "retrying",
        "call shed",
        "call expired",
        "resend_count",
        "http_client_retries",
        "http_client_expiries",
    ] {
        assert!(text.contains(expected), "{expected} in {text}");
    }
}
