//! A span for the call, and under it a client span for each attempt, as OpenTelemetry's HTTP
//! conventions ask.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use http::{HeaderMap, Uri, Version};
use tower_outbound_core::kit::{Call, Ending, Guard, Outcome};
use tower_outbound_core::{CallReport, Route};
use tracing::Span;
use tracing::field::{Empty, display};
use tracing::span::Entered;

use crate::export::OTHER;
use crate::labels::{ErrorType, address_of};

const TARGET: &str = "tower_pool_metrics";

#[derive(Clone, Debug, Default)]
pub(crate) struct Tracing {
    pub(crate) has_urls: bool,
    #[cfg(feature = "tracing-opentelemetry")]
    pub(crate) propagator:
        Option<Arc<dyn opentelemetry::propagation::TextMapPropagator + Send + Sync>>,
}

#[derive(Clone, Debug)]
#[allow(unreachable_pub, reason = "it is the state of a public policy")]
pub struct CallSpan(Option<Arc<Recorded>>);

#[derive(Debug)]
struct Recorded {
    span: Span,
    #[cfg_attr(
        not(feature = "tracing-opentelemetry"),
        expect(dead_code, reason = "for the propagator")
    )]
    settings: Tracing,
    route: Route,
    method: &'static str,
    url: Option<String>,
    resends: AtomicU32,
}

impl CallSpan {
    #[inline]
    pub(crate) fn new(settings: &Tracing, route: &Route, method: &'static str, uri: &Uri) -> Self {
        let span = tracing::info_span!(
            target: TARGET,
            "http.client.call",
            otel.status_code = Empty,
            http.request.method = method,
            server.address = address_of(route),
            server.port = route.port().map(i64::from),
            http.response.status_code = Empty,
            "error.type" = Empty,
        );
        Self((!span.is_none()).then(|| {
            let url = settings.has_urls.then(|| format!("{}{}", Route::from_uri(uri), uri.path()));
            let (settings, route) = (settings.clone(), route.clone());
            Arc::new(Recorded { span, settings, route, method, url, resends: 0.into() })
        }))
    }

    #[inline]
    pub(crate) fn is_recorded(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(crate) fn enter(&self) -> Option<Entered<'_>> {
        Some(self.0.as_ref()?.span.enter())
    }

    fn span(&self) -> Span {
        self.0.as_ref().map_or_else(Span::none, |call| call.span.clone())
    }

    /// Begins the span of an attempt that is going to the transport with `_headers`.
    pub(crate) fn attempt(&self, attempt: &Call, _headers: &mut HeaderMap) {
        let Some(call) = &self.0 else { return };
        let span = tracing::info_span!(
            target: TARGET,
            parent: &call.span,
            "http.client.request",
            otel.name = if call.method == OTHER { "HTTP" } else { call.method },
            otel.kind = "client",
            otel.status_code = Empty,
            http.request.method = call.method,
            server.address = address_of(&call.route),
            server.port = call.route.port().map(i64::from),
            url.full = call.url.as_deref(),
            http.request.resend_count = Some(i64::from(call.resends.load(Relaxed))).filter(|count| *count > 0),
            network.peer.address = Empty,
            network.peer.port = Empty,
            network.protocol.version = Empty,
            http.response.status_code = Empty,
            "error.type" = Empty,
        );
        #[cfg(feature = "tracing-opentelemetry")]
        if let Some(propagator) = &call.settings.propagator {
            let context = tracing_opentelemetry::OpenTelemetrySpanExt::context(&span);
            propagator.inject_context(&context, &mut opentelemetry_http::HeaderInjector(_headers));
        }
        attempt.hold(Arc::new(AttemptSpan(span)));
    }

    pub(crate) fn retry(&self, reason: &'static str, backoff: Duration) {
        self.0.iter().for_each(|call| _ = call.resends.fetch_add(1, Relaxed));
        tracing::info!(target: TARGET, parent: &self.span(), reason, ?backoff, "retrying");
    }

    #[inline]
    pub(crate) fn finish(&self, outcome: &Outcome, report: &CallReport) {
        self.0.iter().for_each(|call| record_outcome(&call.span, outcome));
        let Ending::Failed(kind) = outcome.ending else { return };
        let (reason, phase) = (kind.as_str(), report.phase().as_str());
        if kind.is_rejection() {
            tracing::warn!(target: TARGET, parent: &self.span(), reason, "call shed");
        } else if kind.is_timeout() {
            tracing::warn!(target: TARGET, parent: &self.span(), reason, phase, "call expired");
        }
    }
}

fn record_outcome(span: &Span, outcome: &Outcome) {
    span.record("http.response.status_code", outcome.status.map(|it| i64::from(it.as_u16())));
    if let Some(error) = ErrorType::of(outcome) {
        span.record("error.type", error.as_str()).record("otel.status_code", "ERROR");
    }
}

/// The span closes when the call drops this.
struct AttemptSpan(Span);

impl Guard for AttemptSpan {
    fn release(&self, attempt: &Call, outcome: &Outcome) {
        let peer = attempt.report().peer();
        let version = outcome.version.map(|version| match version {
            Version::HTTP_10 => "1.0",
            Version::HTTP_2 => "2",
            _ => "1.1",
        });
        self.0.record("network.peer.address", peer.map(|it| display(it.ip())));
        self.0.record("network.peer.port", peer.map(|it| i64::from(it.port())));
        record_outcome(self.0.record("network.protocol.version", version), outcome);
    }
}
