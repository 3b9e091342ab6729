//! The TLS settings of a client.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};
use tower_outbound_core::InvalidSetting;

const NO_PROVIDER: &str =
    "rustls has no crypto provider: install one, or turn on the `rustls` or `rustls-ring` feature";

#[derive(Clone, Default)]
pub(crate) struct Tls {
    config: Option<ClientConfig>,
    roots: Vec<CertificateDer<'static>>,
    identity: Option<Arc<CertifiedKey>>,
}

/// The program's own choice comes first.
fn provider() -> Option<Arc<CryptoProvider>> {
    #[cfg(feature = "rustls")]
    let built_in = Some(rustls::crypto::aws_lc_rs::default_provider());
    #[cfg(all(feature = "rustls-ring", not(feature = "rustls")))]
    #[allow(deprecated, reason = "the user has chosen it")]
    let built_in = Some(rustls::crypto::ring::default_provider());
    #[cfg(not(any(feature = "rustls", feature = "rustls-ring")))]
    let built_in = None;
    CryptoProvider::get_default().cloned().or(built_in.map(Arc::new))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem)
        .collect::<Result<_, _>>()
        .map_err(|it| it.to_string())?;
    if all.is_empty() { Err("holds no certificate in PEM form".into()) } else { Ok(all) }
}

impl Tls {
    pub(crate) fn is_set(&self) -> bool {
        self.config.is_some() || !self.roots.is_empty() || self.identity.is_some()
    }

    /// A whole configuration and parts of one cannot both apply.
    fn check(&self, setting: &str) -> Result<(), InvalidSetting> {
        if self.config.is_some() && (!self.roots.is_empty() || self.identity.is_some()) {
            return Err(InvalidSetting::new(
                setting,
                "`tls_config` must hold the certificates itself",
            ));
        }
        Ok(())
    }

    pub(crate) fn set_config(&mut self, config: ClientConfig) -> Result<(), InvalidSetting> {
        self.config = Some(config);
        self.check("tls_config")
    }

    pub(crate) fn add_roots(&mut self, pem: &[u8]) -> Result<(), InvalidSetting> {
        let invalid = |problem| InvalidSetting::new("root_certificates", problem);
        for root in certificates(pem).map_err(invalid)? {
            RootCertStore::empty().add(root.clone()).map_err(|error| invalid(error.to_string()))?;
            self.roots.push(root);
        }
        self.check("root_certificates")
    }

    pub(crate) fn set_identity(&mut self, chain: &[u8], key: &[u8]) -> Result<(), InvalidSetting> {
        let invalid = |problem| InvalidSetting::new("client_certificate", problem);
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| invalid("holds no private key in PEM form".into()))?;
        let provider = provider().ok_or_else(|| invalid(NO_PROVIDER.into()))?;
        let identity =
            CertifiedKey::from_der(certificates(chain).map_err(invalid)?, key, &provider);
        self.identity = Some(Arc::new(identity.map_err(|error| invalid(error.to_string()))?));
        self.check("client_certificate")
    }

    /// The configuration, or why no `https` call could work.
    pub(crate) fn into_config(mut self) -> Result<ClientConfig, String> {
        let mut config = self.config.take().map_or_else(|| self.with_platform_roots(), Ok)?;
        if config.alpn_protocols.is_empty() {
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        }
        Ok(config)
    }

    fn with_platform_roots(self) -> Result<ClientConfig, String> {
        let (mut roots, platform) =
            (RootCertStore::empty(), rustls_native_certs::load_native_certs());
        roots.add_parsable_certificates(platform.certs.into_iter().chain(self.roots));
        if roots.is_empty() {
            let cause =
                platform.errors.first().map_or("the system has none".into(), ToString::to_string);
            return Err(format!("no root certificates were loaded: {cause}"));
        }
        let builder = ClientConfig::builder_with_provider(provider().ok_or(NO_PROVIDER)?);
        let builder = builder
            .with_safe_default_protocol_versions()
            .map_err(|it| it.to_string())?
            .with_root_certificates(roots);
        Ok(match self.identity {
            Some(identity) => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            None => builder.with_no_client_auth(),
        })
    }
}
