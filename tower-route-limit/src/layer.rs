use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Request;
use tower_layer::Layer;
use tower_outbound_core::internal::{RouteBy, nonzero, or_panic};
use tower_outbound_core::{
    ConnectorLayer, HttpService, IntoRoute, InvalidSetting, RequestBody, Route,
};

use crate::config::{Config, QueueConfig, RouteConfig};
use crate::routes::Routes;
use crate::{Adaptive, Fairness, Lane, LimitHandle, RouteLimit};

/// Limits the calls in flight to each route, and with its connector layer the sockets too.
///
/// Clones, and all services made from them, share one set of limits. Each setting makes a new
/// set, so take [`connector_layer`](Self::connector_layer) and [`handle`](Self::handle) last.
///
/// # Panics
///
/// A setting that cannot work, such as a limit of zero, panics with a message that names it.
#[derive(Clone, Debug)]
#[must_use]
pub struct RouteLimitLayer {
    config: Config,
    routes: Arc<OnceLock<Arc<Routes>>>,
}

impl RouteLimitLayer {
    /// Allows each route `limit` calls at once, with a fair queue of 1,024.
    #[track_caller]
    pub fn new(limit: usize) -> Self {
        Self::from_config(Config::new(RouteConfig::new(or_panic(nonzero("limit", limit)))))
    }

    fn from_config(config: Config) -> Self {
        Self { config, routes: Arc::default() }
    }

    fn change(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        Self::from_config(self.config)
    }

    fn change_queue(self, change: impl FnOnce(&mut QueueConfig)) -> Self {
        self.change(|config| change(&mut config.routes.default.queue))
    }

    /// Replaces the limit given to [`new`](Self::new).
    #[track_caller]
    pub fn limit(self, limit: usize) -> Self {
        let limit = or_panic(nonzero("limit", limit));
        self.change_queue(|queue| queue.limit = limit)
    }

    /// Who gets a slot that comes free. The default is [`Fairness::Fair`].
    pub fn fairness(self, fairness: Fairness) -> Self {
        self.change_queue(|queue| queue.fairness = fairness)
    }

    /// How many calls may wait for each route. With 0, a full route fails calls at once.
    pub fn max_queue(self, waiters: usize) -> Self {
        self.change_queue(|queue| queue.max_queue = waiters)
    }

    /// How long a call may wait for a slot and a socket. By default only its deadline ends the wait.
    #[track_caller]
    pub fn queue_timeout(self, timeout: Duration) -> Self {
        let timeout = or_panic(nonzero("queue_timeout", timeout));
        self.change_queue(|queue| queue.queue_timeout = Some(timeout))
    }

    /// Whether a waiting call gives up once it could no longer finish by its deadline. On by default.
    pub fn shed(self, shed: bool) -> Self {
        self.change_queue(|queue| queue.shed = shed)
    }

    /// Frees the slot at the response head, for long streams. Sockets are still capped.
    pub fn release_at_head(self, release: bool) -> Self {
        self.change_queue(|queue| queue.release_at_head = release)
    }

    /// How much of an unread response is read into memory while calls wait for its slot.
    ///
    /// The default is 64 KiB. With 0, joining more calls than the limit before reading any of
    /// their responses deadlocks.
    pub fn read_ahead(self, bytes: u32) -> Self {
        self.change_queue(|queue| queue.read_ahead = bytes)
    }

    /// Lets each route's limit follow its upstream's capacity, starting from the fixed limit.
    pub fn adaptive(self, adaptive: Adaptive) -> Self {
        self.change_queue(|queue| queue.adaptive = Some(adaptive))
    }

    /// How long a socket may lie idle. The default is 50 s. A server's shorter
    /// `Keep-Alive: timeout` wins.
    #[track_caller]
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        let timeout = or_panic(nonzero("idle_timeout", timeout));
        self.change_queue(|queue| queue.idle_timeout = timeout)
    }

    /// Stops reusing a socket at 80% to 100% of this age, so that traffic follows DNS.
    #[track_caller]
    pub fn max_age(self, age: Duration) -> Self {
        let age = or_panic(nonzero("max_age", age));
        self.change_queue(|queue| queue.max_age = Some(age))
    }

    /// Adds a lane to each route. A request takes the first lane that matches it.
    #[track_caller]
    pub fn lane(self, lane: Lane) -> Self {
        or_panic(self.try_lane(lane))
    }

    #[doc(hidden)]
    pub fn try_lane(self, lane: Lane) -> Result<Self, InvalidSetting> {
        let lanes = &self.config.routes.default.lanes;
        if lanes.iter().any(|other| other.name == lane.name) {
            return Err(InvalidSetting::new("lanes", format!("`{}` is defined twice", lane.name)));
        } else if lanes.len() == usize::from(u8::MAX) {
            return Err(InvalidSetting::new("lanes", "a route has at most 255 lanes"));
        }
        Ok(self.change(|config| config.routes.default.lanes.push(lane)))
    }

    /// Gives one route settings of its own, starting from those made so far.
    ///
    /// ```
    /// # use tower_route_limit::RouteLimitLayer;
    /// let limit = RouteLimitLayer::new(100).route("https://legacy.test", |route| route.limit(4));
    /// ```
    #[track_caller]
    pub fn route(self, route: impl IntoRoute, configure: impl FnOnce(Self) -> Self) -> Self {
        let route = or_panic(route.into_route());
        let own = configure(Self::from_config(Config::new(self.config.routes.get(&route).clone())))
            .config;
        if own.total_calls.or(own.total_sockets).is_some() || own.route_by.is_set() {
            let problem = "`total_calls`, `total_sockets` and `route_by` apply to all routes";
            or_panic(Err(InvalidSetting::new("route", problem)))
        }
        let own = or_panic(own.routes.into_single());
        self.change(|config| drop(config.routes.overrides.insert(route, own)))
    }

    /// Takes each call's route from `function` in place of its URI.
    pub fn route_by(
        self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        self.change(|config| config.route_by = RouteBy::new(function))
    }

    /// Limits the calls to all routes together. When that is reached, routes take turns.
    #[track_caller]
    pub fn total_calls(self, limit: usize) -> Self {
        let limit = or_panic(nonzero("total_calls", limit));
        self.change(|config| config.total_calls = Some(limit))
    }

    /// Limits the sockets of all routes together, closing idle ones to make room.
    #[track_caller]
    pub fn total_sockets(self, limit: usize) -> Self {
        let limit = or_panic(nonzero("total_sockets", limit));
        self.change(|config| config.total_sockets = Some(limit))
    }

    #[doc(hidden)]
    pub fn longest_idle_timeout(&self) -> Duration {
        self.config.all_routes().map(|route| route.queue.idle_timeout).max().unwrap_or_default()
    }

    fn routes(&self) -> &Arc<Routes> {
        self.routes.get_or_init(|| Arc::new(Routes::new(self.config.clone())))
    }

    /// The layer for the connector: it caps each route's sockets at the route's limit, and closes
    /// idle and old ones.
    pub fn connector_layer(&self) -> ConnectorLayer {
        self.routes().expect_sockets();
        ConnectorLayer::with_hook(self.routes().clone())
    }

    /// A handle that reads and changes the limits while calls are in flight.
    pub fn handle(&self) -> LimitHandle {
        LimitHandle::new(self.routes().clone())
    }
}

impl<S: HttpService> Layer<S> for RouteLimitLayer {
    type Service = RouteLimit<S>;

    fn layer(&self, inner: S) -> RouteLimit<S> {
        RouteLimit::new(inner, self.routes().clone())
    }
}
