//! A limit on calls is not a limit on sockets.
//!
//! hyper dials whenever it finds no idle connection, and lets the dial finish even if another
//! connection comes free first. Behind slow handshakes, ten calls at a time start far more than
//! ten dials.

use testkit::{Dialer, Reply, Upstream, hyper_client, ms, secs};
use tower::ServiceBuilder;
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::limit::RouteLimitLayer;
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::retry::IdempotentRetryLayer;

use crate::stage::{Caller, compare, quote, title};

/// One warm connection, then 200 callers.
async fn rush(client: impl Caller, upstream: &Upstream) -> usize {
    client.burst(1, &upstream.url("/")).await;
    client.burst(200, &upstream.url("/")).await.iter().flatten().count()
}

pub(crate) async fn play() {
    title("1. 200 callers at limit 10, behind 50 ms handshakes");
    let upstream = || Upstream::new(|_| Reply::ok()).listen();

    let before = upstream().await;
    let plain = ServiceBuilder::new()
        .concurrency_limit(10)
        .service(hyper_client(Dialer::slow(&before, ms(50))));
    let answered_before = rush(plain, &before).await;

    // The limit comes as two layers: one for calls, and one for the connector, which caps sockets.
    let after = upstream().await;
    let (metrics, limit) = (PoolMetrics::new(), RouteLimitLayer::new(10));
    let connector = ServiceBuilder::new()
        .layer(limit.connector_layer())
        .layer(metrics.connector_layer())
        .service(Dialer::slow(&after, ms(50)));
    let ours = ServiceBuilder::new()
        .layer(metrics.layer())
        .layer(DeadlineLayer::new(secs(5)))
        .layer(IdempotentRetryLayer::new())
        .layer(limit)
        .service(hyper_client(connector));
    let answered_after = rush(ours.clone(), &after).await;

    compare("calls answered", answered_before, answered_after);
    compare("peak sockets at the server", before.sockets().peak(), after.sockets().peak());
    quote("the pool", metrics.snapshot());
}
