//! The figures as users get them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tower_outbound_connect::Protocol;
use tower_outbound_connect::internal::{ReplicaFigures, SocketStatus};
use tower_outbound_core::IntoRoute;

use crate::tally::Latency;
use crate::view::{SocketGauges, View};

/// The figures of every route at one moment. Prints as a table.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// Sorted by name, with `_OTHER` last if any route is summed there.
    pub routes: Vec<RouteSnapshot>,
    /// The sum of `routes`.
    pub total: RouteSnapshot,
}

/// The figures of one route. One that the layers in use cannot know is `None`.
///
/// Counts run from the start. `peak_demand` and `latency` cover the recent
/// [window](crate::PoolMetrics::window).
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RouteSnapshot {
    /// The route's name.
    pub route: String,
    /// Calls that have begun, have not ended, and are not waiting.
    pub in_flight: u64,
    /// Calls waiting for a slot, a socket or their turn. Needs a layer that makes calls wait.
    pub waiting: Option<u64>,
    /// Responses that hold a slot or socket while nobody is reading them.
    pub unread: u64,
    /// The limit that the latest calls met, over all lanes. Needs the limit layer.
    pub limit: Option<u64>,
    /// What each layer has noted of its own state, as the latest calls met it. `limit` is one.
    pub figures: BTreeMap<&'static str, f64>,
    /// The most calls that were waiting or in flight at once.
    pub peak_demand: u64,
    /// Calls that have ended, in any way.
    pub calls: u64,
    /// Calls that were dropped before their response arrived.
    pub cancelled: u64,
    /// Failed calls, by [`ErrorKind`](crate::ErrorKind), or by a gRPC code that is not the caller's
    /// own mistake, such as `UNAVAILABLE`.
    pub errors: BTreeMap<&'static str, u64>,
    /// Calls that the upstream failed: with a 5xx or its gRPC equivalent, a lost connection or a
    /// timeout. A 404 is not among them, nor is a call that never got past our own queues.
    pub upstream_failures: u64,
    /// Calls that ended in 429 or `RESOURCE_EXHAUSTED`.
    pub throttled: u64,
    /// The errors with which a layer turned calls away. Needs such a layer.
    pub rejections: Option<BTreeMap<&'static str, u64>>,
    /// The errors that were timeouts, by the [`Phase`](crate::Phase) in which time ran out.
    pub expiries: BTreeMap<&'static str, u64>,
    /// Further attempts, by cause. Needs the retry layer.
    pub retries: Option<BTreeMap<&'static str, u64>>,
    /// Calls that failed and were not retried, by [`StopReason`](crate::StopReason). Needs the
    /// retry layer.
    pub refused_retries: Option<BTreeMap<&'static str, u64>>,
    /// Calls known to have had a pooled connection. Needs our pool or hyper-util's client.
    pub reused: Option<u64>,
    /// Needs the connector layer.
    pub sockets: Option<Sockets>,
    /// Each address of the route. Needs our pool, with the connector layer.
    pub replicas: Vec<Replica>,
    /// Whether our pool fails calls at once, because no dial has succeeded for a while.
    pub unreachable: bool,
    /// For `total`, for each [`Phase`](crate::Phase) that calls were in, and for whole dials as `dial`.
    pub latency: BTreeMap<&'static str, Percentiles>,
}

/// One address of a route. Counts are of attempts, since the address was found.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Replica {
    /// Where it is.
    pub address: SocketAddr,
    /// `healthy`, `ejected`, `trial`, `unreachable`, `leaving`, or `fallback` if its address
    /// family is not the one in use.
    pub state: &'static str,
    /// Attempts that wait for its answer.
    pub in_flight: u64,
    /// Attempts that have ended.
    pub calls: u64,
    /// Those that it failed.
    pub failures: u64,
    /// Its recent time to the response head. Zero until it has answered.
    #[cfg_attr(feature = "serde", serde(serialize_with = "seconds"))]
    pub latency: Duration,
}

/// The sockets of a route.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Sockets {
    /// In DNS, TCP or TLS.
    pub dialling: u64,
    /// Open, of either protocol. Upgraded ones are not included.
    pub all: SocketCount,
    /// Open and speaking HTTP/1.1.
    pub http1: SocketCount,
    /// Open and speaking HTTP/2.
    pub http2: SocketCount,
    /// Handed to the user by an upgrade or a tunnel.
    pub upgraded: u64,
    /// Outside the cap, since they take no more calls and carry only streams that hold no slot.
    pub detached: u64,
    /// Dials that have ended, failed ones included.
    pub dials: u64,
    /// Dials that failed or hit their cap.
    pub dial_failures: u64,
    /// Closed sockets, by reason: `peer`, `pool`, `idle`, `max_age`, `evicted`, `abandoned`,
    /// `silent`, `stale` or `failing`.
    pub closes: BTreeMap<&'static str, u64>,
}

