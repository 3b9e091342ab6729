use std::sync::Arc;
use std::time::Duration;

use http::Request;
use tower_layer::Layer;
use tower_outbound_core::kit::{LayerState, Outcome, PerRoute, RouteBy, nonzero, or_panic};
use tower_outbound_core::{HttpService, IntoRoute, InvalidSetting, RequestBody, Route};

use crate::config::{Classifier, Config, Verdict};
use crate::handle::BreakerHandle;
use crate::policy::{Breakers, RouteBreakerService};

/// Stops calling a route that keeps failing, and tries it again until it recovers.
///
/// The default is off: a route has a breaker once it has a [`failure_ratio`](Self::failure_ratio).
/// The layer's clones and all their services share the breakers.
///
/// # Panics
///
/// A setting that cannot work panics with a message that names it. So does any setting that comes
/// after [`handle`](Self::handle).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RouteBreakerLayer {
    configs: PerRoute<Config>,
    route_by: RouteBy,
    breakers: LayerState<Breakers>,
}

impl RouteBreakerLayer {
    /// Gives every route a breaker with this [`failure_ratio`](Self::failure_ratio).
    #[track_caller]
    pub fn new(failure_ratio: f64) -> Self {
        Self::default().failure_ratio(failure_ratio)
    }

    fn change(
        mut self,
        setting: &str,
        change: impl Fn(&mut Config) + Send + Sync + 'static,
    ) -> Result<Self, InvalidSetting> {
        self.breakers.reset(setting)?;
        self.configs.change(change);
        Ok(self)
    }

    /// Opens when this share of the calls in the window has failed: above 0, and at most 1.
    #[track_caller]
    pub fn failure_ratio(self, ratio: f64) -> Self {
        or_panic(self.try_failure_ratio(ratio))
    }

    /// [`failure_ratio`](Self::failure_ratio), with an error in place of the panic.
    pub fn try_failure_ratio(self, ratio: f64) -> Result<Self, InvalidSetting> {
        if !(ratio > 0.0 && ratio <= 1.0) {
            return Err(InvalidSetting::new("failure_ratio", "must be above 0 and at most 1"));
        }
        self.change("failure_ratio", move |config| config.failure_ratio = Some(ratio))
    }

    /// Takes the [`failure_ratio`](Self::failure_ratio) away, to exempt a [`route`](Self::route).
    #[track_caller]
    pub fn off(self) -> Self {
        or_panic(self.change("off", |config| config.failure_ratio = None))
    }

    /// How far back calls are counted. The default is 10 s.
    #[track_caller]
    pub fn window(self, length: Duration) -> Self {
        or_panic(self.try_window(length))
    }

    /// [`window`](Self::window), with an error in place of the panic.
    pub fn try_window(self, length: Duration) -> Result<Self, InvalidSetting> {
        let length = nonzero("window", length)?;
        self.change("window", move |config| config.window = length)
    }

    /// Stays closed while the window holds fewer calls than this. The default is 20.
    #[track_caller]
    pub fn min_calls(self, calls: u32) -> Self {
        or_panic(self.try_min_calls(calls))
    }

    /// [`min_calls`](Self::min_calls), with an error in place of the panic.
    pub fn try_min_calls(self, calls: u32) -> Result<Self, InvalidSetting> {
        let calls = nonzero("min_calls", calls)?;
        self.change("min_calls", move |config| config.min_calls = calls)
    }

    /// While open, lets one call through this often, as a trial. The default is 1 s.
    #[track_caller]
    pub fn trial_interval(self, interval: Duration) -> Self {
        or_panic(self.try_trial_interval(interval))
    }

    /// [`trial_interval`](Self::trial_interval), with an error in place of the panic.
    pub fn try_trial_interval(self, interval: Duration) -> Result<Self, InvalidSetting> {
        let interval = nonzero("trial_interval", interval)?;
        self.change("trial_interval", move |config| config.trial_interval = interval)
    }

    /// Closes after this many successful trials in a row. The default is 3.
    #[track_caller]
    pub fn trials(self, count: u32) -> Self {
        or_panic(self.try_trials(count))
    }

    /// [`trials`](Self::trials), with an error in place of the panic.
    pub fn try_trials(self, count: u32) -> Result<Self, InvalidSetting> {
        let count = nonzero("trials", count)?;
        self.change("trials", move |config| config.trials = count)
    }

    /// Counts a call as failed if it waits longer than `limit` for its response head, however it
    /// ends. Time in this process's queues is left out.
    #[track_caller]
    pub fn slow_call(self, limit: Duration) -> Self {
        or_panic(self.try_slow_call(limit))
    }

    /// [`slow_call`](Self::slow_call), with an error in place of the panic.
    pub fn try_slow_call(self, limit: Duration) -> Result<Self, InvalidSetting> {
        let limit = nonzero("slow_call", limit)?;
        self.change("slow_call", move |config| config.slow_call = Some(limit))
    }

    /// Decides what counts as a failure, in place of [`Verdict::of`]. It is not asked about calls
    /// that were cancelled or that ended inside this process.
    ///
    /// ```
    /// # use tower_route_breaker::{Health, RouteBreakerLayer, Verdict};
    /// let breaker = RouteBreakerLayer::new(0.5).classify(|outcome| match outcome.health() {
    ///     Health::ServerError => Verdict::Failure,
    ///     _ => Verdict::of(outcome),
    /// });
    /// ```
    #[track_caller]
    pub fn classify(self, function: impl Fn(&Outcome) -> Verdict + Send + Sync + 'static) -> Self {
        let classifier = Classifier(Arc::new(function));
        or_panic(self.change("classify", move |config| config.classifier = classifier.clone()))
    }

    /// Gives settings of its own to one route, or to each host below a name such as
    /// `https://*.store.test`. What `configure` leaves alone follows the defaults.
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
        let mut own =
            configure(Self { configs: self.configs.for_route(&route), ..Self::default() })?;
        if own.route_by.is_set() {
            return Err(InvalidSetting::new("route", "`route_by` applies to all routes"));
        }
        // A handle taken inside `configure` would control nothing.
        own.breakers.reset("route")?;
        self.breakers.reset("route")?;
        self.configs.set_route(route, own.configs)?;
        Ok(self)
    }

    /// Keeps one breaker for each key that `function` gives, in place of one for each origin.
    ///
    /// A key with no settings of its own takes those of the call's origin. It shows in no error.
    #[track_caller]
    pub fn route_by(
        mut self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        or_panic(self.breakers.reset("route_by"));
        Self { route_by: RouteBy::new(function), ..self }
    }

    /// A handle to the breakers. Take it after the last setting.
    pub fn handle(&self) -> BreakerHandle {
        BreakerHandle(self.breakers.hand_out(|| self.policy()).clone())
    }

    fn policy(&self) -> Breakers {
        Breakers::new(&self.configs, self.route_by.clone())
    }
}

impl<S: HttpService> Layer<S> for RouteBreakerLayer {
    type Service = RouteBreakerService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RouteBreakerService::new(self.breakers.get(|| self.policy()).clone(), inner)
    }
}
