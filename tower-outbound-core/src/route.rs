//! The key under which per-route state is kept.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::net::Ipv6Addr;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use foldhash::fast::RandomState;
use http::Uri;

use crate::setting::InvalidSetting;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// Where a call goes: scheme, host and port, or a name of your choice.
///
/// Every spelling of an origin gives the same route. User info, path and query are left out.
/// Requests with no host, as tonic's `Channel` takes them, share the route `(no host)`.
///
/// ```
/// # use tower_outbound_core::Route;
/// let a = Route::from_uri(&"http://Example.test/a".parse()?);
/// let b = Route::from_uri(&"http://user@example.test:80/b?c".parse()?);
/// assert_eq!(a, b);
/// assert_eq!(a.to_string(), "http://example.test:80");
/// # Ok::<(), http::uri::InvalidUri>(())
/// ```
#[derive(Clone)]
pub struct Route(Arc<Key>);

struct Key {
    text: Box<str>,
    hash: u64,
    origin: Option<Origin>,
}

struct Origin {
    host: std::ops::Range<usize>,
    port: Option<u16>,
}

impl Route {
    /// The route of `uri`.
    pub fn from_uri(uri: &Uri) -> Self {
        let Some(host) = uri.host() else {
            return Self::new("(no host)".into(), None);
        };
        let scheme = match (uri.scheme_str(), uri.port_u16()) {
            (Some(scheme), _) => scheme.to_ascii_lowercase(),
            // The authority form of CONNECT, completed as hyper-util does.
            (None, Some(443)) => "https".into(),
            (None, _) => "http".into(),
        };
        let port = uri.port_u16().or(match &*scheme {
            "http" | "ws" => Some(80),
            "https" | "wss" => Some(443),
            _ => None,
        });
        let host = match host.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
            Ok(address) => format!("[{address}]"),
            Err(_) => host.trim_end_matches('.').to_ascii_lowercase(),
        };
        let start = scheme.len() + "://".len();
        let origin = Origin { host: start..start + host.len(), port };
        let text = match port {
            Some(port) => format!("{scheme}://{host}:{port}"),
            None => format!("{scheme}://{host}"),
        };
        Self::new(text, Some(origin))
    }

    /// A route with a name of your choice, for a `route_by` function.
    ///
    /// The name shows in errors and labels. Control characters in it are escaped.
    pub fn named(name: impl AsRef<str>) -> Self {
        let mut text = String::new();
        for c in name.as_ref().chars() {
            if c.is_control() || c == '\\' {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        Self::new(text, None)
    }

    /// The normalised origin, or the name.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// The host, if this route is an origin.
    pub fn host(&self) -> Option<&str> {
        let origin = self.0.origin.as_ref()?;
        Some(&self.0.text[origin.host.clone()])
    }

    /// The port, if this route is an origin.
    pub fn port(&self) -> Option<u16> {
        self.0.origin.as_ref()?.port
    }

    /// The wildcards that cover this route, widest first: `https://*.test:443`, then
    /// `https://*.store.test:443`.
    pub(crate) fn wildcards(&self) -> impl DoubleEndedIterator<Item = Self> + '_ {
        let host = self.0.origin.as_ref().map_or(0..0, |origin| origin.host.clone());
        let (text, start) = (self.as_str(), host.start);
        let dots = text[host].rmatch_indices('.').map(move |(dot, _)| start + dot);
        dots.map(move |dot| Self::new(format!("{}*{}", &text[..start], &text[dot..]), None))
    }

    /// Whether it stands for every host below a name, as `https://*.store.test` does.
    pub fn is_wildcard(&self) -> bool {
        self.host().is_some_and(|host| host.starts_with("*."))
    }

    fn new(text: String, origin: Option<Origin>) -> Self {
        let hash = HASHER.hash_one(&text);
        Self(Arc::new(Key { text: text.into(), hash, origin }))
    }

    #[inline]
    pub(crate) fn hash_code(&self) -> u64 {
        self.0.hash
    }
}

/// `http` reads a port that it cannot parse as no port, which would mean the scheme's default.
pub(crate) fn has_usable_port(uri: &Uri) -> bool {
    let authority = uri.authority().map_or(&[][..], |authority| authority.as_str().as_bytes());
    match authority.iter().rposition(|byte| matches!(byte, b':' | b']' | b'@')) {
        Some(colon) if authority[colon] == b':' => {
            let port = &authority[colon + 1..];
            (port.len() < 5 && port.iter().all(u8::is_ascii_digit)) || uri.port_u16().is_some()
        }
        _ => true,
    }
}

impl PartialEq for Route {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.text == other.0.text
    }
}

impl Eq for Route {}

impl Hash for Route {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Route").field(&self.as_str()).finish()
    }
}

impl FromStr for Route {
    type Err = InvalidSetting;

    /// Reads an origin such as `https://api.test`. A bare host or a path is refused, since it would
    /// not match the calls that were meant.
    fn from_str(text: &str) -> Result<Self, InvalidSetting> {
        let invalid = |problem: String| {
            InvalidSetting::new("route", format!("{problem}; write it like https://api.test:8443"))
        };
        let uri = text.trim().parse::<Uri>().map_err(|error| invalid(error.to_string()))?;
        match (uri.scheme(), uri.host()) {
            (Some(_), Some(host)) if uri.path() != "/" => {
                Err(invalid(format!("that of `{host}` has a path, which only a lane can match")))
            }
            (Some(_), Some(host)) if host.strip_prefix("*.").unwrap_or(host).contains('*') => {
                Err(invalid(format!("`{host}` can have a `*` only as its whole first label")))
            }
            (Some(_), Some(_)) if !has_usable_port(&uri) => {
                Err(invalid("its port is not a number up to 65535".into()))
            }
            (Some(_), Some(_)) => Ok(Self::from_uri(&uri)),
            (None, Some(host)) => Err(invalid(format!("`{host}` has no scheme"))),
            (_, None) => Err(invalid("it has no host".into())),
        }
    }
}

/// A [`Route`], or the text of an origin such as `"https://api.test"`.
pub trait IntoRoute {
    /// Converts it.
    fn into_route(self) -> Result<Route, InvalidSetting>;
}

impl IntoRoute for Route {
    fn into_route(self) -> Result<Route, InvalidSetting> {
        Ok(self)
    }
}

impl<T: AsRef<str>> IntoRoute for T {
    fn into_route(self) -> Result<Route, InvalidSetting> {
        self.as_ref().parse()
    }
}
