use std::time::Duration;

use http::{HeaderName, Request, StatusCode};
use tower_layer::Layer;
use tower_outbound_core::kit::{LayerState, PerRoute, RouteBy, nonzero, or_panic};
use tower_outbound_core::{HttpService, IntoRoute, InvalidSetting, RequestBody, Route};

use crate::budget::RetryBudget;
use crate::classifier::{Classifier, Outcome, Verdict};
use crate::config::Config;
use crate::eligibility::grpc_path;
use crate::hedge::Hedge;
use crate::routes::Routes;
use crate::service::{self, IdempotentRetry};

/// Retries the requests that are safe to send again.
///
/// Clones, and all services made from them, share one retry budget for each route. Each setting
/// starts new budgets.
///
/// # Panics
///
/// A setting that cannot work, such as zero attempts, panics with a message that names it.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct IdempotentRetryLayer {
    configs: PerRoute<Config>,
    route_by: RouteBy,
    routes: LayerState<Routes>,
}

impl IdempotentRetryLayer {
    /// Three attempts, with jittered backoff, under a budget of 20% of a route's calls.
    pub fn new() -> Self {
        Self::default()
    }

    fn change(mut self, change: impl Fn(&mut Config) + Send + Sync + 'static) -> Self {
        self.configs.change(change);
        Self { routes: LayerState::default(), ..self }
    }

    /// How often a request may be sent, the first time included. With 1 it is never sent again.
    #[track_caller]
    pub fn attempts(self, attempts: u32) -> Self {
        or_panic(self.try_attempts(attempts))
    }

    /// [`attempts`](Self::attempts), with an error in place of the panic.
    pub fn try_attempts(self, attempts: u32) -> Result<Self, InvalidSetting> {
        let attempts = nonzero("attempts", attempts)?;
        Ok(self.change(move |config| config.attempts = attempts))
    }

    /// Waits a random time up to `first` before the first retry, and doubles that bound for each
    /// later one, up to `max`. The defaults are 50 ms and 2 s.
    ///
    /// These are then the only waits, unless [`outlast`](Self::outlast) is set too.
    #[track_caller]
    pub fn backoff(self, first: Duration, max: Duration) -> Self {
        or_panic(self.try_backoff(first, max))
    }

    /// [`backoff`](Self::backoff), with an error in place of the panic.
    pub fn try_backoff(self, first: Duration, max: Duration) -> Result<Self, InvalidSetting> {
        if max < first {
            return Err(InvalidSetting::new("backoff.max", "must be at least `first`"));
        }
        Ok(self.change(move |config| config.backoff = Some((first, max))))
    }

    /// Holds the last of several retries back until this long after the first failure, and up to
    /// half as long again, so that it outlasts a blip. The default is 600 ms.
    pub fn outlast(self, blip: Duration) -> Self {
        self.change(move |config| config.outlast = Some(blip))
    }

    /// The longest `Retry-After` or gRPC pushback to wait for; beyond it the response is returned.
    /// The default is 30 s.
    pub fn max_retry_after(self, wait: Duration) -> Self {
        self.change(move |config| config.max_retry_after = wait)
    }

    /// The statuses to retry, in place of 408, 429, 502, 503 and 504.
    pub fn statuses(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        let statuses: Vec<_> = statuses.into_iter().collect();
        self.change(move |config| config.statuses = statuses.clone())
    }

