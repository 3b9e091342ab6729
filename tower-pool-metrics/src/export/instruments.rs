//! Every exported instrument, defined once for all exporters.

const REQUEST_BUCKETS: &[f64] =
    &[0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];
const CONNECTION_BUCKETS: &[f64] =
    &[0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Counter,
    /// Moved by differences, so that routes that share a label add up.
    Gauge,
    /// Of seconds.
    Histogram(&'static [f64]),
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    not(all(feature = "metrics", feature = "opentelemetry")),
    allow(dead_code, reason = "read by the exporters")
)]
pub(crate) struct Definition {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) unit: &'static str,
    pub(crate) description: &'static str,
}

macro_rules! instruments {
    ($($id:ident: $name:literal, $kind:expr, $unit:literal, $description:literal;)*) => {
        /// An index into [`DEFINITIONS`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Instrument { $($id),* }

        pub(crate) const DEFINITIONS: &[Definition] =
            &[$(Definition { name: $name, kind: $kind, unit: $unit, description: $description }),*];
    };
}

use Kind::{Counter, Gauge, Histogram};

instruments! {
    RequestDuration: "http.client.request.duration", Histogram(REQUEST_BUCKETS), "s", "Duration of calls, body and retries included";
    TimeInQueue: "http.client.request.time_in_queue", Histogram(REQUEST_BUCKETS), "s", "Time that calls waited for a slot or socket";
    ActiveRequests: "http.client.active_requests", Gauge, "{request}", "Calls that have begun and not ended";
    QueuedRequests: "http.client.queued_requests", Gauge, "{request}", "Calls that wait for a slot or socket";
    Limit: "http.client.concurrency_limit", Gauge, "{request}", "Calls allowed at once";
    LayerFigure: "http.client.layer_figure", Gauge, "1", "What a layer notes of its own state, by name";
    Replicas: "http.client.replicas", Gauge, "{replica}", "Addresses of a route, by state";
    Expiries: "http.client.expiries", Counter, "{request}", "Calls that ran out of time, by phase";
    Retries: "http.client.retries", Counter, "{attempt}", "Further attempts, by cause";
    RefusedRetries: "http.client.refused_retries", Counter, "{request}", "Failed calls that were not retried, by reason";
    OpenConnections: "http.client.open_connections", Gauge, "{connection}", "Open connections, by state";
    ConnectionDuration: "http.client.connection.duration", Histogram(CONNECTION_BUCKETS), "s", "Lifetime of connections, by why they closed";
    Dials: "http.client.dials", Counter, "{connection}", "Dials, by outcome";
    DnsDuration: "dns.lookup.duration", Histogram(REQUEST_BUCKETS), "s", "Duration of DNS lookups";
}

/// The name and bucket bounds, in seconds, of each exported histogram.
///
/// The `metrics` facade leaves buckets to the recorder, so pass these to it.
pub fn histogram_buckets() -> impl Iterator<Item = (&'static str, &'static [f64])> {
    DEFINITIONS.iter().filter_map(|definition| match definition.kind {
        Histogram(buckets) => Some((definition.name, buckets)),
        Counter | Gauge => None,
    })
}
