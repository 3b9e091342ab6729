use std::sync::Arc;
use std::time::Duration;

use tower_deadline::{DeadlineLayer, DeadlineService};
use tower_idempotent_retry::{IdempotentRetry, IdempotentRetryLayer};
use tower_layer::Layer;
use tower_outbound_connect::Connector;
use tower_outbound_core::HttpService;
use tower_outbound_core::kit::Resolved;
use tower_pool_metrics::{PoolMetrics, PoolMetricsService};
use tower_route_breaker::{BreakerHandle, RouteBreakerLayer, RouteBreakerService};
use tower_route_limit::{LimitHandle, RouteLimit, RouteLimitLayer};
use tower_route_rate::{RouteRateLayer, RouteRateService};

use crate::by_lane::{ByLane, Prefixes};
use crate::either::Either;

/// The service made by [`OutboundLayer`].
pub type Outbound<S> = AroundRetry<Retrying<S>>;

pub(crate) type AroundRetry<S> = PoolMetricsService<ByLane<DeadlineService<S>>>;
pub(crate) type Retrying<S> =
    IdempotentRetry<Either<RouteLimit<S>, RouteBreakerService<RouteLimit<RouteRateService<S>>>>>;

/// A tonic `Channel` under the layers.
#[cfg(feature = "tonic")]
pub type OutboundChannel =
    Outbound<tower_outbound_core::AdaptBody<tonic::transport::Channel, tonic::body::Body>>;

/// The layers as one, for any HTTP service. Outermost first: metrics, deadline, retry, breaker,
/// limit, rate.
///
/// Its settings are made with [`Client::builder`](crate::Client::builder) and
/// [`into_layer`](crate::ClientBuilder::into_layer).
#[derive(Clone, Debug)]
#[must_use]
pub struct OutboundLayer {
    pub(crate) metrics: PoolMetrics,
    pub(crate) limit: RouteLimitLayer,
    pub(crate) breaker: Option<RouteBreakerLayer>,
    pub(crate) own: LaneLayers,
    pub(crate) lanes: Vec<LaneLayers>,
    pub(crate) prefixes: Option<Arc<Resolved<Prefixes>>>,
}

/// The layers of which a lane can have its own.
#[derive(Clone, Debug)]
pub(crate) struct LaneLayers {
    pub(crate) deadline: DeadlineLayer,
    pub(crate) retry: IdempotentRetryLayer,
    pub(crate) rate: Option<RouteRateLayer>,
}

impl OutboundLayer {
    /// 100 calls per route, a deadline of 30 s, and three attempts.
    pub fn new() -> Self {
        let (deadline, retry) =
            (DeadlineLayer::new(Duration::from_secs(30)), IdempotentRetryLayer::new());
        Self {
            metrics: PoolMetrics::new(),
            limit: RouteLimitLayer::new(100),
            breaker: None,
            own: LaneLayers { deadline, retry, rate: None },
            lanes: Vec::new(),
            prefixes: None,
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

    /// Reads the breakers, and forces them open or closed. `None` if none is set.
    pub fn breakers(&self) -> Option<BreakerHandle> {
        self.breaker.as_ref().map(RouteBreakerLayer::handle)
    }

    /// The stack around `inner`, with what `between` adds below the deadline and above the retries.
    pub(crate) fn stack<S: HttpService, M: HttpService>(
        &self,
        inner: S,
        between: impl Fn(Retrying<S>) -> M,
    ) -> AroundRetry<M> {
        let below_metrics = |own: &LaneLayers| {
            let limited = match (self.breaker.clone(), own.rate.clone()) {
                (None, None) => Either::Usual(self.limit.layer(inner.clone())),
                (breaker, rate) => {
                    let paced = rate.unwrap_or_default().layer(inner.clone());
                    Either::Extended(breaker.unwrap_or_default().layer(self.limit.layer(paced)))
                }
            };
            own.deadline.layer(between(own.retry.layer(limited)))
        };
        let (default, lanes) =
            (below_metrics(&self.own), self.lanes.iter().map(below_metrics).collect());
        self.metrics.layer().layer(ByLane { default, lanes, prefixes: self.prefixes.clone() })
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
        self.stack(inner, |retrying| retrying)
    }
}
