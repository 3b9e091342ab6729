//! A call's `tracing` span. Without that feature it is nothing at all.

#[cfg(not(feature = "tracing"))]
pub(crate) use disabled::CallSpan;
#[cfg(feature = "tracing")]
pub(crate) use enabled::CallSpan;

#[cfg(feature = "tracing")]
mod enabled {
    use std::time::Duration;

    use tower_outbound_core::kit::{Ending, Outcome};
    use tower_outbound_core::{CallReport, Route};
    use tracing::Span;
    use tracing::field::Empty;
    use tracing::span::Entered;

    const TARGET: &str = "tower_pool_metrics";

    #[derive(Clone, Debug)]
    #[allow(unreachable_pub, reason = "it is the state of a public policy")]
    pub struct CallSpan(Span);

    impl CallSpan {
        #[inline]
        pub(crate) fn new(route: &Route, method: &'static str) -> Self {
            Self(tracing::info_span!(
                target: TARGET,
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
        pub(crate) fn enter(&self) -> Entered<'_> {
            self.0.enter()
        }

        pub(crate) fn retry(&self, reason: &'static str, backoff: Duration) {
            tracing::info!(target: TARGET, parent: &self.0, reason, ?backoff, "retrying");
        }

        #[inline]
        pub(crate) fn finish(&self, outcome: &Outcome, report: &CallReport) {
            let span = &self.0;
            if !span.is_none() {
                span.record("http.response.status_code", report.status().map(|it| it.as_u16()));
                let resends = Some(report.attempts() - 1).filter(|count| *count > 0);
                span.record("http.request.resend_count", resends);
            }
            let Ending::Failed(kind) = outcome.ending else { return };
            span.record("error.type", kind.as_str());
            let (reason, phase) = (kind.as_str(), report.phase().as_str());
            if kind.is_rejection() {
                tracing::warn!(target: TARGET, parent: span, reason, "call shed");
            } else if kind.is_timeout() {
                tracing::warn!(target: TARGET, parent: span, reason, phase, "call expired");
            }
        }
    }
}

#[cfg(not(feature = "tracing"))]
mod disabled {
    use std::time::Duration;

    use tower_outbound_core::kit::Outcome;
    use tower_outbound_core::{CallReport, Route};

    #[derive(Clone, Debug)]
    #[allow(unreachable_pub, reason = "it is the state of a public policy")]
    pub struct CallSpan;

    impl CallSpan {
        pub(crate) fn new(_: &Route, _: &'static str) -> Self {
            Self
        }

        pub(crate) fn enter(&self) -> impl Sized {}

        pub(crate) fn retry(&self, _: &'static str, _: Duration) {}

        pub(crate) fn finish(&self, _: &Outcome, _: &CallReport) {}
    }
}
