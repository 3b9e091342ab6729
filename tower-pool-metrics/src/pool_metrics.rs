use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Request;
use tower_outbound_core::internal::{RouteBy, nonzero, or_panic};
use tower_outbound_core::{ConnectorLayer, IntoRoute, RequestBody, Route};

use crate::registry::{Config, Registry};
use crate::{Finding, PoolMetricsLayer, Snapshot};

/// Collects the figures of one client, and hands out the layers that feed them.
///
/// Clones share the figures. Each setting starts new ones, so take the layers last.
///
/// # Panics
///
/// A setting that cannot work, such as a window of zero, panics with a message that names it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolMetrics {
    config: Config,
    registry: Arc<OnceLock<Arc<Registry>>>,
}

impl PoolMetrics {
    /// Figures for up to 1,000 routes, exported nowhere.
    pub fn new() -> Self {
        Self::default()
    }

    fn change(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        Self { config: self.config, registry: Arc::default() }
    }

    /// How far back percentiles, peak demand and findings look: between half of `window` and all
    /// of it. The default is 60 s.
    #[track_caller]
    pub fn window(self, window: Duration) -> Self {
        let window = or_panic(nonzero("window", window));
        self.change(|config| config.window = window)
    }

    /// How many routes have figures of their own. The rest are summed under `_OTHER`, as is a route
    /// that has been idle for a window when room is needed. The default is 1,000.
    ///
    /// A thread that has stopped making calls keeps up to 16 of its routes from making room.
    pub fn max_routes(self, routes: usize) -> Self {
        self.change(|config| config.max_routes = routes)
    }

    /// How many routes ever get exported labels of their own. The default is 100.
    pub fn max_labelled_routes(self, routes: usize) -> Self {
        self.change(|config| config.max_labelled_routes = routes)
    }

    /// From what wait for the response head [`diagnose`](Self::diagnose) calls an upstream slow.
    /// The default is 1 s.
    #[track_caller]
    pub fn slow_threshold(self, threshold: Duration) -> Self {
        let threshold = or_panic(nonzero("slow_threshold", threshold));
        self.change(|config| config.slow_threshold = threshold)
    }

    /// Makes HTTP/1.1 on `route` a finding. It always is on a route that has spoken HTTP/2.
    #[track_caller]
    pub fn expect_http2(self, route: impl IntoRoute) -> Self {
        let route = or_panic(route.into_route());
        self.change(|config| config.expect_http2.push(route))
    }

    /// Takes each call's route from `function` in place of its URI. A socket counts for the route
    /// of the call that dialled it.
    pub fn route_by(
        self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        self.change(|config| config.route_by = RouteBy::new(function))
    }

    /// Exports through the `metrics` facade. Install the recorder before the first call, and give
    /// it the [`histogram_buckets`](crate::histogram_buckets).
    #[cfg(feature = "metrics")]
    pub fn export_metrics(self) -> Self {
        self.change(|config| config.sinks.push(Arc::new(crate::export::Facade)))
    }

    /// Exports through an OpenTelemetry meter.
    #[cfg(feature = "opentelemetry")]
    pub fn export_opentelemetry(self, meter: &opentelemetry::metrics::Meter) -> Self {
        self.change(|config| config.sinks.push(Arc::new(crate::export::Otel::new(meter))))
    }

    fn registry(&self) -> &Arc<Registry> {
        self.registry.get_or_init(|| Arc::new(Registry::new(self.config.clone())))
    }

    /// The layer for requests. It goes outermost.
    pub fn layer(&self) -> PoolMetricsLayer {
        PoolMetricsLayer::new(self.registry().clone())
    }

    /// The layer for the connector. Without it there are no figures for sockets.
    pub fn connector_layer(&self) -> ConnectorLayer {
        self.registry().expect_sockets();
        ConnectorLayer::with_hook(self.registry().clone())
    }

    /// The figures of every route, and their total.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(self.registry().views())
    }

    /// What is wrong with recent calls, the likeliest root cause first. Empty for a healthy client.
    pub fn diagnose(&self) -> Vec<Finding> {
        let views = self.registry().views();
        let mut findings: Vec<_> =
            views.iter().flat_map(|view| crate::diagnose::route(view, &self.config)).collect();
        findings.sort_by_key(|finding| finding.kind);
        findings
    }
}
