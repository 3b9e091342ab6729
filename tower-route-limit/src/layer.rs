use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Request;
use tower_layer::Layer;
use tower_outbound_connect::ConnectorLayer;
use tower_outbound_core::kit::{LayerState, PerRoute, RouteBy, nonzero, or_panic};
use tower_outbound_core::{HttpService, IntoRoute, InvalidSetting, RequestBody, Route};

use crate::adaptive::Adaptive;
use crate::config::{Config, Fairness, QueueConfig, RouteConfig};
use crate::handle::LimitHandle;
use crate::lane::Lane;
use crate::policy::RouteLimit;
use crate::routes::Routes;

/// Limits the calls in flight to each route, and with its connector layer the sockets too.
///
/// Clones, and all services made from them, share one set of limits. A setting makes a new set.
///
/// # Panics
///
/// A setting that cannot work, such as a limit of zero, panics with a message that names it. So does
/// any setting after [`connector_layer`](Self::connector_layer) or [`handle`](Self::handle), which
/// would not follow it.
#[derive(Clone, Debug)]
#[must_use]
pub struct RouteLimitLayer {
    config: Config,
    routes: LayerState<Routes>,
}

impl RouteLimitLayer {
    /// Allows each route `limit` calls at once, with a fair queue of 1,024.
    #[track_caller]
    pub fn new(limit: usize) -> Self {
        or_panic(Self::try_new(limit))
    }

    /// [`new`](Self::new), with an error in place of the panic.
    pub fn try_new(limit: usize) -> Result<Self, InvalidSetting> {
        Ok(Self::with_routes(PerRoute::new(RouteConfig::new(nonzero("limit", limit)?))))
    }

    fn with_routes(routes: PerRoute<RouteConfig>) -> Self {
        Self { config: Config::new(routes), routes: LayerState::default() }
    }

    fn change(
        mut self,
        name: &str,
        change: impl FnOnce(&mut Config),
    ) -> Result<Self, InvalidSetting> {
        self.routes.reset(name)?;
        change(&mut self.config);
        Ok(self)
    }

    fn change_queue(
        self,
        name: &str,
        change: impl Fn(&mut QueueConfig) + Send + Sync + 'static,
    ) -> Result<Self, InvalidSetting> {
        self.change(name, |config| config.routes.change(move |route| change(&mut route.queue)))
    }

    /// Replaces the limit given to [`new`](Self::new).
    #[track_caller]
    pub fn limit(self, limit: usize) -> Self {
        or_panic(self.try_limit(limit))
    }

    /// [`limit`](Self::limit), with an error in place of the panic.
    pub fn try_limit(self, limit: usize) -> Result<Self, InvalidSetting> {
        let limit = nonzero("limit", limit)?;
        self.change_queue("limit", move |queue| queue.limit = limit)
    }

    /// Who gets a slot that comes free. The default is [`Fairness::Fair`].
    #[track_caller]
    pub fn fairness(self, fairness: Fairness) -> Self {
        or_panic(self.change_queue("fairness", move |queue| queue.fairness = fairness))
    }

    /// How many calls may wait for each route. With 0, a full route fails calls at once.
    #[track_caller]
    pub fn max_queue(self, waiters: usize) -> Self {
        or_panic(self.change_queue("max_queue", move |queue| queue.max_queue = waiters))
    }

    /// How long a call may wait for a slot and a socket. By default only its deadline ends the wait.
    #[track_caller]
    pub fn queue_timeout(self, timeout: Duration) -> Self {
        or_panic(self.try_queue_timeout(timeout))
    }

    /// [`queue_timeout`](Self::queue_timeout), with an error in place of the panic.
    pub fn try_queue_timeout(self, timeout: Duration) -> Result<Self, InvalidSetting> {
        let timeout = Some(nonzero("queue_timeout", timeout)?);
        self.change_queue("queue_timeout", move |queue| queue.queue_timeout = timeout)
    }

