//! The time and the allocations that each layer adds to an in-memory call, beside its peer.

use std::time::Duration;

use benches::memory::{Instant, OK, gets, requests};
use benches::{Contestant, Race, peer_stack, peers, verdict, wanted};
use http::{Method, StatusCode, Uri};
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::{ManualReader, SdkMeterProvider};
use tower::{Layer, ServiceExt};
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::RouteLimitLayer;
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::retry::{IdempotentRetryLayer, RetryBudget};
use tower_outbound::{Client, OutboundLayer};

const DEADLINE: Duration = Duration::from_secs(30);

struct Row {
    name: &'static str,
    /// The most that our time may be of the peer's.
    target: Option<f64>,
    bare: Contestant,
    ours: Contestant,
    peer: Contestant,
}

macro_rules! row {
    ($name:expr, $target:expr, $requests:expr, $ours:expr, $peer:expr) => {
        Row {
            name: $name,
            target: $target,
            bare: Contestant::of(OK, $requests),
            ours: Contestant::of($ours, $requests),
            peer: Contestant::of($peer, $requests),
        }
    };
}

fn layers() -> Vec<Row> {
    vec![
        row!(
            "limit",
            Some(1.0),
            gets(),
            RouteLimitLayer::new(100).layer(OK),
            peers::limit(100).layer(OK)
        ),
        row!(
            "deadline",
            Some(1.0),
            gets(),
            DeadlineLayer::new(DEADLINE).layer(OK),
            peers::timeout(DEADLINE).layer(OK)
        ),
        row!(
            "retry",
            Some(1.0),
            gets(),
            IdempotentRetryLayer::new().layer(OK),
            peers::retry().layer(OK)
        ),
        row!(
            "metrics",
            Some(1.0),
            gets(),
            PoolMetrics::new().layer().layer(OK),
            peers::metrics().layer(OK)
        ),
        row!("whole stack", Some(0.5), gets(), OutboundLayer::new().layer(OK), peer_stack!(OK)),
    ]
}

fn other_inputs(otel: &SdkMeterProvider) -> Vec<Row> {
    let uri = Uri::from_static("https://api.example.test/v1/items/42");
    let stack = || OutboundLayer::new().layer(OK);
    let exporting =
        |metrics: PoolMetrics| Client::builder().metrics(|_| metrics).into_layer().layer(OK);
    let (many_headers, put) =
        (requests(Method::GET, uri.clone(), 40, 0), requests(Method::PUT, uri, 4, 1024));

    // The peer does not back off, and its budget soon runs out, so it is given an endless one.
    let failing = Instant(StatusCode::SERVICE_UNAVAILABLE);
    let eager = |retry: IdempotentRetryLayer| {
        retry.backoff(Duration::ZERO, Duration::ZERO).budget(RetryBudget::new(2.0, 10, DEADLINE))
    };
    let retrying = Client::builder().retry(eager).into_layer().layer(failing);
    let once = peer_stack!(failing);
    let thrice = tower::service_fn(move |request: http::Request<_>| {
        let service = once.clone();
        async move {
            for _ in 0..2 {
                service.clone().oneshot(request.clone()).await?;
            }
            service.oneshot(request).await
        }
    });
    vec![
        row!("40 headers", None, many_headers.clone(), stack(), peer_stack!(OK)),
        row!("PUT of 1 KiB", None, put.clone(), stack(), peer_stack!(OK)),
        row!("three attempts", None, gets(), retrying, thrice),
        row!(
            "metrics export",
            None,
            gets(),
            exporting(PoolMetrics::new().export_metrics()),
            peer_stack!(OK)
        ),
        row!(
            "OpenTelemetry",
            None,
            gets(),
            exporting(PoolMetrics::new().export_opentelemetry(&otel.meter("bench"))),
            peer_stack!(OK)
        ),
    ]
}

fn print(rows: &[Row]) {
    for threads in [1, 2] {
        println!("\nAdded to one in-memory call, on {threads} thread(s)");
        println!("{:<16}{:>9}{:>9}{:>8}{:>15}  target", "", "ours", "peer", "ratio", "allocations");
        let race = Race::new(threads);
        for Row { name, target, bare, ours, peer } in rows {
            let [base, ours_ns, peer_ns] = race.run([bare, ours, peer], threads, 20_000, 21);
            let (ours_ns, peer_ns) = (ours_ns - base, peer_ns - base);
            let ratio = ours_ns / peer_ns;
            let [ours, peer] = [ours, peer].map(|it| it.allocations() - bare.allocations());
            let target = target.map(|target| format!("{target:.1}x {}", verdict(ratio <= target)));
            let allocations = format!("{:.0} vs {:.0}", ours.abs(), peer.abs());
            println!(
                "{name:<16}{ours_ns:>6.0} ns{peer_ns:>6.0} ns{ratio:>7.2}x{allocations:>15}  {}",
                target.unwrap_or_default()
            );
        }
    }
}

fn main() {
    peers::install_recorder();
    if wanted("layers") {
        print(&layers());
    }
    if wanted("inputs") {
        print(&other_inputs(
            &SdkMeterProvider::builder().with_reader(ManualReader::default()).build(),
        ));
    }
    // For a profiler: our stack and nothing else.
    if std::env::args().any(|argument| argument == "profile") {
        Race::new(1).run([&Contestant::of(OutboundLayer::new().layer(OK), gets())], 1, 500_000, 5);
    }
}
