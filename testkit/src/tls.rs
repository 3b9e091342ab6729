//! A self-signed certificate for `api.test`, `localhost` and `127.0.0.1`.

use std::sync::{Arc, LazyLock};

use hyper_rustls::HttpsConnector;
use rcgen::{CertifiedKey, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

static IDENTITY: LazyLock<CertifiedKey<KeyPair>> = LazyLock::new(|| {
    rcgen::generate_simple_self_signed(["api.test", "localhost", "127.0.0.1"].map(String::from))
        .expect("valid names")
});

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn protocols(alpn: &[&str]) -> Vec<Vec<u8>> {
    alpn.iter().map(|protocol| protocol.as_bytes().to_vec()).collect()
}

pub(crate) fn acceptor(alpn: &[&str]) -> TlsAcceptor {
    let key = PrivatePkcs8KeyDer::from(IDENTITY.signing_key.serialize_der());
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("TLS 1.3")
        .with_no_client_auth();
    let mut config = builder
        .with_single_cert(vec![IDENTITY.cert.der().clone()], key.into())
        .expect("a matching key");
    config.alpn_protocols = protocols(alpn);
    Arc::new(config).into()
}

fn config_with(roots: RootCertStore) -> ClientConfig {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("TLS 1.3")
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = protocols(&["h2", "http/1.1"]);
    config
}

/// Trusts the certificate, and offers HTTP/2 and HTTP/1.1.
pub fn client_config() -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(IDENTITY.cert.der().clone()).expect("a valid certificate");
    config_with(roots)
}

/// Trusts nobody.
pub fn distrustful_config() -> ClientConfig {
    config_with(RootCertStore::empty())
}

/// TLS over `connector`, trusting the certificate.
pub fn connector<C>(connector: C) -> HttpsConnector<C> {
    (connector, client_config()).into()
}
