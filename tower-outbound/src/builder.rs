use std::time::Duration;

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::Connection;
use tower_deadline::DeadlineLayer;
use tower_idempotent_retry::IdempotentRetryLayer;
use tower_outbound_core::kit::or_panic;
use tower_outbound_core::{BoxError, InvalidSetting};
use tower_pool_metrics::PoolMetrics;
use tower_route_limit::RouteLimitLayer;
use tower_service::Service;

use crate::transport::{self, Transport};
use crate::{Client, OutboundLayer, connector};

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
    hyper: legacy::Builder,
    /// The first setting that was made and needs a transport of ours.
    transport_setting: Option<&'static str>,
    #[cfg(feature = "rustls")]
    tls: Option<rustls::ClientConfig>,
}

impl ClientBuilder {
    pub(crate) fn new() -> Self {
        Self {
            layers: OutboundLayer::new(),
            hyper: transport::default_builder(),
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

    /// Configures hyper-util's client: `http2_only`, window sizes, pings and the like.
    ///
    /// Its idle timeout is ignored; set that on the [`limit`](Self::limit).
    pub fn hyper(
        mut self,
        configure: impl FnOnce(&mut legacy::Builder) -> &mut legacy::Builder,
    ) -> Self {
        configure(&mut self.hyper);
        self.transport_setting.get_or_insert("hyper");
        self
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
    pub fn build(self) -> Client {
        self.build_with_connector(connector::tcp())
    }

    /// Builds the client over any hyper connector: a proxy, a Unix socket, other TLS.
    ///
    /// To have DNS, TCP and TLS timed apart, build it with [`TimedResolver`](crate::TimedResolver)
    /// and [`TimedTcp`](crate::TimedTcp).
    pub fn build_with_connector<C>(self, connector: C) -> Client
    where
        C: Service<Uri> + Clone + Send + Sync + 'static,
        C::Response: Read + Write + Connection + Unpin + Send + 'static,
        C::Error: Into<BoxError>,
        C::Future: Send,
    {
        #[cfg(feature = "rustls")]
        if self.tls.is_some() || tower_outbound_connect::internal::is_plain::<C::Response>() {
            let connector = connector::https(connector, self.tls.clone());
            return self.finish(connector);
        }
        self.finish(connector)
    }

    fn finish<C>(self, connector: C) -> Client
    where
        C: Service<Uri> + Clone + Send + Sync + 'static,
        C::Response: Read + Write + Connection + Unpin + Send + 'static,
        C::Error: Into<BoxError>,
        C::Future: Send,
    {
        let Self { layers, hyper, .. } = self;
        let transport = Transport::new(hyper, Duration::from_secs(3600), || {
            layers.connector(connector.clone())
        });
        Client::from_parts(layers, transport)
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
