//! A private CA, client certificates, and a system with no roots.

#![cfg(feature = "rustls")]

use std::sync::Arc;

use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use testkit::{Dialer, Upstream, ms};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_outbound::Client;

#[tokio::test]
async fn a_private_ca_and_a_client_certificate_are_a_line_each() {
    let [server, own] = ["api.test", "client.test"]
        .map(|name| rcgen::generate_simple_self_signed([name.into()]).unwrap());
    let (provider, mut roots) =
        (Arc::new(rustls::crypto::aws_lc_rs::default_provider()), rustls::RootCertStore::empty());
    roots.add(own.cert.der().clone()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .build()
        .unwrap();
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    let key = PrivatePkcs8KeyDer::from(server.signing_key.serialize_der()).into();
    let config = config
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![server.cert.der().clone()], key);
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
    let upstream = Upstream::raw(move |_, io| {
        let handshake = acceptor.accept(io);
        async move {
            let Ok(mut io) = handshake.await else { return };
            _ = io.read(&mut [0; 1024]).await;
            _ = io.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await;
        }
    });
    let trusting = Client::builder()
        .retry(|it| it.backoff(ms(1), ms(1)))
        .root_certificates(server.cert.pem())
        .unwrap();
    let known = trusting
        .clone()
        .client_certificate(own.cert.pem(), own.signing_key.serialize_pem())
        .unwrap();
    for (builder, is_ok) in [(known, true), (trusting.clone(), false)] {
        let client = builder.build_with_connector(Dialer::new(&upstream));
        assert_eq!(client.get_url("https://api.test").send().await.is_ok(), is_ok);
    }
    for (result, name) in [
        (Client::builder().root_certificates("no PEM"), "root_certificates"),
        (
            Client::builder()
                .client_certificate(own.cert.pem(), server.signing_key.serialize_pem()),
            "client_certificate",
        ),
        (trusting.try_tls_config(testkit::tls::client_config()), "tls_config"),
    ] {
        assert_eq!(result.unwrap_err().setting(), name);
    }
}
