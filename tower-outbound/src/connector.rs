//! The connector of a client that was not given one.

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use tower_outbound_connect::{TimedResolver, TimedTcp};

type Tcp = TimedTcp<HttpConnector<TimedResolver<GaiResolver>>>;

pub(crate) fn tcp() -> Tcp {
    let mut http = HttpConnector::new_with_resolver(TimedResolver::new(GaiResolver::new()));
    http.set_nodelay(true);
    http.enforce_http(!cfg!(feature = "rustls"));
    TimedTcp::new(http)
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
