//! The figures of all routes, within a bound.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::Request;
use tower_outbound_connect::internal::{Admission, Dial, DialHook, ReplicaSource};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Call, Moment, RouteBy, RouteTable};
use tower_outbound_core::{RequestBody, Route};

use crate::export::{Exporter, OTHER, Sink};
use crate::observer::Observer;
use crate::route::{Overflow, RouteStats};
use crate::span::Tracing;
use crate::view::View;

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
    pub(crate) tracing: Tracing,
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
            tracing: Tracing::default(),
            sinks: Vec::new(),
        }
    }
}

pub(crate) struct Registry {
    pub(crate) config: Config,
    table: RouteTable<RouteStats>,
    overflow: Arc<Overflow>,
    exporter: Exporter,
    last_sweep: Mutex<Option<Moment>>,
    /// Snapshots under way. While there is one, no route moves into `_OTHER` and is counted twice.
    readers: AtomicUsize,
    has_connector: AtomicBool,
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
            overflow: Arc::new(Overflow {
                other,
                routes: AtomicUsize::new(0),
                needs_room: AtomicBool::new(false),
            }),
            exporter,
            last_sweep: Mutex::default(),
            readers: AtomicUsize::new(0),
            has_connector: AtomicBool::new(false),
            config,
        }
    }

    pub(crate) fn expect_sockets(&self) {
        self.has_connector.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn has_connector(&self) -> bool {
        self.has_connector.load(Relaxed)
    }

    #[inline]
    pub(crate) fn stats_of(&self, call: &Call, request: &Request<RequestBody>) -> Arc<RouteStats> {
        match self.config.route_by.custom(request) {
            Some(route) => self.stats(&route),
            None => self.stats(&call.route(request.uri())),
        }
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
        if last_sweep.is_some_and(|at| now < at + SWEEP_INTERVAL) || self.readers.load(Relaxed) > 0
        {
            return false;
        }
        *last_sweep = Some(now);
        self.overflow.needs_room.store(true, Relaxed);
        self.table.sweep();
        self.overflow.needs_room.store(false, Relaxed);
        true
    }

    /// Every route that has seen traffic, by name, with `_OTHER` last.
    pub(crate) fn views(&self) -> Vec<View> {
        let no_sweep = self.last_sweep.lock();
        self.readers.fetch_add(1, Relaxed);
        drop(no_sweep);
        let (now, sockets) = (Moment::now(), self.has_connector());
        let view = |stats: &Arc<RouteStats>| stats.view(now, sockets);
        let mut views: Vec<_> = self.table.states().iter().map(view).collect();
        views.sort_by(|a, b| a.route.as_str().cmp(b.route.as_str()));
        views.extend(Some(view(&self.overflow.other)).filter(View::has_seen_traffic));
        self.readers.fetch_sub(1, Relaxed);
        views
    }
}

impl DialHook for Registry {
    fn admit(self: Arc<Self>, dial: &Arc<Dial>) -> Option<Admission> {
        let origin = dial.origin().filter(|_| self.config.route_by.is_set());
        let of_call =
            origin.and_then(|it| Some(it.guard::<Observer>(|_| true)?.stats.route().clone()));
        dial.socket().observe(self.stats(of_call.as_ref().unwrap_or(dial.route())));
        None
    }

    fn resolved(&self, route: &Route, time: Duration, failed: bool) {
        self.stats(route).count_lookup(time, failed);
    }

    fn found_replicas(&self, route: &Route, source: Weak<dyn ReplicaSource>) {
        self.own_stats(route).into_iter().for_each(|stats| stats.show_replicas(source.clone()));
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("routes", &self.overflow.routes).finish_non_exhaustive()
    }
}
