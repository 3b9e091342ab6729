//! From a builder to a client, or to a layer.

use std::sync::Arc;

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::Connection;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use tower::ServiceExt;
use tower::util::MapRequestLayer;
use tower_outbound_connect::internal::is_plain;
use tower_outbound_core::kit::or_panic;
use tower_outbound_core::{BoxError, HttpService, InvalidSetting};
use tower_outbound_pool::DialAddress;
use tower_service::Service;

use crate::extras::{Bottom, erase};
use crate::proxy::{ViaProxy, authorize};
use crate::{Client, ClientBuilder, OutboundLayer, TcpKeepalive, tcp};

impl ClientBuilder {
    /// Builds the client. With a `rustls` feature it speaks HTTPS too.
    pub fn build(mut self) -> Client {
        if !self.pool.has_resolver() {
            self.pool = self.pool.resolver(GaiResolver::new());
        }
        let keepalive = self.keepalive.replace(TcpKeepalive::default());
        self.build_with_connector(tcp::connector(keepalive))
    }

    /// Builds the client over any hyper connector: a proxy, a Unix socket, other TLS.
    ///
    /// The connector is asked for each request's host, and is trusted to add TLS for `https`. We
    /// add it instead if a TLS or proxy setting was made, if the connector returns a bare TCP
    /// stream, or if the [`pool`](Self::pool) has a resolver or addresses. In those last two
    /// cases the connector is asked for URIs such as `http://10.0.0.7:443`.
    ///
    /// To have DNS, TCP and TLS timed apart, build it with [`TimedResolver`](crate::TimedResolver)
    /// and [`TimedTcp`](crate::TimedTcp).
    ///
    /// # Panics
    ///
    /// If [`tcp_keepalive`](Self::tcp_keepalive) was changed, which only the connector could apply.
    #[track_caller]
    pub fn build_with_connector<C>(mut self, connector: C) -> Client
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
        let (limit, metrics) =
            (self.layers.limit.connector_layer(), self.layers.metrics.connector_layer());
        let mut pool =
            std::mem::take(&mut self.pool).connector_layer(limit).connector_layer(metrics);
        let is_tcp = pool.picks_addresses() || is_plain::<C::Response>();
        let lacks_tls = is_tcp || self.proxies.is_some();
        #[cfg(feature = "rustls-no-provider")]
        let lacks_tls = lacks_tls || self.tls.is_set();
        if !lacks_tls {
            return self.finish(Bottom::Pool(pool.build(connector)));
        }
        if let Some(proxies) = self.proxies.clone() {
            let matcher = Arc::clone(&proxies);
            pool = pool.leave_to_connector(move |uri| matcher.intercept(uri).is_some());
            self.extras
                .per_attempt
                .push(MapRequestLayer::new(move |request| authorize(&proxies, request)));
        }
        let connector =
            connector.map_request(if is_tcp { without_tls } else { std::convert::identity });
        let connector =
            DialAddress::new(connector.map_err(Into::<BoxError>::into as fn(C::Error) -> BoxError));
        let connector = ViaProxy { connector, proxies: self.proxies.clone() };
        #[cfg(feature = "rustls-no-provider")]
        let pool = match std::mem::take(&mut self.tls).into_config() {
            Ok(config) => pool.build(hyper_rustls::HttpsConnector::from((connector, config))),
            Err(problem) => pool.refuse_https(problem).build(connector),
        };
        #[cfg(not(feature = "rustls-no-provider"))]
        let pool =
            pool.refuse_https("https needs one of the `rustls` features".into()).build(connector);
        self.finish(Bottom::Pool(pool))
    }

    /// Builds the client over any tower service in place of the pool, such as a test's mock.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let mock = tower::service_fn(async |_| http::Response::builder().body("[1]".to_string()));
    /// let client = tower_outbound::Client::builder().build_with_service(mock);
    /// let response = client.get_url("https://api.test/items").send().await.unwrap();
    /// assert_eq!(response.json::<Vec<u8>>().await.unwrap(), [1]);
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// If a setting was made for connections, which it does not have.
    #[track_caller]
    pub fn build_with_service(self, service: impl HttpService + Sync) -> Client {
        or_panic(refuse(
            self.transport_setting,
            "applies only to a client that makes its own connections",
        ));
        self.finish(Bottom::Service(erase(service)))
    }

    #[track_caller]
    fn finish(self, bottom: Bottom) -> Client {
        let layers = or_panic(self.finished_layers());
        Client::from_parts(self, layers, bottom)
    }

    fn finished_layers(&self) -> Result<OutboundLayer, InvalidSetting> {
        #[cfg(feature = "serde")]
        return self.applied.with_lanes(self.layers.clone());
        #[cfg(not(feature = "serde"))]
        Ok(self.layers.clone())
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
        let problem = "applies only to a `Client`, so make it on the service that the layers wrap";
        refuse(self.transport_setting.or(self.client_setting), problem)?;
        self.finished_layers()
    }
}

fn refuse(setting: Option<&str>, problem: &str) -> Result<(), InvalidSetting> {
    setting.map_or(Ok(()), |name| Err(InvalidSetting::new(name, problem)))
}

/// The same host and port under `http`, so that a connector neither refuses it nor adds TLS too.
fn without_tls(uri: Uri) -> Uri {
    let plain = uri.host().filter(|_| uri.scheme_str() == Some("https"));
    plain
        .and_then(|host| format!("http://{host}:{}", uri.port_u16().unwrap_or(443)).parse().ok())
        .unwrap_or(uri)
}
