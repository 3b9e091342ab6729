use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use hyper_util::client::proxy::matcher::Matcher;
use tower_deadline::DeadlineLayer;
use tower_idempotent_retry::IdempotentRetryLayer;
use tower_layer::Layer;
use tower_outbound_core::kit::or_panic;
use tower_outbound_core::{HttpService, InvalidSetting};
use tower_outbound_pool::{HyperBuilder, PoolBuilder};
use tower_pool_metrics::PoolMetrics;
use tower_route_breaker::RouteBreakerLayer;
use tower_route_limit::RouteLimitLayer;
use tower_route_rate::RouteRateLayer;
use url::Url;

use crate::defaults::Defaults;
use crate::extras::Extras;
use crate::{BoxService, OutboundLayer, TcpKeepalive};

/// Builds a [`Client`](crate::Client). Each layer is configured with its own methods.
///
/// ```
/// # use std::time::Duration;
/// let client = tower_outbound::Client::builder()
///     .timeout(Duration::from_secs(2))
///     .limit(|limit| limit.limit(20).route("https://legacy.test", |route| route.limit(4)))
///     .retry(|retry| retry.attempts(2))
///     .build();
/// ```
///
/// # Panics
///
/// A setting that cannot work panics with a message that names it. The `try_` methods return the
/// error.
#[derive(Clone)]
#[must_use]
pub struct ClientBuilder {
    pub(crate) layers: OutboundLayer,
    pub(crate) extras: Extras,
    pub(crate) defaults: Defaults,
    pub(crate) pool: PoolBuilder,
    pub(crate) keepalive: Option<TcpKeepalive>,
    pub(crate) proxies: Option<Arc<Matcher>>,
    #[cfg(feature = "rustls-no-provider")]
    pub(crate) tls: crate::tls::Tls,
    #[cfg(feature = "serde")]
    pub(crate) applied: crate::settings::Applied,
    /// The first setting that was made and needs our pool.
    pub(crate) transport_setting: Option<&'static str>,
    /// The first other one that only a `Client` can apply.
    pub(crate) client_setting: Option<&'static str>,
}

impl ClientBuilder {
    pub(crate) fn new() -> Self {
        Self {
            layers: OutboundLayer::new(),
            extras: Extras::default(),
            defaults: Defaults::default(),
            pool: PoolBuilder::default(),
            keepalive: Some(TcpKeepalive::default()),
            proxies: None,
            #[cfg(feature = "rustls-no-provider")]
            tls: Default::default(),
            #[cfg(feature = "serde")]
            applied: Default::default(),
            transport_setting: None,
            client_setting: None,
        }
    }

    fn for_transport(self, setting: &'static str) -> Self {
        Self { transport_setting: self.transport_setting.or(Some(setting)), ..self }
    }

    fn for_client(self, setting: &'static str) -> Self {
        Self { client_setting: self.client_setting.or(Some(setting)), ..self }
    }

    /// Notes that code has changed a layer which a settings file can change too.
    fn changed(&mut self, _table: &'static str) {
        #[cfg(feature = "serde")]
        self.applied.changed_in_code(_table);
    }

