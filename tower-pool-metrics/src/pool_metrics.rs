use std::sync::Arc;
use std::time::Duration;

use http::Request;
use tower_outbound_connect::ConnectorLayer;
use tower_outbound_core::kit::{LayerState, RouteBy, nonzero, or_panic};
use tower_outbound_core::{IntoRoute, InvalidSetting, RequestBody, Route};

use crate::registry::{Config, Registry};
use crate::{Finding, MetricsPolicy, PoolMetricsLayer, Snapshot};

/// Collects the figures of one client, and hands out the layers that feed them.
///
/// Clones share the figures. Make all settings before taking a layer.
///
/// # Panics
///
/// A setting that cannot work, such as a window of zero, panics with a message that names it. So
/// does one that comes after a layer was taken. The `try_` methods return the error.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolMetrics {
    config: Config,
    registry: LayerState<Registry>,
}

impl PoolMetrics {
    /// Figures for up to 1,000 routes, exported nowhere.
    pub fn new() -> Self {
        Self::default()
    }

    fn try_change(
        mut self,
        setting: &str,
        change: impl FnOnce(&mut Config),
    ) -> Result<Self, InvalidSetting> {
        self.registry.reset(setting)?;
        change(&mut self.config);
        Ok(self)
    }

    #[track_caller]
    fn change(self, setting: &str, change: impl FnOnce(&mut Config)) -> Self {
        or_panic(self.try_change(setting, change))
    }

    /// How far back percentiles, peak demand and findings look: between half of `window` and all
    /// of it. The default is 60 s.
    #[track_caller]
    pub fn window(self, window: Duration) -> Self {
        or_panic(self.try_window(window))
    }

    /// [`window`](Self::window), with an error in place of the panic.
    pub fn try_window(self, window: Duration) -> Result<Self, InvalidSetting> {
        let window = nonzero("window", window)?;
        self.try_change("window", |config| config.window = window)
    }

    /// How many routes have figures of their own. The rest are summed under `_OTHER`, as is a route
    /// that has been idle for a window when room is needed. The default is 1,000.
    #[track_caller]
    pub fn max_routes(self, routes: usize) -> Self {
        self.change("max_routes", |config| config.max_routes = routes)
    }

    /// How many routes ever get exported labels of their own. The default is 100.
    #[track_caller]
    pub fn max_labelled_routes(self, routes: usize) -> Self {
        self.change("max_labelled_routes", |config| config.max_labelled_routes = routes)
    }

    /// From what wait for the response head [`diagnose`](Self::diagnose) calls an upstream slow.
    /// The default is 1 s.
    #[track_caller]
    pub fn slow_threshold(self, threshold: Duration) -> Self {
        or_panic(self.try_slow_threshold(threshold))
    }

    /// [`slow_threshold`](Self::slow_threshold), with an error in place of the panic.
    pub fn try_slow_threshold(self, threshold: Duration) -> Result<Self, InvalidSetting> {
        let threshold = nonzero("slow_threshold", threshold)?;
        self.try_change("slow_threshold", |config| config.slow_threshold = threshold)
    }

    /// Makes HTTP/1.1 on `route` a finding. It always is on a route that has spoken HTTP/2.
    #[track_caller]
    pub fn expect_http2(self, route: impl IntoRoute) -> Self {
        or_panic(self.try_expect_http2(route))
    }

    /// [`expect_http2`](Self::expect_http2), with an error in place of the panic.
    pub fn try_expect_http2(self, route: impl IntoRoute) -> Result<Self, InvalidSetting> {
        let route = route.into_route()?;
        self.try_change("expect_http2", |config| config.expect_http2.push(route))
    }

    /// Takes each call's route from `function` in place of its URI. A socket counts for the route
    /// of the call that dialled it.
    #[track_caller]
    pub fn route_by(
        self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        self.change("route_by", |config| config.route_by = RouteBy::new(function))
    }

    /// Exports through the `metrics` facade. Install the recorder before the first call, and give
    /// it the [`histogram_buckets`](crate::histogram_buckets).
    #[cfg(feature = "metrics")]
    #[track_caller]
    pub fn export_metrics(self) -> Self {
        self.change("export_metrics", |config| config.sinks.push(Arc::new(crate::export::Facade)))
    }

    /// Exports through an OpenTelemetry meter.
    #[cfg(feature = "opentelemetry")]
    #[track_caller]
    pub fn export_opentelemetry(self, meter: &opentelemetry::metrics::Meter) -> Self {
        self.change("export_opentelemetry", |config| {
            config.sinks.push(Arc::new(crate::export::Otel::new(meter)))
        })
    }

    /// Whether each attempt's span has the URL, without user info or query. The default is no.
    #[cfg(feature = "tracing")]
    #[track_caller]
    pub fn trace_urls(self, has_urls: bool) -> Self {
        self.change("trace_urls", |config| config.tracing.has_urls = has_urls)
    }

    /// Has `propagator` put the context of each attempt's span into that attempt's headers.
    #[cfg(feature = "tracing-opentelemetry")]
    #[track_caller]
    pub fn propagate_trace(
        self,
        propagator: impl opentelemetry::propagation::TextMapPropagator + Send + Sync + 'static,
    ) -> Self {
        self.change("propagate_trace", |config| {
            config.tracing.propagator = Some(Arc::new(propagator))
        })
    }

    fn registry(&self) -> &Arc<Registry> {
        self.registry.hand_out(|| Registry::new(self.config.clone()))
    }

    /// The layer for requests. It goes outermost.
    pub fn layer(&self) -> PoolMetricsLayer {
        PoolMetricsLayer(Arc::new(MetricsPolicy(self.registry().clone())))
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
