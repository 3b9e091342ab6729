//! Turns events into measurements, under a bounded set of labels.

#[cfg(feature = "metrics")]
mod facade;
mod instruments;
#[cfg(feature = "opentelemetry")]
mod otel;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use http::{Method, StatusCode};
use tower_outbound_connect::Protocol;
use tower_outbound_connect::internal::{SocketEvent, SocketStatus};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Figure, Outcome};
use tower_outbound_core::{CallReport, Phase, Route, StopReason};

#[cfg(feature = "metrics")]
pub(crate) use facade::Facade;
pub use instruments::histogram_buckets;
use instruments::{DEFINITIONS, Instrument};
#[cfg(feature = "opentelemetry")]
pub(crate) use otel::Otel;

use crate::labels::{ErrorType, address_of};

/// The name under which routes beyond a cap are summed.
pub(crate) const OTHER: &str = "_OTHER";

#[derive(Clone, Debug)]
#[cfg_attr(
    not(any(feature = "metrics", feature = "opentelemetry")),
    allow(dead_code, reason = "read by the exporters")
)]
pub(crate) enum Value {
    Text(String),
    Number(u16),
}

/// Adds to a counter or gauge, or records in a histogram.
pub(crate) type Series = Box<dyn Fn(f64) + Send + Sync>;

