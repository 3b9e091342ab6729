//! What a client adds to each request.

use base64::Engine;
use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, Uri};
use percent_encoding::percent_decode_str;
use url::Url;

const AGENT: &str = concat!("tower-outbound/", env!("CARGO_PKG_VERSION"));

#[derive(Clone)]
pub(crate) struct Defaults {
    pub(crate) headers: HeaderMap,
    /// Its path ends in a slash.
    pub(crate) base_url: Option<Url>,
    pub(crate) max_response_size: usize,
}

impl Default for Defaults {
    fn default() -> Self {
        let headers = HeaderMap::from_iter([(USER_AGENT, HeaderValue::from_static(AGENT))]);
        Self { headers, base_url: None, max_response_size: 16 << 20 }
    }
}

/// `credentials` are a user, a colon and a password.
pub(crate) fn basic_auth(credentials: &[u8]) -> HeaderValue {
    let encoded = base64::engine::general_purpose::STANDARD.encode(credentials);
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is ASCII");
    value.set_sensitive(true);
    value
}

impl Defaults {
    /// `text` as an absolute URL, or else as a path below the base URL.
    pub(crate) fn resolve(&self, text: &str) -> Result<Url, String> {
        match (Url::parse(text), &self.base_url) {
            (Ok(url), _) if url.has_host() => Ok(url),
            // With the dot, no path can be read as a scheme or a host.
            (Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase), Some(base)) => base
                .join(&format!("./{}", text.trim().trim_start_matches('/')))
                .map_err(|it| it.to_string()),
            (Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase), None) => {
                Err("the URL needs a scheme and a host, or the client a base URL".into())
            }
            (Err(error), _) => Err(error.to_string()),
        }
    }

    /// A header that the request has is left alone.
    #[inline]
    pub(crate) fn apply<B>(&self, request: &mut Request<B>) {
        if self.base_url.is_some() && request.uri().authority().is_none() {
            let absolute = self.resolve(&request.uri().to_string()).ok();
            absolute
                .and_then(|url| Uri::try_from(url.as_str()).ok())
                .into_iter()
                .for_each(|uri| *request.uri_mut() = uri);
        }
        let authority = request.uri().authority().map_or("", |it| it.as_str());
        if let Some(at) = authority.bytes().rposition(|byte| byte == b'@') {
            let user_info = &authority[..at];
            let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
            let value =
                basic_auth(&percent_decode_str(&format!("{user}:{password}")).collect::<Vec<_>>());
            _ = request
                .headers_mut()
                .try_entry(AUTHORIZATION)
                .map(|entry| entry.or_try_insert(value).map(drop));
        }
        for name in self.headers.keys() {
            if !request.headers().contains_key(name) {
                self.headers
                    .get_all(name)
                    .iter()
                    .for_each(|value| _ = request.headers_mut().try_append(name, value.clone()));
            }
        }
    }
}
