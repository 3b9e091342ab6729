//! The metrics layer alone, over real hyper.

mod export;
mod gauges;
mod timings;

use hyper_util::client::legacy::Client;
use testkit::{Dialer, hyper_builder};
use tower::Layer;
use tower_pool_metrics::{Connector, Measured, PoolMetrics, RequestBody, RouteSnapshot};

const API: &str = "http://api.test";

fn client(
    metrics: &PoolMetrics,
    dialer: Dialer,
    http2: bool,
) -> Measured<Client<Connector<Dialer>, RequestBody>> {
    metrics
        .layer()
        .layer(hyper_builder().http2_only(http2).build(metrics.connector_layer().layer(dialer)))
}

fn figures(metrics: &PoolMetrics) -> RouteSnapshot {
    metrics.snapshot().total
}
