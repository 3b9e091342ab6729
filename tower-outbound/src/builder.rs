use std::time::Duration;

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::Connection;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use tower_deadline::DeadlineLayer;
use tower_idempotent_retry::IdempotentRetryLayer;
use tower_outbound_core::kit::or_panic;
use tower_outbound_core::{BoxError, InvalidSetting};
use tower_outbound_pool::{DialAddress, HyperBuilder, Pool, PoolBuilder};
use tower_pool_metrics::PoolMetrics;
use tower_route_limit::RouteLimitLayer;
use tower_service::Service;

use crate::{Client, OutboundLayer, TcpKeepalive, connector};

/// Builds a [`Client`]. Each layer is configured with its own methods.
///
/// ```
/// # use std::time::Duration;
/// let client = tower_outbound::Client::builder()
///     .timeout(Duration::from_secs(2))
///     .limit(|limit| limit.limit(20).route("https://legacy.test", |route| route.limit(4)))
///     .retry(|retry| retry.attempts(2))
///     .build();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    pub(crate) layers: OutboundLayer,
    pub(crate) pool: PoolBuilder,
    keepalive: Option<TcpKeepalive>,
    /// The first setting that was made and needs a transport of ours.
    pub(crate) transport_setting: Option<&'static str>,
    #[cfg(feature = "rustls")]
    tls: Option<rustls::ClientConfig>,
}

impl ClientBuilder {
    pub(crate) fn new() -> Self {
        Self {
            layers: OutboundLayer::new(),
            pool: Pool::builder(),
            keepalive: Some(TcpKeepalive::default()),
            transport_setting: None,
            #[cfg(feature = "rustls")]
            tls: None,
        }
    }

    /// The deadline of each call, body included. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.deadline(|deadline| deadline.timeout(timeout))
    }

    /// Configures the deadline layer.
    pub fn deadline(mut self, configure: impl FnOnce(DeadlineLayer) -> DeadlineLayer) -> Self {
        self.layers.deadline = configure(self.layers.deadline);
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
        self.layers.retry = configure(self.layers.retry);
        self
    }

    /// Configures the metrics.
    pub fn metrics(mut self, configure: impl FnOnce(PoolMetrics) -> PoolMetrics) -> Self {
        self.layers.metrics = configure(self.layers.metrics);
        self
    }

    /// Configures the pool: where addresses come from, and how restarts and outages are met.
    pub fn pool(mut self, configure: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Self {
        self.pool = configure(self.pool);
        self.transport_setting.get_or_insert("pool");
        self
    }

    /// Configures HTTP/1.1 and HTTP/2: `http2_only`, window sizes, pings and the like.
    pub fn hyper(mut self, configure: impl FnOnce(&mut HyperBuilder) -> &mut HyperBuilder) -> Self {
        self.transport_setting.get_or_insert("hyper");
        self.pool(|pool| pool.hyper(configure))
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
        self.transport_setting.get_or_insert("tcp_keepalive");
        Ok(self)
    }

    /// Uses `config` for HTTPS, in place of the platform's roots. If it names no ALPN protocols,
    /// HTTP/2 and HTTP/1.1 are offered.
    #[cfg(feature = "rustls")]
    pub fn tls_config(mut self, config: rustls::ClientConfig) -> Self {
        self.tls = Some(config);
        self.transport_setting.get_or_insert("tls_config");
        self
    }

    /// Builds the client. With the `rustls` feature it speaks HTTPS too.
    pub fn build(mut self) -> Client {
        if !self.pool.has_resolver() {
            self.pool = self.pool.resolver(GaiResolver::new());
        }
        let keepalive = std::mem::replace(&mut self.keepalive, Some(TcpKeepalive::default()));
        self.build_with_connector(connector::tcp(keepalive))
    }

    /// Builds the client over any hyper connector: a proxy, a Unix socket, other TLS.
    ///
    /// The connector is asked for each request's host, and is trusted to add TLS for `https`. We
    /// add it instead if [`tls_config`](Self::tls_config) is set, if the connector returns a bare
    /// TCP stream, or if the [`pool`](Self::pool) has a resolver or addresses. In that last case
    /// the connector is asked for URIs such as `http://10.0.0.7:443`.
    ///
    /// To have DNS, TCP and TLS timed apart, build it with [`TimedResolver`](crate::TimedResolver)
    /// and [`TimedTcp`](crate::TimedTcp).
    ///
    /// # Panics
    ///
    /// If [`tcp_keepalive`](Self::tcp_keepalive) was changed, which only the connector could apply.
    #[track_caller]
    pub fn build_with_connector<C>(self, connector: C) -> Client
    where
        C: Service<Uri> + Clone + Send + Sync + 'static,
        C::Response: Read + Write + Connection + Unpin + Send + 'static,
        C::Error: Into<BoxError>,
        C::Future: Send,
    {
        if self.keepalive != Some(TcpKeepalive::default()) {
            panic!(
                "{}",
                InvalidSetting::new("tcp_keepalive", "must be made on your own connector")
            );
        }
        let layers = self.layers;
        let pool = (self.pool.connector_layer(layers.limit.connector_layer()))
            .connector_layer(layers.metrics.connector_layer());
        let lacks_tls =
            pool.picks_addresses() || tower_outbound_connect::internal::is_plain::<C::Response>();
        #[cfg(feature = "rustls")]
        let pool = match self.tls {
            None if !lacks_tls => pool.build(connector),
            tls => pool.build(connector::https(DialAddress::new(connector), tls)),
        };
        #[cfg(not(feature = "rustls"))]
        let pool = if lacks_tls {
            pool.plain().build(DialAddress::new(connector))
        } else {
            pool.build(connector)
        };
        Client::from_parts(layers, pool)
    }

    /// The layers with these settings, for a service of your own.
    ///
    /// # Panics
    ///
    /// If a setting was made that only a [`Client`] can apply, such as [`hyper`](Self::hyper).
    #[track_caller]
    pub fn into_layer(self) -> OutboundLayer {
        or_panic(self.try_into_layer())
    }

    /// [`into_layer`](Self::into_layer), with an error in place of the panic.
    pub fn try_into_layer(self) -> Result<OutboundLayer, InvalidSetting> {
        let problem =
            "applies only to a `Client`, so make it on the transport that the layers wrap";
        self.transport_setting
            .map_or(Ok(self.layers), |name| Err(InvalidSetting::new(name, problem)))
    }
}
