//! The in-memory calls whose time and allocations are compared.

use std::time::Duration;

use http::{Method, Request, StatusCode, Uri};
use opentelemetry::metrics::MeterProvider;
use opentelemetry_sdk::metrics::{ManualReader, SdkMeterProvider};
use tower::util::{Oneshot, ServiceFn};
use tower::{Layer, Service, ServiceExt};
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::RouteLimitLayer;
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::retry::{IdempotentRetryLayer, RetryBudget};
use tower_outbound::{Client, OutboundLayer};

use crate::memory::{Instant, OK, Payload, gets, parsed_gets, requests};
use crate::{Contestant, peer_stack, peers};

const DEADLINE: Duration = Duration::from_secs(30);

/// One comparison.
#[derive(Debug)]
pub struct Row {
    /// What is compared.
    pub name: &'static str,
    /// The most that our time may be of the peer's.
    pub target: Option<f64>,
    /// The upstream with no layer.
    pub bare: Contestant,
    /// The upstream under our layers.
    pub ours: Contestant,
    /// The upstream under their peers.
    pub peer: Contestant,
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

/// Each layer and the whole stack, on the usual request.
pub fn layers() -> Vec<Row> {
    vec![
        row!(
            "limit",
            None,
            gets(),
            RouteLimitLayer::new(100).layer(OK),
            peers::limit(100).layer(OK)
        ),
        row!(
            "deadline",
            None,
            gets(),
            DeadlineLayer::new(DEADLINE).layer(OK),
            peers::timeout(DEADLINE).layer(OK)
        ),
        row!(
            "retry",
            None,
            gets(),
            IdempotentRetryLayer::new().layer(OK),
            peers::retry().layer(OK)
        ),
        row!(
            "metrics",
            None,
            gets(),
            PoolMetrics::new().layer().layer(OK),
            peers::metrics().layer(OK)
        ),
        row!("whole stack", Some(1.0), gets(), OutboundLayer::new().layer(OK), peer_stack!(OK)),
    ]
}

/// Calls a fresh clone each time, as a handler with the service in its state does.
fn cloning<S: Service<Request<Payload>> + Clone>(
    service: S,
) -> ServiceFn<impl FnMut(Request<Payload>) -> Oneshot<S, Request<Payload>> + Clone> {
    tower::service_fn(move |request| service.clone().oneshot(request))
}

/// The whole stack on other requests, outcomes and settings.
pub fn other_inputs() -> Vec<Row> {
    let otel = SdkMeterProvider::builder().with_reader(ManualReader::default()).build();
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
    let thrice = tower::service_fn(move |request: Request<_>| {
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
        row!("parsed head", None, parsed_gets(), stack(), peer_stack!(OK)),
        row!("cloned per call", None, gets(), cloning(stack()), cloning(peer_stack!(OK))),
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