/// Open sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct SocketCount {
    /// All of them.
    pub open: u64,
    /// In use by a call. Needs a request layer.
    pub active: Option<u64>,
    /// Not in use. Needs a request layer.
    pub idle: Option<u64>,
}

/// A distribution of recent durations, to within about 3%. They serialise as seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Percentiles {
    /// How many there were.
    pub count: u64,
    /// The median.
    #[cfg_attr(feature = "serde", serde(serialize_with = "seconds"))]
    pub p50: Duration,
    /// The 90th percentile.
    #[cfg_attr(feature = "serde", serde(serialize_with = "seconds"))]
    pub p90: Duration,
    /// The 99th percentile.
    #[cfg_attr(feature = "serde", serde(serialize_with = "seconds"))]
    pub p99: Duration,
}

#[cfg(feature = "serde")]
fn seconds<S: serde::Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}

impl Snapshot {
    pub(crate) fn of(views: Vec<View>) -> Self {
        let total = RouteSnapshot::of(View::sum(&views));
        Self { routes: views.into_iter().map(RouteSnapshot::of).collect(), total }
    }

    /// The figures of `route`, if it has its own.
    pub fn route(&self, route: impl IntoRoute) -> Option<&RouteSnapshot> {
        let route = route.into_route().ok()?;
        self.routes.iter().find(|figures| figures.route == route.as_str())
    }
}

impl RouteSnapshot {
    fn of(view: View) -> Self {
        let limit = view.limit();
        let View { route, counts, recent, live, waiting, sockets, unread_for, .. } = view;
        let phases = recent.phases().map(|(phase, latency)| (phase.as_str(), latency));
        let latencies = phases.chain([("total", &recent.total), ("dial", &recent.dial_times)]);
        let (limited, retrying) =
            (limit.is_some() || waiting > 0, counts.retriable > 0 || !counts.retries.is_empty());
        Self {
            route: route.to_string(),
            in_flight: live.saturating_sub(waiting),
            waiting: limited.then_some(waiting),
            unread: unread_for.len() as u64,
            limit,
            figures: view.figures.sums(),
            replicas: view.replicas.into_iter().map(Replica::of).collect(),
            unreachable: view.is_unreachable,
            peak_demand: recent.peak_demand,
            calls: counts.calls,
            cancelled: counts.cancelled,
            errors: counts.errors,
            upstream_failures: counts.upstream_failures,
            throttled: counts.throttled,
            rejections: (limited || !counts.rejections.is_empty()).then_some(counts.rejections),
            expiries: counts.expiries,
            retries: retrying.then_some(counts.retries),
            refused_retries: retrying.then_some(counts.refused_retries),
            reused: (counts.reused + counts.fresh > 0).then_some(counts.reused),
            sockets: sockets.map(|gauges| Sockets {
                dialling: gauges.of_any_protocol(SocketStatus::Dialling),
                all: SocketCount::of(&gauges, &[Protocol::Http1, Protocol::Http2]),
                http1: SocketCount::of(&gauges, &[Protocol::Http1]),
                http2: SocketCount::of(&gauges, &[Protocol::Http2]),
                upgraded: gauges.of_any_protocol(SocketStatus::Upgraded),
                detached: gauges.of_any_protocol(SocketStatus::Detached),
                dials: counts.dials,
                dial_failures: counts.dial_failures,
                closes: counts.closes,
            }),
            latency: latencies
                .filter_map(|(name, latency)| Some((name, Percentiles::of(latency)?)))
                .collect(),
        }
    }
}

impl Replica {
    fn of(figures: ReplicaFigures) -> Self {
        let ReplicaFigures { address, state, in_flight, calls, failures, latency } = figures;
        Self { address, state, in_flight, calls, failures, latency: latency.unwrap_or_default() }
    }
}

impl SocketCount {
    fn of(gauges: &SocketGauges, protocols: &[Protocol]) -> Self {
        let count = |status| protocols.iter().map(|protocol| gauges.get(status, *protocol)).sum();
        let [active, idle, unknown]: [u64; 3] =
            [SocketStatus::Active, SocketStatus::Idle, SocketStatus::Untracked].map(count);
        Self {
            open: active + idle + unknown,
            active: (unknown == 0).then_some(active),
            idle: (unknown == 0).then_some(idle),
        }
    }
}

impl Percentiles {
    fn of(latency: &Latency) -> Option<Self> {
        let count = latency.count();
        let [p50, p90, p99] =
            (count > 0).then(|| [0.5, 0.9, 0.99].map(|it| latency.quantile(it)))?;
        Some(Self { count, p50, p90, p99 })
    }
}