    /// Asks `classify` first whether an outcome is worth another attempt.
    ///
    /// It cannot make a request eligible: a POST without a key is still not sent twice.
    ///
    /// ```
    /// use tower_idempotent_retry::{IdempotentRetryLayer, Outcome, Verdict};
    ///
    /// let retry = IdempotentRetryLayer::new().classify(|outcome| match outcome {
    ///     Outcome::Response { headers, .. } if headers.contains_key("x-should-retry") => Verdict::Transient,
    ///     _ => Verdict::Default,
    /// });
    /// ```
    pub fn classify(
        self,
        classify: impl Fn(Outcome<'_>) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        let classifier = Classifier::new(classify);
        self.change(move |config| config.classifier = Some(classifier.clone()))
    }

    /// The headers that hold an idempotency key, in place of `Idempotency-Key` and
    /// `X-Idempotency-Key`.
    pub fn key_headers(self, names: impl IntoIterator<Item = HeaderName>) -> Self {
        let names: Vec<_> = names.into_iter().collect();
        self.change(move |config| config.key_headers = names.clone())
    }

    /// Gives each request that is not idempotent and has no key a random one, under the first of the
    /// [`key_headers`](Self::key_headers), if there are any.
    ///
    /// Turn this on only for a [`route`](Self::route) that is known to honour keys. Any other will
    /// run the write twice.
    pub fn generate_keys(self, generate: bool) -> Self {
        self.change(move |config| config.generate_keys = generate)
    }

    /// Whether a generated key is put in double quotes, as the IETF draft has it. By default it is a
    /// bare UUID, as Stripe and most APIs take it.
    pub fn quote_keys(self, quote: bool) -> Self {
        self.change(move |config| config.quote_keys = quote)
    }

    /// The gRPC methods that are idempotent, as `package.Service/Method` or `package.Service/*`.
    #[track_caller]
    pub fn grpc_methods(self, methods: impl IntoIterator<Item: AsRef<str>>) -> Self {
        or_panic(self.try_grpc_methods(methods))
    }

    /// [`grpc_methods`](Self::grpc_methods), with an error in place of the panic.
    pub fn try_grpc_methods(
        self,
        methods: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, InvalidSetting> {
        let paths: Vec<_> = methods
            .into_iter()
            .map(|method| grpc_path(method.as_ref()))
            .collect::<Result<_, _>>()?;
        Ok(self.change(move |config| config.grpc_methods = paths.clone()))
    }

    /// Never resends a request that is not eligible, even with proof that it was not processed.
    pub fn strict(self, strict: bool) -> Self {
        self.change(move |config| config.strict = strict)
    }

    /// How much of a streamed request body is recorded for later attempts. The default is 256 KiB.
    /// A body that comes as one piece is in memory already, and can always be sent again.
    ///
    /// A larger stream still goes out once, whole. To retry it, use a [`BodyFactory`](crate::BodyFactory).
    pub fn replay_buffer(self, bytes: usize) -> Self {
        self.change(move |config| config.replay_buffer = bytes)
    }

    /// Reads up to `bytes` of an eligible request's response before returning it, so that a failure
    /// in mid-body is retried too. Off by default; never applied to gRPC.
    pub fn buffer_responses(self, bytes: usize) -> Self {
        self.change(move |config| config.response_buffer = bytes)
    }

    /// How much of a discarded response to read, and for how long, to keep its connection. The
    /// defaults are 64 KiB and 50 ms.
    pub fn drain(self, bytes: usize, time: Duration) -> Self {
        self.change(move |config| config.drain = (bytes, time))
    }

    /// How many retries a route may have.
    pub fn budget(self, budget: RetryBudget) -> Self {
        self.change(move |config| config.budget = budget)
    }

    /// Starts a second attempt beside a slow first one.
    pub fn hedge(self, hedge: Hedge) -> Self {
        self.change(move |config| config.hedge = Some(hedge))
    }

    /// Gives settings of its own to one route, or to each host below a name such as
    /// `https://*.store.test`. What `configure` leaves alone follows the defaults.
    ///
    /// ```
    /// # use tower_idempotent_retry::IdempotentRetryLayer;
    /// let retry = IdempotentRetryLayer::new().route("https://pay.test", |route| route.generate_keys(true));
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
        let own = configure(Self { configs: self.configs.for_route(&route), ..Self::default() })?;
        if own.route_by.is_set() {
            return Err(InvalidSetting::new("route", "`route_by` applies to all routes"));
        }
        self.configs.set_route(route, own.configs)?;
        Ok(Self { routes: LayerState::default(), ..self })
    }

    /// Takes each call's route from `function` in place of its URI.
    pub fn route_by(
        self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        Self { route_by: RouteBy::new(function), routes: LayerState::default(), ..self }
    }
}

impl<S: HttpService> Layer<S> for IdempotentRetryLayer {
    type Service = IdempotentRetry<S>;

    fn layer(&self, inner: S) -> IdempotentRetry<S> {
        let routes = self.routes.get(|| Routes::new(self.configs.clone(), self.route_by.clone()));
        service::new(inner, routes.clone())
    }
}
