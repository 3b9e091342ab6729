//! Putting a request into the form that its connection needs.

use http::header::HOST;
use http::uri::{Authority, Parts, Scheme};
use http::{HeaderValue, Method, Request, Uri, Version};

/// Refuses what cannot be sent, and gives a bare CONNECT target a scheme.
#[inline]
pub(crate) fn check<B>(request: &mut Request<B>) -> Result<(), &'static str> {
    let is_connect = request.method() == Method::CONNECT;
    match request.version() {
        Version::HTTP_10 if is_connect => return Err("HTTP/1.0 has no CONNECT"),
        Version::HTTP_10 | Version::HTTP_11 | Version::HTTP_2 => {}
        _ => return Err("only HTTP/1.0, HTTP/1.1 and HTTP/2 are spoken"),
    }
    let uri = request.uri();
    match (uri.scheme(), uri.authority()) {
        (Some(_), Some(_)) => Ok(()),
        (None, Some(authority)) if is_connect => {
            let scheme =
                if authority.port_u16() == Some(443) { Scheme::HTTPS } else { Scheme::HTTP };
            let uri =
                Uri::builder().scheme(scheme).authority(authority.clone()).path_and_query("/");
            *request.uri_mut() =
                uri.build().map_err(|_| "the CONNECT target is no host and port")?;
            Ok(())
        }
        _ => Err("the URI needs a scheme and a host"),
    }
}

/// The `Host` header for `uri`, which leaves out the scheme's default port.
pub(crate) fn host_header(uri: &Uri) -> HeaderValue {
    let default = if matches!(uri.scheme_str(), Some("https" | "wss")) { 443 } else { 80 };
    let host = uri.host().unwrap_or_default();
    let value = match uri.port_u16().filter(|port| *port != default) {
        Some(port) => HeaderValue::try_from(format!("{host}:{port}")),
        None => HeaderValue::from_str(host),
    };
    value.expect("a URI's host is a valid header value")
}

/// What was changed, so that a request that is handed back can go out on another connection.
pub(crate) struct Original {
    uri: Option<Uri>,
    version: Version,
    host: Option<Option<HeaderValue>>,
}

impl Original {
    pub(crate) fn restore<B>(self, request: &mut Request<B>) {
        *request.version_mut() = self.version;
        self.uri.into_iter().for_each(|uri| *request.uri_mut() = uri);
        match self.host {
            Some(Some(host)) => _ = request.headers_mut().try_insert(HOST, host),
            Some(None) => _ = request.headers_mut().remove(HOST),
            None => {}
        }
    }
}

/// `host` is added unless there is one. Only a proxy is sent the whole URI.
#[inline]
pub(crate) fn for_http1<B>(
    request: &mut Request<B>,
    host: Option<HeaderValue>,
    is_proxied: bool,
) -> Original {
    let mut original = Original { uri: None, version: request.version(), host: None };
    *request.version_mut() = original.version.min(Version::HTTP_11);
    if let (Some(host), Ok(http::header::Entry::Vacant(entry))) =
        (host, request.headers_mut().try_entry(HOST))
    {
        original.host = entry.try_insert(host).ok().map(|_| None);
    }
    let mut target = Parts::default();
    if request.method() == Method::CONNECT {
        target.authority = request.uri().authority().cloned();
    } else if is_proxied {
        return original;
    } else {
        target.path_and_query = request.uri().path_and_query().filter(|it| *it != "/").cloned();
    }
    let is_root = target.authority.is_none() && target.path_and_query.is_none();
    let target =
        if is_root { Uri::default() } else { Uri::from_parts(target).expect("one part of a URI") };
    original.uri = Some(std::mem::replace(request.uri_mut(), target));
    original
}

/// A `Host` header becomes `:authority`, since a server must refuse a request in which they differ.
#[inline]
pub(crate) fn for_http2<B>(request: &mut Request<B>) -> Original {
    let mut original = Original { uri: None, version: request.version(), host: None };
    let host = request.headers().get(HOST).and_then(|it| Authority::try_from(it.as_bytes()).ok());
    if let Some(host) = host.filter(|it| !it.as_str().contains('@')) {
        let mut parts = request.uri().clone().into_parts();
        parts.authority = Some(host);
        let uri = Uri::from_parts(parts).expect("it had an authority before");
        original.uri = Some(std::mem::replace(request.uri_mut(), uri));
        original.host = Some(request.headers_mut().remove(HOST));
    }
    original
}
