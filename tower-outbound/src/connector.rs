//! The connector of a client that was not given one.

use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;

/// When the kernel probes a silent connection, so that it notices a peer that has vanished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpKeepalive {
    /// The silence before the first probe. The default is 15 s.
    pub after: Duration,
    /// The time between probes. The default is 5 s.
    pub interval: Duration,
    /// How many may go unanswered. The default is 3.
    pub probes: u32,
}

impl Default for TcpKeepalive {
    fn default() -> Self {
        Self { after: Duration::from_secs(15), interval: Duration::from_secs(5), probes: 3 }
    }
}

pub(crate) fn tcp(keepalive: Option<TcpKeepalive>) -> HttpConnector {
    let mut http = HttpConnector::new();
    http.set_nodelay(true);
    http.set_keepalive(keepalive.map(|it| it.after));
    http.set_keepalive_interval(keepalive.map(|it| it.interval));
    http.set_keepalive_retries(keepalive.map(|it| it.probes));
    http
}

#[cfg(feature = "rustls")]
pub(crate) fn https<C>(
    tcp: C,
    config: Option<rustls::ClientConfig>,
) -> hyper_rustls::HttpsConnector<C> {
    let mut config = config.unwrap_or_else(platform_config);
    if config.alpn_protocols.is_empty() {
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    }
    (tcp, config).into()
}

#[cfg(feature = "rustls")]
fn platform_config() -> rustls::ClientConfig {
    use std::sync::Arc;

    use rustls::crypto::{CryptoProvider, aws_lc_rs};

    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let provider = CryptoProvider::get_default()
        .cloned()
        .unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
    rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the crypto provider supports TLS 1.2 or 1.3")
        .with_root_certificates(roots)
        .with_no_client_auth()
}
