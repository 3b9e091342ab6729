//! The request layer.

use std::sync::Arc;

use http::Request;
use tower_layer::Layer;
use tower_outbound_connect::ADAPTER;
use tower_outbound_core::kit::{self, Action, Answer, Call, Policy, PolicyService};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{HttpService, RequestBody};

use crate::export::MethodLabel;
use crate::observer::Observer;
use crate::registry::Registry;
use crate::server_timing::server_time;
use crate::span::CallSpan;

/// The service made by [`PoolMetricsLayer`].
pub type PoolMetricsService<S> = PolicyService<MetricsPolicy, S>;

/// Another name for [`PoolMetricsService`].
pub type Measured<S> = PoolMetricsService<S>;

/// The future of [`PoolMetricsService`].
pub type ResponseFuture<F> = kit::ResponseFuture<MetricsPolicy, F>;

/// The request layer of [`PoolMetrics`](crate::PoolMetrics).
#[derive(Clone, Debug)]
pub struct PoolMetricsLayer(pub(crate) Arc<MetricsPolicy>);

impl<S: HttpService> Layer<S> for PoolMetricsLayer {
    type Service = PoolMetricsService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        PolicyService::new(self.0.clone(), inner)
    }
}

/// What [`PoolMetricsService`] does with each call.
#[derive(Debug)]
pub struct MetricsPolicy(pub(crate) Arc<Registry>);

impl Policy for MetricsPolicy {
    type State = CallSpan;

    #[inline]
    fn before(
        self: &Arc<Self>,
        call: &Call,
        request: &mut Request<RequestBody>,
    ) -> Action<CallSpan> {
        let (stats, method) = (self.0.stats_of(call, request), MethodLabel::of(request.method()));
        let span =
            CallSpan::new(&self.0.config.tracing, stats.route(), method.as_str(), request.uri());
        call.hold(Arc::new(Observer::new(stats, call, method, span.clone())));
        Action::go(span)
    }

    #[inline]
    fn after(_: CallSpan, call: &Call, answer: &mut Answer) {
        if let Some(time) = answer.as_ref().ok().and_then(|it| server_time(it.headers())) {
            call.set_server_time(time);
        }
    }

    #[inline]
    fn enter<'a>(span: &'a mut CallSpan, _: &Call) -> impl Sized + use<'a> {
        span.enter()
    }

    fn adapter(&self) -> Option<&'static Adapter> {
        Some(if self.0.has_connector() {
            &tower_outbound_connect::SOCKET_ADAPTER
        } else {
            &ADAPTER
        })
    }
}
