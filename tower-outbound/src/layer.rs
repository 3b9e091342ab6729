use std::time::Duration;

use tower_deadline::{DeadlineLayer, DeadlineService};
use tower_idempotent_retry::{IdempotentRetry, IdempotentRetryLayer};
use tower_layer::Layer;
use tower_outbound_connect::Connector;
use tower_outbound_core::HttpService;
use tower_pool_metrics::{Measured, PoolMetrics};
use tower_route_limit::{LimitHandle, RouteLimit, RouteLimitLayer};

/// The service made by [`OutboundLayer`].
pub type Outbound<S> = Measured<DeadlineService<IdempotentRetry<RouteLimit<S>>>>;

/// A tonic `Channel` under the four layers.
#[cfg(feature = "tonic")]
pub type OutboundChannel =
    Outbound<tower_outbound_core::AdaptBody<tonic::transport::Channel, tonic::body::Body>>;

/// The four layers as one, for any HTTP service: metrics, deadline, retry, limit.
///
/// Its settings are made with [`Client::builder`](crate::Client::builder) and
/// [`into_layer`](crate::ClientBuilder::into_layer).
#[derive(Clone, Debug)]
#[must_use]
pub struct OutboundLayer {
    pub(crate) metrics: PoolMetrics,
    pub(crate) deadline: DeadlineLayer,
    pub(crate) retry: IdempotentRetryLayer,
    pub(crate) limit: RouteLimitLayer,
}

impl OutboundLayer {
    /// 100 calls per route, a deadline of 30 s, and three attempts.
    pub fn new() -> Self {
        Self {
            metrics: PoolMetrics::new(),
            deadline: DeadlineLayer::new(Duration::from_secs(30)),
            retry: IdempotentRetryLayer::new(),
            limit: RouteLimitLayer::new(100),
        }
    }

    /// Wraps a hyper connector in the connector layers of the limit and the metrics.
    pub fn connector<C>(&self, connector: C) -> Connector<Connector<C>> {
        self.limit.connector_layer().layer(self.metrics.connector_layer().layer(connector))
    }

    /// Wraps a tonic `Channel`. Pass the result to a generated client's `new`.
    #[cfg(feature = "tonic")]
    pub fn channel(&self, channel: tonic::transport::Channel) -> OutboundChannel {
        self.layer(tower_outbound_core::AdaptBodyLayer::new(tonic::body::Body::new).layer(channel))
    }

    /// The figures and findings of every service made from this layer.
    pub fn metrics(&self) -> &PoolMetrics {
        &self.metrics
    }

    /// Reads and changes the limits at run time.
    pub fn limits(&self) -> LimitHandle {
        self.limit.handle()
    }
}

impl Default for OutboundLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S: HttpService> Layer<S> for OutboundLayer {
    type Service = Outbound<S>;

    fn layer(&self, inner: S) -> Outbound<S> {
        self.metrics.layer().layer(self.deadline.layer(self.retry.layer(self.limit.layer(inner))))
    }
}
