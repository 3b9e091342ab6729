use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use http::Uri;
use serde::Deserialize;
use tower_outbound::Settings;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {
    #[serde(default = "loopback")]
    pub(crate) listen: SocketAddr,
    /// The most time that a caller can ask for.
    #[serde(default = "half_a_minute", with = "humantime_serde")]
    pub(crate) max_timeout: Duration,
    /// By path prefix.
    pub(crate) upstreams: BTreeMap<String, BaseUrl>,
    #[serde(default)]
    pub(crate) client: Settings,
}

fn loopback() -> SocketAddr {
    ([127, 0, 0, 1], 8080).into()
}

fn half_a_minute() -> Duration {
    Duration::from_secs(30)
}

/// An absolute URL without a trailing slash.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct BaseUrl(pub(crate) String);

impl TryFrom<String> for BaseUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let uri = text.trim().parse::<Uri>().ok();
        let uri = uri.filter(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none()
        });
        let uri = uri.ok_or("expected a URL such as http://localhost:8081, with no query")?;
        Ok(Self(uri.to_string().trim_end_matches('/').into()))
    }
}
