//! The figures of all routes, within a bound.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{fmt, ptr};

use foldhash::HashMap;
use http::Request;
use tower_outbound_core::internal::{
    Admission, Call, CallObserver, Dial, DialHook, Found, Moment, Mutex, RouteBy, RouteTable, Sites,
};
use tower_outbound_core::{RequestBody, Route};

use crate::export::{Exporter, MethodLabel, Sink};
use crate::route::RouteStats;
use crate::span::CallSpan;
use crate::view::View;

/// The name under which routes beyond a cap are summed.
pub(crate) const OTHER: &str = "_OTHER";

/// A full table looks for idle routes to forget at most this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) window: Duration,
    pub(crate) max_routes: usize,
    pub(crate) max_labelled_routes: usize,
    pub(crate) slow_threshold: Duration,
    pub(crate) expect_http2: Vec<Route>,
    pub(crate) route_by: RouteBy,
    pub(crate) sinks: Vec<Arc<dyn Sink>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            window: Duration::from_secs(60),
            max_routes: 1000,
            max_labelled_routes: 100,
            slow_threshold: Duration::from_secs(1),
            expect_http2: Vec::new(),
            route_by: RouteBy::default(),
            sinks: Vec::new(),
        }
    }
}

pub(crate) struct Registry {
    config: Config,
    table: RouteTable<RouteStats>,
    pub(crate) sites: Sites,
    overflow: Arc<Overflow>,
    exporter: Exporter,
    last_sweep: Mutex<Option<Moment>>,
    has_connector: AtomicBool,
}

/// What a route needs in order to be forgotten without its counts being lost.
pub(crate) struct Overflow {
    pub(crate) other: Arc<RouteStats>,
    pub(crate) routes: AtomicUsize,
    /// Only then is forgetting a route worth the loss of its own counters.
    pub(crate) needs_room: AtomicBool,
}

impl Registry {
    pub(crate) fn new(config: Config) -> Self {
        let exporter = Exporter::new(config.sinks.clone(), config.max_labelled_routes);
        let other = Route::named(OTHER);
        let other = Arc::new(RouteStats::new(
            other.clone(),
            config.window,
            exporter.series_of(&other),
            None,
        ));
        Self {
            table: RouteTable::default(),
            sites: Sites::default(),
            overflow: Arc::new(Overflow {
                other,
                routes: AtomicUsize::new(0),
                needs_room: AtomicBool::new(false),
            }),
            exporter,
            last_sweep: Mutex::default(),
            has_connector: AtomicBool::new(false),
            config,
        }
    }

    pub(crate) fn expect_sockets(&self) {
        self.has_connector.store(true, Relaxed);
    }

    /// Follows the call of `request` until it ends.
    pub(crate) fn observe(&self, request: &mut Request<RequestBody>) -> CallSpan {
        let call = Call::of(request);
        if self.has_connector.load(Relaxed) {
            call.expect_sockets();
        }
        let find = || self.stats(call.route());
        let mut stats = match self.config.route_by.custom(request) {
            None => Found::new(call.site().observer(&self.table, find), find),
            Some(route) => Found::Own(self.stats(&route)),
        };
        if matches!(stats, Found::InSite(stats) if ptr::eq(stats, &*self.overflow.other))
            && self.make_room(call.started().unwrap_or_else(Moment::now))
        {
            stats = Found::Own(find());
        }
        let method = MethodLabel::of(request.method());
        let span = CallSpan::new(stats.route(), method.as_str());
        stats.call_began();
        let own = span.observer(stats, call.site());
        Call::of_mut(request).observe(own, method.0);
        span
    }

    fn stats(&self, route: &Route) -> Arc<RouteStats> {
        let after_sweep = || self.make_room(Moment::now()).then(|| self.own_stats(route))?;
        self.own_stats(route).or_else(after_sweep).unwrap_or_else(|| self.overflow.other.clone())
    }

    fn own_stats(&self, route: &Route) -> Option<Arc<RouteStats>> {
        let stats = self.table.get_or_try_insert(route, || {
            let add_one = |routes| (routes < self.config.max_routes).then_some(routes + 1);
            self.overflow.routes.fetch_update(Relaxed, Relaxed, add_one).map(|_| {
                let series = self.exporter.series_of(route);
                RouteStats::new(
                    route.clone(),
                    self.config.window,
                    series,
                    Some(self.overflow.clone()),
                )
            })
        });
        stats.ok()
    }

    /// Forgets idle routes, unless that was done lately. Says whether it did.
    fn make_room(&self, now: Moment) -> bool {
        let mut last_sweep = self.last_sweep.lock();
        if last_sweep.is_some_and(|at| now < at + SWEEP_INTERVAL) {
            return false;
        }
        *last_sweep = Some(now);
        self.sites.sweep();
        self.overflow.needs_room.store(true, Relaxed);
        self.table.sweep();
        self.overflow.needs_room.store(false, Relaxed);
        if self.overflow.routes.load(Relaxed) < self.config.max_routes {
            // So that the routes in `_OTHER` ask again.
            self.sites.clear();
        }
        true
    }

    /// Every route that has seen traffic, by name, with `_OTHER` last.
    pub(crate) fn views(&self) -> Vec<View> {
        // Held so that no route moves into `_OTHER` between the two readings.
        let _no_sweep = self.last_sweep.lock();
        let (now, sockets) = (Moment::now(), self.has_connector.load(Relaxed));
        let mut calls = HashMap::<_, Vec<_>>::default();
        for call in Call::listed() {
            calls.entry(call.observer_address()).or_default().push(call);
        }
        let view = |stats: &Arc<RouteStats>| {
            let calls = calls.get(&Some(stats.address())).map_or(&[][..], Vec::as_slice);
            stats.view(calls, now, sockets)
        };
        let mut views: Vec<_> = self.table.states().iter().map(view).collect();
        views.sort_by(|a, b| a.route.as_str().cmp(b.route.as_str()));
        views.extend(Some(view(&self.overflow.other)).filter(View::has_seen_traffic));
        views
    }
}

impl DialHook for Registry {
    fn admit(self: Arc<Self>, dial: &Arc<Dial>) -> Option<Admission> {
        let of_call =
            dial.call().filter(|_| self.config.route_by.is_set()).and_then(Call::observed_route);
        dial.socket().observe(self.stats(of_call.as_ref().unwrap_or(dial.route())));
        None
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("routes", &self.overflow.routes).finish_non_exhaustive()
    }
}