    /// Whether a waiting call gives up once it could no longer finish by its deadline. On by default.
    #[track_caller]
    pub fn shed(self, shed: bool) -> Self {
        or_panic(self.change_queue("shed", move |queue| queue.shed = shed))
    }

    /// Frees the slot at the response head, for long streams. Where sockets are capped, an HTTP/1.1
    /// stream keeps its slot along with its socket.
    #[track_caller]
    pub fn release_at_head(self, release: bool) -> Self {
        or_panic(self.change_queue("release_at_head", move |queue| queue.release_at_head = release))
    }

    /// How much of an unread response is read into memory while calls wait for its slot.
    ///
    /// The default is 64 KiB. With 0, joining more calls than the limit before reading any of
    /// their responses deadlocks.
    #[track_caller]
    pub fn read_ahead(self, bytes: u32) -> Self {
        or_panic(self.change_queue("read_ahead", move |queue| queue.read_ahead = bytes))
    }

    /// Lets each route's limit follow its upstream's capacity, starting from the fixed limit.
    #[track_caller]
    pub fn adaptive(self, adaptive: Adaptive) -> Self {
        or_panic(self.change_queue("adaptive", move |queue| queue.adaptive = Some(adaptive)))
    }

    /// How long a socket may lie idle. The default is 50 s. A server's shorter
    /// `Keep-Alive: timeout` wins.
    #[track_caller]
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        or_panic(self.try_idle_timeout(timeout))
    }

    /// [`idle_timeout`](Self::idle_timeout), with an error in place of the panic.
    pub fn try_idle_timeout(self, timeout: Duration) -> Result<Self, InvalidSetting> {
        let timeout = Some(nonzero("idle_timeout", timeout)?);
        self.change_queue("idle_timeout", move |queue| queue.idle_timeout = timeout)
    }

    /// Stops reusing a socket at 80% to 100% of this age.
    #[track_caller]
    pub fn max_age(self, age: Duration) -> Self {
        or_panic(self.try_max_age(age))
    }

    /// [`max_age`](Self::max_age), with an error in place of the panic.
    pub fn try_max_age(self, age: Duration) -> Result<Self, InvalidSetting> {
        let age = Some(nonzero("max_age", age)?);
        self.change_queue("max_age", move |queue| queue.max_age = age)
    }

    /// Adds a lane to each route. A request takes the first lane that matches it.
    #[track_caller]
    pub fn lane(self, lane: Lane) -> Self {
        or_panic(self.try_lane(lane))
    }

    /// [`lane`](Self::lane), with an error in place of the panic.
    pub fn try_lane(self, lane: Lane) -> Result<Self, InvalidSetting> {
        let name = lane.name.clone();
        let layer = self.change("lanes", |config| {
            config.routes.change(move |it| it.lanes.push(lane.clone()))
        })?;
        for RouteConfig { lanes, .. } in layer.config.routes.all() {
            if lanes.iter().filter(|other| other.name == name).count() > 1 {
                return Err(InvalidSetting::new("lanes", format!("`{name}` is defined twice")));
            } else if lanes.len() > usize::from(u8::MAX) {
                return Err(InvalidSetting::new("lanes", "a route has at most 255 lanes"));
            }
        }
        Ok(layer)
    }

    /// Gives settings of its own to one route, or to each host below a name such as
    /// `https://*.store.test`. What `configure` leaves alone follows the defaults.
    ///
    /// ```
    /// # use tower_route_limit::RouteLimitLayer;
    /// let limit = RouteLimitLayer::new(100).route("https://legacy.test", |route| route.limit(4));
    /// ```
    #[track_caller]
    pub fn route(self, route: impl IntoRoute, configure: impl FnOnce(Self) -> Self) -> Self {
        or_panic(self.try_route(route, |own| Ok(configure(own))))
    }

    /// [`route`](Self::route), with an error in place of the panic.
    pub fn try_route(
        mut self,
        route: impl IntoRoute,
        configure: impl FnOnce(Self) -> Result<Self, InvalidSetting>,
    ) -> Result<Self, InvalidSetting> {
        let route = route.into_route()?;
        let own = configure(Self::with_routes(self.config.routes.for_route(&route)))?.config;
        if own.total_calls.or(own.total_sockets).or(own.total_idle_sockets).is_some()
            || own.route_by.is_set()
        {
            return Err(InvalidSetting::new(
                "route",
                "the totals and `route_by` apply to all routes",
            ));
        }
        self.routes.reset("route")?;
        self.config.routes.set_route(route, own.routes)?;
        Ok(self)
    }

    /// Takes each call's route from `function` in place of its URI.
    #[track_caller]
    pub fn route_by(
        self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        or_panic(self.change("route_by", |config| config.route_by = RouteBy::new(function)))
    }

    /// Limits the calls to all routes together. When that is reached, routes take turns.
    #[track_caller]
    pub fn total_calls(self, limit: usize) -> Self {
        or_panic(self.try_total_calls(limit))
    }

    /// [`total_calls`](Self::total_calls), with an error in place of the panic.
    pub fn try_total_calls(self, limit: usize) -> Result<Self, InvalidSetting> {
        let limit = nonzero("total_calls", limit)?;
        self.change("total_calls", |config| config.total_calls = Some(limit))
    }

    /// Limits the sockets of all routes together, closing idle ones to make room.
    #[track_caller]
    pub fn total_sockets(self, limit: usize) -> Self {
        or_panic(self.try_total_sockets(limit))
    }

    /// [`total_sockets`](Self::total_sockets), with an error in place of the panic.
    pub fn try_total_sockets(self, limit: usize) -> Result<Self, InvalidSetting> {
        let limit = nonzero("total_sockets", limit)?;
        self.change("total_sockets", |config| config.total_sockets = Some(limit))
    }

    /// Limits the idle sockets of all routes together, closing those that have been idle longest.
    /// The default is half of the process's descriptor limit, and at most 4,096.
    #[track_caller]
    pub fn total_idle_sockets(self, limit: usize) -> Self {
        or_panic(self.try_total_idle_sockets(limit))
    }

    /// [`total_idle_sockets`](Self::total_idle_sockets), with an error in place of the panic.
    pub fn try_total_idle_sockets(self, limit: usize) -> Result<Self, InvalidSetting> {
        let limit = nonzero("total_idle_sockets", limit)?;
        self.change("total_idle_sockets", |config| config.total_idle_sockets = Some(limit))
    }

    /// The name of a setting that was made and needs the connector layer.
    #[doc(hidden)]
    pub fn socket_setting(&self) -> Option<&'static str> {
        let of_routes = self.config.routes.all().flat_map(|RouteConfig { queue, .. }| {
            [queue.idle_timeout.map(|_| "idle_timeout"), queue.max_age.map(|_| "max_age")]
        });
        let Config { total_sockets, total_idle_sockets, .. } = self.config;
        let totals = [
            total_sockets.map(|_| "total_sockets"),
            total_idle_sockets.map(|_| "total_idle_sockets"),
        ];
        of_routes.chain(totals).flatten().next()
    }

    fn hand_out(&self) -> Arc<Routes> {
        self.routes.hand_out(|| Routes::new(self.config.clone())).clone()
    }

    /// The layer for the connector: it caps each route's sockets at the route's limit, and closes
    /// idle and old ones.
    pub fn connector_layer(&self) -> ConnectorLayer {
        let routes = self.hand_out();
        routes.common.has_connector.store(true, Relaxed);
        ConnectorLayer::with_hook(routes)
    }

    /// A handle that reads and changes the limits while calls are in flight.
    pub fn handle(&self) -> LimitHandle {
        LimitHandle::new(self.hand_out())
    }
}

impl<S: HttpService> Layer<S> for RouteLimitLayer {
    type Service = RouteLimit<S>;

    fn layer(&self, inner: S) -> RouteLimit<S> {
        RouteLimit::new(self.routes.get(|| Routes::new(self.config.clone())).clone(), inner)
    }
}
