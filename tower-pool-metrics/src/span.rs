//! A call's `tracing` span. Without that feature it is nothing at all.

#[cfg(not(feature = "tracing"))]
pub(crate) use disabled::CallSpan;
#[cfg(feature = "tracing")]
pub(crate) use enabled::CallSpan;

#[cfg(feature = "tracing")]
mod enabled {
    use std::time::Duration;

    use tower_outbound_core::internal::Ending;
    use tower_outbound_core::{CallReport, Route};
    use tracing::Span;
    use tracing::field::Empty;

    #[derive(Clone, Debug)]
    pub(crate) struct CallSpan(Span);

    impl CallSpan {
        #[inline]
        pub(crate) fn new(route: &Route, method: &'static str) -> Self {
            Self(tracing::info_span!(
                target: "tower_pool_metrics",
                "http.client.request",
                otel.kind = "client",
                http.request.method = method,
                server.address = route.host().unwrap_or(route.as_str()),
                server.port = route.port(),
                http.response.status_code = Empty,
                http.request.resend_count = Empty,
                "error.type" = Empty,
            ))
        }

        #[inline]
        pub(crate) fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
            self.0.in_scope(work)
        }

        pub(crate) fn retry(&self, reason: &'static str, backoff: Duration) {
            tracing::info!(target: "tower_pool_metrics", parent: &self.0, reason, ?backoff, "retrying");
        }

        #[inline]
        pub(crate) fn finish(&self, ending: Ending, report: &CallReport) {
            let span = &self.0;
            if !span.is_disabled() {
                span.record(
                    "http.response.status_code",
                    report.status().map(|status| status.as_u16()),
                );
                span.record(
                    "http.request.resend_count",
                    Some(report.attempts() - 1).filter(|count| *count > 0),
                );
            }
            let Ending::Failed(kind) = ending else { return };
            span.record("error.type", kind.as_str());
            let (reason, phase) = (kind.as_str(), report.phase().as_str());
            if kind.is_rejection() {
                tracing::warn!(target: "tower_pool_metrics", parent: span, reason, "call shed");
            } else if kind.is_timeout() {
                tracing::warn!(target: "tower_pool_metrics", parent: span, reason, phase, "call expired");
            }
        }
    }
}

#[cfg(not(feature = "tracing"))]
mod disabled {
    use std::time::Duration;

    use tower_outbound_core::internal::Ending;
    use tower_outbound_core::{CallReport, Route};

    #[derive(Clone, Debug)]
    pub(crate) struct CallSpan;

    impl CallSpan {
        pub(crate) fn new(_: &Route, _: &'static str) -> Self {
            Self
        }

        #[inline]
        pub(crate) fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
            work()
        }

        pub(crate) fn retry(&self, _: &'static str, _: Duration) {}

        pub(crate) fn finish(&self, _: Ending, _: &CallReport) {}
    }
}