/// An exporter.
pub(crate) trait Sink: fmt::Debug + Send + Sync {
    fn series(&self, instrument: Instrument, labels: &[(&'static str, Value)]) -> Series;
}

/// A label beside those of the route. All have a fixed set of values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Label {
    None,
    Method(MethodLabel),
    Status(StatusCode),
    Error(ErrorType),
    ReplicaState(&'static str),
    State(&'static str),
    Protocol(Protocol),
    Phase(Phase),
    Reason(&'static str),
    Outcome(&'static str),
    Figure(&'static str),
}

impl Label {
    fn pair(self) -> Option<(&'static str, Value)> {
        let (name, text) = match self {
            Self::None => return None,
            Self::Status(status) => {
                return Some(("http.response.status_code", Value::Number(status.as_u16())));
            }
            Self::Error(error) => return Some(("error.type", Value::Text(error.as_str().into()))),
            Self::Method(method) => ("http.request.method", method.as_str()),
            Self::ReplicaState(state) => ("state", state),
            Self::State(state) => ("http.connection.state", state),
            Self::Protocol(Protocol::Http2) => ("network.protocol.version", "2"),
            Self::Protocol(_) => ("network.protocol.version", "1.1"),
            Self::Phase(phase) => ("phase", phase.as_str()),
            Self::Reason(reason) => ("reason", reason),
            Self::Outcome(outcome) => ("outcome", outcome),
            Self::Figure(name) => ("figure", name),
        };
        Some((name, Value::Text(text.into())))
    }
}

const METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "DELETE", "HEAD", "PATCH", "OPTIONS", "CONNECT", "TRACE", "QUERY"];

/// A known method, or any other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MethodLabel(pub(crate) u8);

impl MethodLabel {
    #[inline]
    pub(crate) fn of(method: &Method) -> Self {
        let method = method.as_str();
        Self(METHODS.iter().position(|known| *known == method).unwrap_or(METHODS.len()) as u8)
    }

    #[inline]
    pub(crate) fn as_str(self) -> &'static str {
        METHODS.get(usize::from(self.0)).unwrap_or(&OTHER)
    }
}

pub(crate) struct Exporter {
    sinks: Arc<[Arc<dyn Sink>]>,
    max_routes: usize,
    /// Never shrinks: an exported series cannot be taken back.
    routes: Mutex<HashMap<Route, Arc<RouteSeries>>>,
}

impl Exporter {
    pub(crate) fn new(sinks: Vec<Arc<dyn Sink>>, max_routes: usize) -> Self {
        Self { sinks: sinks.into(), max_routes, routes: Mutex::default() }
    }

    /// The first route asked for is `_OTHER`, which does not count against the cap.
    pub(crate) fn series_of(&self, route: &Route) -> Option<Arc<RouteSeries>> {
        self.sinks.first()?;
        let mut routes = self.routes.lock();
        let has_label = routes.contains_key(route) || routes.len() <= self.max_routes;
        let route = if has_label { route.clone() } else { Route::named(OTHER) };
        let series = routes.entry(route).or_insert_with_key(|route| {
            Arc::new(RouteSeries {
                route: route.clone(),
                sinks: self.sinks.clone(),
                plain: Default::default(),
                labelled: Mutex::default(),
            })
        });
        Some(series.clone())
    }
}

type SeriesKey = (Instrument, [Label; 3]);

/// The series under one route label.
pub(crate) struct RouteSeries {
    route: Route,
    sinks: Arc<[Arc<dyn Sink>]>,
    /// For each instrument, the series with no other label. Most measurements go to these.
    plain: [OnceLock<Vec<Series>>; DEFINITIONS.len()],
    labelled: Mutex<HashMap<SeriesKey, Vec<Series>>>,
}

impl RouteSeries {
    fn measure<const N: usize>(&self, instrument: Instrument, labels: [Label; N], value: f64) {
        let key = (
            instrument,
            std::array::from_fn(|index| labels.get(index).copied().unwrap_or(Label::None)),
        );
        let measure = |bound: &[Series]| bound.iter().for_each(|series| series(value));
        if N == 0 {
            measure(self.plain[instrument as usize].get_or_init(|| self.bind(key)));
        } else {
            measure(self.labelled.lock().entry(key).or_insert_with(|| self.bind(key)));
        }
    }

    #[cold]
    fn bind(&self, (instrument, labels): SeriesKey) -> Vec<Series> {
        let address = Value::Text(address_of(&self.route).into());
        let mut pairs = match instrument {
            Instrument::DnsDuration => vec![("dns.question.name", address)],
            _ => [("server.address", address)]
                .into_iter()
                .chain(self.route.port().map(|port| ("server.port", Value::Number(port))))
                .collect(),
        };
        pairs.extend(labels.into_iter().filter_map(Label::pair));
        self.sinks.iter().map(|sink| sink.series(instrument, &pairs)).collect()
    }

    pub(crate) fn call_began(&self) {
        self.measure(Instrument::ActiveRequests, [], 1.0);
    }

    pub(crate) fn waiting_changed(&self, by: i64) {
        self.measure(Instrument::QueuedRequests, [], by as f64);
    }

    pub(crate) fn retried(&self, reason: &'static str) {
        self.measure(Instrument::Retries, [Label::Reason(reason)], 1.0);
    }

    pub(crate) fn looked_up(&self, time: Duration, failed: bool) {
        let error =
            if failed { Label::Error(ErrorType::Named("lookup_failed")) } else { Label::None };
        self.measure(Instrument::DnsDuration, [error], time.as_secs_f64());
    }

    pub(crate) fn call_ended(
        &self,
        method: MethodLabel,
        outcome: &Outcome,
        report: &CallReport,
        is_limited: bool,
    ) {
        let ending = outcome.ending;
        self.measure(Instrument::ActiveRequests, [], -1.0);
        let error = ErrorType::of(outcome).map_or(Label::None, Label::Error);
        let labels =
            [Label::Method(method), report.status().map_or(Label::None, Label::Status), error];
        self.measure(
            Instrument::RequestDuration,
            labels,
            report.total().unwrap_or_default().as_secs_f64(),
        );
        if let Some(time) = report.spent(Phase::Queue).or(is_limited.then_some(Duration::ZERO)) {
            self.measure(Instrument::TimeInQueue, [], time.as_secs_f64());
        }
        if ending.is_timeout() {
            self.measure(Instrument::Expiries, [Label::Phase(report.phase())], 1.0);
        }
        if let Some(stop) = report.stop_reason().filter(|stop| *stop != StopReason::Final) {
            self.measure(Instrument::RefusedRetries, [Label::Reason(stop.as_str())], 1.0);
        }
    }

    pub(crate) fn figure_changed(&self, name: &'static str, by: f64) {
        match name {
            Figure::LIMIT => self.measure(Instrument::Limit, [], by),
            name => self.measure(Instrument::LayerFigure, [Label::Figure(name)], by),
        }
    }

    pub(crate) fn replicas_changed(&self, state: &'static str, by: f64) {
        self.measure(Instrument::Replicas, [Label::ReplicaState(state)], by);
    }

    pub(crate) fn socket_event(&self, event: SocketEvent) {
        match event {
            SocketEvent::Moved { from, to } => {
                for ((status, protocol), change) in [(from, -1.0), (to, 1.0)] {
                    let state = match status {
                        SocketStatus::Active => Label::State("active"),
                        SocketStatus::Idle => Label::State("idle"),
                        SocketStatus::Untracked => Label::None,
                        _ => continue,
                    };
                    self.measure(
                        Instrument::OpenConnections,
                        [state, Label::Protocol(protocol)],
                        change,
                    );
                }
            }
            SocketEvent::Opened { .. } => {
                self.measure(Instrument::Dials, [Label::Outcome("ok")], 1.0)
            }
            SocketEvent::Resolved { .. } => {}
            SocketEvent::DialFailed => {
                self.measure(Instrument::Dials, [Label::Outcome("error")], 1.0)
            }
            SocketEvent::Closed { reason, lifetime } => {
                self.measure(
                    Instrument::ConnectionDuration,
                    [Label::Reason(reason.as_str())],
                    lifetime.as_secs_f64(),
                );
            }
        }
    }
}
