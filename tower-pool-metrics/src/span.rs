//! A call's `tracing` span. Without that feature it is nothing at all.

#[cfg(not(feature = "tracing"))]
pub(crate) use disabled::CallSpan;
#[cfg(feature = "tracing")]
pub(crate) use enabled::CallSpan;

#[cfg(feature = "tracing")]
mod enabled {
    use std::sync::Arc;

    use tower_outbound_core::internal::{CallEvent, CallObserver, Ending, Found, Moment};
    use tower_outbound_core::{CallReport, Route};
    use tracing::field::Empty;
    use tracing::span::Entered;
    use tracing::{Level, Span};

    use crate::route::RouteStats;

    const TARGET: &str = "tower_pool_metrics";

    #[derive(Debug)]
    pub(crate) struct CallSpan(Span);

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

        /// What the call must hold in order to report to `stats`, which `find` gives too.
        #[inline]
        pub(crate) fn observer(
            &self,
            stats: Found<'_, RouteStats>,
            find: impl FnOnce() -> Arc<RouteStats>,
        ) -> Option<Arc<dyn CallObserver>> {
            let own = stats.into_own();
            // Warnings may be wanted where spans are not.
            let is_heard = tracing::event_enabled!(target: TARGET, Level::WARN);
            if self.0.is_none() && !is_heard {
                return Some(own?);
            }
            Some(Arc::new(Traced { stats: own.unwrap_or_else(find), span: self.0.clone() }))
        }
    }

    struct Traced {
        stats: Arc<RouteStats>,
        span: Span,
    }

    impl CallObserver for Traced {
        fn route(&self) -> &Route {
            self.stats.route()
        }

        fn address(&self) -> usize {
            self.stats.address()
        }

        fn event(&self, event: CallEvent) {
            self.stats.event(event);
            if let CallEvent::Retry { reason, backoff } = event {
                tracing::info!(target: TARGET, parent: &self.span, reason, ?backoff, "retrying");
            }
        }

        fn finished(
            &self,
            note: u8,
            ending: Ending,
            report: &CallReport,
            began: Moment,
            now: Moment,
        ) {
            self.stats.finished(note, ending, report, began, now);
            let span = &self.span;
            span.record("http.response.status_code", report.status().map(|it| it.as_u16()));
            span.record(
                "http.request.resend_count",
                Some(report.attempts() - 1).filter(|it| *it > 0),
            );
            let Ending::Failed(kind) = ending else { return };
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
    use std::sync::Arc;

    use tower_outbound_core::Route;
    use tower_outbound_core::internal::{CallObserver, Found};

    use crate::route::RouteStats;

    #[derive(Debug)]
    pub(crate) struct CallSpan;

    impl CallSpan {
        pub(crate) fn new(_: &Route, _: &'static str) -> Self {
            Self
        }

        pub(crate) fn enter(&self) -> impl Sized {}

        #[inline]
        pub(crate) fn observer(
            &self,
            stats: Found<'_, RouteStats>,
            _: impl FnOnce() -> Arc<RouteStats>,
        ) -> Option<Arc<dyn CallObserver>> {
            Some(stats.into_own()?)
        }
    }
}
