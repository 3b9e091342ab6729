//! A call's `tracing` span. Without that feature it is nothing at all.

#[cfg(not(feature = "tracing"))]
pub(crate) use disabled::CallSpan;
#[cfg(feature = "tracing")]
pub(crate) use enabled::CallSpan;

#[cfg(feature = "tracing")]
mod enabled {
    use std::sync::Arc;

    use tower_outbound_core::internal::{CallEvent, CallObserver, Ending, Found, Moment, Site};
    use tower_outbound_core::{CallReport, Route};
    use tracing::Span;
    use tracing::field::Empty;
    use tracing::span::Entered;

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

        /// What the call must hold in order to report to `stats`.
        #[inline]
        pub(crate) fn observer(
            &self,
            stats: Found<'_, RouteStats>,
            site: &Site,
        ) -> Option<Arc<dyn CallObserver>> {
            let own = stats.into_own();
            if self.0.is_none() {
                return Some(own?);
            }
            let stats = own.or_else(|| site.shared_observer()).expect("found in the site");
            Some(Arc::new(Traced { stats, span: Self(self.0.clone()) }))
        }

        /// For a call that has none. Its events may be wanted all the same.
        #[inline]
        pub(crate) fn none() -> Self {
            Self(Span::none())
        }

        pub(crate) fn event(&self, event: CallEvent) {
            if let CallEvent::Retry { reason, backoff } = event {
                tracing::info!(target: TARGET, parent: &self.0, reason, ?backoff, "retrying");
            }
        }

        #[inline]
        pub(crate) fn finish(&self, ending: Ending, report: &CallReport) {
            let span = &self.0;
            if !span.is_none() {
                span.record("http.response.status_code", report.status().map(|it| it.as_u16()));
                let resends = Some(report.attempts() - 1).filter(|count| *count > 0);
                span.record("http.request.resend_count", resends);
            }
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

    struct Traced {
        stats: Arc<RouteStats>,
        span: CallSpan,
    }

    impl CallObserver for Traced {
        fn route(&self) -> &Route {
            self.stats.route()
        }

        fn address(&self) -> usize {
            self.stats.address()
        }

        fn event(&self, event: CallEvent) {
            self.stats.count_event(event);
            self.span.event(event);
        }

        fn finished(
            &self,
            note: u8,
            ending: Ending,
            report: &CallReport,
            began: Moment,
            now: Moment,
        ) {
            self.stats.count_finished(note, ending, report, began, now);
            self.span.finish(ending, report);
        }
    }
}

#[cfg(not(feature = "tracing"))]
mod disabled {
    use std::sync::Arc;

    use tower_outbound_core::internal::{CallEvent, CallObserver, Ending, Found, Site};
    use tower_outbound_core::{CallReport, Route};

    use crate::route::RouteStats;

    #[derive(Debug)]
    pub(crate) struct CallSpan;

    impl CallSpan {
        pub(crate) fn new(_: &Route, _: &'static str) -> Self {
            Self
        }

        pub(crate) fn none() -> Self {
            Self
        }

        pub(crate) fn enter(&self) -> impl Sized {}

        pub(crate) fn event(&self, _: CallEvent) {}

        pub(crate) fn finish(&self, _: Ending, _: &CallReport) {}

        #[inline]
        pub(crate) fn observer(
            &self,
            stats: Found<'_, RouteStats>,
            _: &Site,
        ) -> Option<Arc<dyn CallObserver>> {
            Some(stats.into_own()?)
        }
    }
}