    /// The deadline of each call, body included. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.deadline(|deadline| deadline.timeout(timeout))
    }

    /// Configures the deadline layer.
    pub fn deadline(mut self, configure: impl FnOnce(DeadlineLayer) -> DeadlineLayer) -> Self {
        self.changed("deadline");
        self.layers.own.deadline = configure(self.layers.own.deadline);
        self
    }

    /// Configures the limit layer. The default is 100 calls and sockets per route.
    pub fn limit(mut self, configure: impl FnOnce(RouteLimitLayer) -> RouteLimitLayer) -> Self {
        self.layers.limit = configure(self.layers.limit);
        self
    }

    /// Configures the retry layer.
    pub fn retry(
        mut self,
        configure: impl FnOnce(IdempotentRetryLayer) -> IdempotentRetryLayer,
    ) -> Self {
        self.changed("retry");
        self.layers.own.retry = configure(self.layers.own.retry);
        self
    }

    /// Configures the breaker, which is off until it is given a `failure_ratio`.
    pub fn breaker(
        mut self,
        configure: impl FnOnce(RouteBreakerLayer) -> RouteBreakerLayer,
    ) -> Self {
        self.changed("breaker");
        self.layers.breaker = Some(configure(self.layers.breaker.unwrap_or_default()));
        self
    }

    /// Configures the rate limit, which is off until it is given a `rate` or made `adaptive`.
    pub fn rate(mut self, configure: impl FnOnce(RouteRateLayer) -> RouteRateLayer) -> Self {
        self.changed("rate");
        self.layers.own.rate = Some(configure(self.layers.own.rate.unwrap_or_default()));
        self
    }

    /// Configures the metrics.
    pub fn metrics(mut self, configure: impl FnOnce(PoolMetrics) -> PoolMetrics) -> Self {
        self.layers.metrics = configure(self.layers.metrics);
        self
    }

    /// What a request's URL is appended to, if it is only a path.
    #[track_caller]
    pub fn base_url(self, url: impl AsRef<str>) -> Self {
        or_panic(self.try_base_url(url))
    }

    /// [`base_url`](Self::base_url), with an error in place of the panic.
    pub fn try_base_url(mut self, url: impl AsRef<str>) -> Result<Self, InvalidSetting> {
        let invalid = |problem: String| InvalidSetting::new("base_url", problem);
        let mut url = Url::parse(url.as_ref()).map_err(|error| invalid(error.to_string()))?;
        if !matches!(url.scheme(), "http" | "https") || url.query().is_some() {
            return Err(invalid("must begin with http:// or https://, and have no query".into()));
        }
        url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
        self.defaults.base_url = Some(url);
        Ok(self.for_client("base_url"))
    }

    /// Adds a header to every request that lacks it, whatever its host. `User-Agent` has a default.
    #[track_caller]
    pub fn default_header(
        self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Self {
        or_panic(self.try_default_header(name, value))
    }

    /// [`default_header`](Self::default_header), with an error in place of the panic.
    pub fn try_default_header(
        mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Result<Self, InvalidSetting> {
        let invalid = |problem: String| InvalidSetting::new("default_header", problem);
        let name = name.try_into().map_err(|_| invalid("the name is invalid".into()))?;
        let value =
            value.try_into().map_err(|_| invalid(format!("the value of `{name}` is invalid")))?;
        self.defaults
            .headers
            .try_insert(name, value)
            .map_err(|error| invalid(error.to_string()))?;
        Ok(self.for_client("default_header"))
    }

    /// The most bytes that `bytes`, `text` and `json` of a [`Response`](crate::Response) read. The
    /// default is 16 MiB.
    pub fn max_response_size(mut self, bytes: usize) -> Self {
        self.defaults.max_response_size = bytes;
        self.for_client("max_response_size")
    }

    /// Puts `layer` above all of ours, where it sees each call once. The first is outermost.
    pub fn layer(
        mut self,
        layer: impl Layer<BoxService, Service: HttpService + Sync> + Send + Sync + 'static,
    ) -> Self {
        self.extras.per_call.push(layer);
        self.for_client("layer")
    }

    /// Puts `layer` below all of ours, where it sees each attempt as it leaves: the place for a
    /// signer. The first is outermost.
    pub fn attempt_layer(
        mut self,
        layer: impl Layer<BoxService, Service: HttpService + Sync> + Send + Sync + 'static,
    ) -> Self {
        self.extras.per_attempt.push(layer);
        self.for_client("attempt_layer")
    }

    /// Follows up to `max` redirects within the call's deadline, and returns the next as it is.
    ///
    /// Credentials and cookies do not go to another origin. A body is sent again, as 307 and 308
    /// ask, only if it is in memory.
    #[cfg(feature = "redirects")]
    pub fn follow_redirects(mut self, max: usize) -> Self {
        use tower_http::follow_redirect::FollowRedirectLayer;
        use tower_http::follow_redirect::policy::{
            FilterCredentials, Limited, PolicyExt, clone_body_fn,
        };
        use tower_outbound_core::{Error, RequestBody};
        let copy =
            clone_body_fn(|body: &RequestBody| body.as_bytes().cloned().map(RequestBody::from));
        let policy = Limited::new(max).and::<_, RequestBody, Error>(FilterCredentials::new());
        self.extras
            .between
            .push(FollowRedirectLayer::with_policy(policy.and::<_, RequestBody, Error>(copy)));
        self.for_client("follow_redirects")
    }

    /// Asks for gzip, deflate and Brotli, and decodes them. Size caps count the decoded bytes.
    #[cfg(feature = "decompression")]
    pub fn decompress(mut self) -> Self {
        self.extras.between.push(tower_http::decompression::DecompressionLayer::new());
        self.for_client("decompress")
    }

    /// Configures the pool: where addresses come from, and how restarts and outages are met.
    pub fn pool(mut self, configure: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Self {
        self.pool = configure(self.pool);
        self.for_transport("pool")
    }

    /// Configures HTTP/1.1 and HTTP/2: `http2_only`, window sizes, pings and the like.
    pub fn hyper(self, configure: impl FnOnce(&mut HyperBuilder) -> &mut HyperBuilder) -> Self {
        self.for_transport("hyper").pool(|pool| pool.hyper(configure))
    }

    /// Changes TCP keepalive, or turns it off. With a connector of your own, set it there.
    #[track_caller]
    pub fn tcp_keepalive(self, keepalive: Option<TcpKeepalive>) -> Self {
        or_panic(self.try_tcp_keepalive(keepalive))
    }

    /// [`tcp_keepalive`](Self::tcp_keepalive), with an error in place of the panic.
    pub fn try_tcp_keepalive(
        mut self,
        keepalive: Option<TcpKeepalive>,
    ) -> Result<Self, InvalidSetting> {
        let is_too_short =
            |it: &TcpKeepalive| it.after.min(it.interval).as_secs() == 0 || it.probes == 0;
        if keepalive.as_ref().is_some_and(is_too_short) {
            return Err(InvalidSetting::new(
                "tcp_keepalive",
                "needs times of at least 1 s, and a probe",
            ));
        }
        self.keepalive = keepalive;
        Ok(self.for_transport("tcp_keepalive"))
    }

    /// Uses the proxies in `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`.
    pub fn proxy_from_env(self) -> Self {
        self.proxy(Matcher::from_env())
    }

    /// Uses the HTTP or SOCKS5 proxies that hyper-util's `proxies` names.
    pub fn proxy(mut self, proxies: Matcher) -> Self {
        self.proxies = Some(Arc::new(proxies));
        self.for_transport("proxy")
    }
}

#[cfg(feature = "rustls-no-provider")]
impl ClientBuilder {
    /// Uses `config` for HTTPS, in place of the platform's roots. If it names no ALPN protocols,
    /// HTTP/2 and HTTP/1.1 are offered.
    #[track_caller]
    pub fn tls_config(self, config: rustls::ClientConfig) -> Self {
        or_panic(self.try_tls_config(config))
    }

    /// [`tls_config`](Self::tls_config), with an error in place of the panic.
    pub fn try_tls_config(mut self, config: rustls::ClientConfig) -> Result<Self, InvalidSetting> {
        self.tls.set_config(config)?;
        Ok(self.for_transport("tls_config"))
    }

    /// Trusts the certificates in `pem`, such as a private CA's, beside the platform's roots.
    pub fn root_certificates(mut self, pem: impl AsRef<[u8]>) -> Result<Self, InvalidSetting> {
        self.tls.add_roots(pem.as_ref())?;
        Ok(self.for_transport("root_certificates"))
    }

    /// Presents a certificate chain to servers that ask for one. It and its key are in PEM form.
    pub fn client_certificate(
        mut self,
        chain: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Self, InvalidSetting> {
        self.tls.set_identity(chain.as_ref(), key.as_ref())?;
        Ok(self.for_transport("client_certificate"))
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("ClientBuilder");
        out.field("layers", &self.layers).field("pool", &self.pool).finish_non_exhaustive()
    }
}
