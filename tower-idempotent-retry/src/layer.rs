use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderName, Request, StatusCode};
use tower_layer::Layer;
use tower_outbound_core::internal::{PerRoute, RouteBy, nonzero, or_panic};
use tower_outbound_core::{HttpService, IntoRoute, InvalidSetting, RequestBody, Route};

use crate::classify::Classifier;
use crate::config::Config;
use crate::eligibility::grpc_path;
use crate::routes::Routes;
use crate::{Hedge, IdempotentRetry, Outcome, RetryBudget, Verdict};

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
    routes: Arc<OnceLock<Arc<Routes>>>,
}

impl IdempotentRetryLayer {
    /// Three attempts, with jittered backoff, under a budget of 20% of a route's calls.
    pub fn new() -> Self {
        Self::default()
    }

    fn change(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.configs.default);
        Self { routes: Arc::default(), ..self }
    }

    /// How often a request may be sent, the first time included. With 1 it is never sent again.
    #[track_caller]
    pub fn attempts(self, attempts: u32) -> Self {
        let attempts = or_panic(nonzero("attempts", attempts));
        self.change(|config| config.attempts = attempts)
    }

    /// Waits a random time up to `first` before the first retry, and doubles that bound for each
    /// later one, up to `max`. The defaults are 50 ms and 2 s.
    #[track_caller]
    pub fn backoff(self, first: Duration, max: Duration) -> Self {
        or_panic(self.try_backoff(first, max))
    }

    #[doc(hidden)]
    pub fn try_backoff(self, first: Duration, max: Duration) -> Result<Self, InvalidSetting> {
        if max < first {
            return Err(InvalidSetting::new("backoff.max", "must be at least `first`"));
        }
        Ok(self.change(|config| (config.first_backoff, config.max_backoff) = (first, max)))
    }

    /// The longest `Retry-After` or gRPC pushback to wait for; beyond it the response is returned.
    /// The default is 30 s.
    pub fn max_retry_after(self, wait: Duration) -> Self {
        self.change(|config| config.max_retry_after = wait)
    }

    /// The statuses to retry, in place of 408, 429, 502, 503 and 504.
    pub fn statuses(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        self.change(|config| config.statuses = statuses.into_iter().collect())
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
        self.change(|config| config.classifier = Some(Classifier::new(classify)))
    }

    /// The headers that hold an idempotency key, in place of `Idempotency-Key` and
    /// `X-Idempotency-Key`.
    pub fn key_headers(self, names: impl IntoIterator<Item = HeaderName>) -> Self {
        self.change(|config| config.key_headers = names.into_iter().collect())
    }

    /// Gives each request that is not idempotent and has no key a random one, under the first of the
    /// [`key_headers`](Self::key_headers), if there are any.
    ///
    /// Turn this on only for a [`route`](Self::route) that is known to honour keys. Any other will
    /// run the write twice.
    pub fn generate_keys(self, generate: bool) -> Self {
        self.change(|config| config.generate_keys = generate)
    }

    /// The gRPC methods that are idempotent, as `package.Service/Method` or `package.Service/*`.
    #[track_caller]
    pub fn grpc_methods(self, methods: impl IntoIterator<Item: AsRef<str>>) -> Self {
        or_panic(self.try_grpc_methods(methods))
    }

    #[doc(hidden)]
    pub fn try_grpc_methods(
        self,
        methods: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, InvalidSetting> {
        let paths = methods
            .into_iter()
            .map(|method| grpc_path(method.as_ref()))
            .collect::<Result<_, _>>()?;
        Ok(self.change(|config| config.grpc_methods = paths))
    }

    /// Never resends a request that is not eligible, even with proof that it was not processed.
    pub fn strict(self, strict: bool) -> Self {
        self.change(|config| config.strict = strict)
    }

    /// How much of a request body is recorded for later attempts. The default is 256 KiB.
    ///
    /// A larger body still goes out once, whole. To retry it, use a [`BodyFactory`](crate::BodyFactory).
    pub fn replay_buffer(self, bytes: usize) -> Self {
        self.change(|config| config.replay_buffer = bytes)
    }

    /// Reads up to `bytes` of an eligible request's response before returning it, so that a failure
    /// in mid-body is retried too. Off by default; never applied to gRPC.
    pub fn buffer_responses(self, bytes: usize) -> Self {
        self.change(|config| config.response_buffer = bytes)
    }

    /// How much of a discarded response to read, and for how long, to keep its connection. The
    /// defaults are 64 KiB and 50 ms.
    pub fn drain(self, bytes: usize, time: Duration) -> Self {
        self.change(|config| config.drain = (bytes, time))
    }

    /// How many retries a route may have.
    pub fn budget(self, budget: RetryBudget) -> Self {
        self.change(|config| config.budget = budget)
    }

    /// Starts a second attempt beside a slow first one.
    pub fn hedge(self, hedge: Hedge) -> Self {
        self.change(|config| config.hedge = Some(hedge))
    }

    /// Gives one route settings of its own, starting from those made so far.
    ///
    /// ```
    /// # use tower_idempotent_retry::IdempotentRetryLayer;
    /// let retry = IdempotentRetryLayer::new().route("https://pay.test", |route| route.generate_keys(true));
    /// ```
    #[track_caller]
    pub fn route(mut self, route: impl IntoRoute, configure: impl FnOnce(Self) -> Self) -> Self {
        let route = or_panic(route.into_route());
        let own = configure(Self {
            configs: PerRoute::new(self.configs.get(&route).clone()),
            ..Self::default()
        });
        if own.route_by.is_set() {
            or_panic(Err(InvalidSetting::new("route", "`route_by` applies to all routes")))
        }
        self.configs.overrides.insert(route, or_panic(own.configs.into_single()));
        Self { routes: Arc::default(), ..self }
    }

    /// Takes each call's route from `function` in place of its URI.
    pub fn route_by(
        self,
        function: impl Fn(&Request<RequestBody>) -> Route + Send + Sync + 'static,
    ) -> Self {
        Self { route_by: RouteBy::new(function), routes: Arc::default(), ..self }
    }
}

impl<S: HttpService> Layer<S> for IdempotentRetryLayer {
    type Service = IdempotentRetry<S>;

    fn layer(&self, inner: S) -> IdempotentRetry<S> {
        let routes =
            self.routes.get_or_init(|| Arc::new(Routes::new(&self.configs, self.route_by.clone())));
        IdempotentRetry::new(inner, routes.clone())
    }
}
