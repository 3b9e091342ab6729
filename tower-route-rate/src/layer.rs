use std::time::Duration;

use http::Request;
use tower_layer::Layer;
use tower_outbound_core::kit::{LayerState, PerRoute, RouteBy, nonzero, or_panic};
use tower_outbound_core::{HttpService, IntoRoute, InvalidSetting, RequestBody, Route};

use crate::config::Config;
use crate::policy::{Rates, RouteRateService};

/// Keeps the calls to each route within a rate, and pauses a route whose server asks for it.
///
/// The default is off: a route is limited once it has a [`rate`](Self::rate) or is
/// [`adaptive`](Self::adaptive). The layer's clones and all their services share the limits.
///
/// # Panics
///
/// A setting that cannot work panics with a message that names it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RouteRateLayer {
    configs: PerRoute<Config>,
    route_by: RouteBy,
    rates: LayerState<Rates>,
}

impl RouteRateLayer {
    /// Gives every route this [`rate`](Self::rate).
    #[track_caller]
    pub fn new(calls: u32, per: Duration) -> Self {
        Self::default().rate(calls, per)
    }

    fn change(mut self, change: impl Fn(&mut Config) + Send + Sync + 'static) -> Self {
        self.configs.change(change);
        Self { rates: LayerState::default(), ..self }
    }

    /// Sends at most `calls` in each `per`, evenly spaced.
    #[track_caller]
    pub fn rate(self, calls: u32, per: Duration) -> Self {
        or_panic(self.try_rate(calls, per))
    }

    /// [`rate`](Self::rate), with an error in place of the panic.
    pub fn try_rate(self, calls: u32, per: Duration) -> Result<Self, InvalidSetting> {
        let rate = f64::from(nonzero("calls", calls)?) / nonzero("per", per)?.as_secs_f64();
        Ok(self.change(move |config| config.rate = Some(rate)))
    }

    /// How many calls may go at once after a quiet time, which the rate then has to earn back. The
    /// default is 1.
    #[track_caller]
    pub fn burst(self, calls: u32) -> Self {
        or_panic(self.try_burst(calls))
    }

    /// [`burst`](Self::burst), with an error in place of the panic.
    pub fn try_burst(self, calls: u32) -> Result<Self, InvalidSetting> {
        let calls = nonzero("burst", calls)?;
        Ok(self.change(move |config| config.burst = calls))
    }

    /// Finds the server's quota from its 429s and `RESOURCE_EXHAUSTED`s, and follows it up and down.
    /// It limits nothing until the first of them. A [`rate`](Self::rate) is then the ceiling.
    pub fn adaptive(self, adaptive: bool) -> Self {
        self.change(move |config| config.adaptive = adaptive)
    }

    /// Takes away the [`rate`](Self::rate) and [`adaptive`](Self::adaptive), to exempt a
    /// [`route`](Self::route).
    pub fn off(self) -> Self {
        self.change(|config| (config.rate, config.adaptive) = (None, false))
    }

    /// How many calls may wait for their turn on each route. The default is 1,024. With 0, a call
    /// that cannot go at once is rejected.
    pub fn max_queue(self, calls: usize) -> Self {
        self.change(move |config| config.max_queue = calls)
    }

    /// The longest that one `Retry-After` or gRPC pushback pauses a route. The default is 30 s.
    /// With zero, none does.
    pub fn max_pause(self, pause: Duration) -> Self {
        self.change(move |config| config.max_pause = pause)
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
        let own = configure(Self { configs: self.configs.for_route(&route), ..Self::default() })?;
        if own.route_by.is_set() {
            return Err(InvalidSetting::new("route", "`route_by` applies to all routes"));
        }
        self.configs.set_route(route, own.configs)?;
        Ok(Self { rates: LayerState::default(), ..self })
    }

    /// Counts calls by the key that `function` gives, such as their credential, in place of their
    /// origin.
    ///
    /// A key with no settings of its own takes those of the call's origin, and is counted apart
    /// for each [`route`](Self::route) that it meets. It shows in no error.
    pub fn route_by(
        self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        Self { route_by: RouteBy::new(function), rates: LayerState::default(), ..self }
    }
}

impl<S: HttpService> Layer<S> for RouteRateLayer {
    type Service = RouteRateService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        let rates = self.rates.get(|| Rates::new(&self.configs, self.route_by.clone()));
        RouteRateService::new(rates.clone(), inner)
    }
}
