//! Makes sure that hyper puts on the wire what a request says, or that the request is refused.

use http::header::{CONTENT_LENGTH, TRAILER, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, Version};
use http_body::Body;

use crate::body::RequestBody;
use crate::route::has_usable_port;
use crate::router::host_and_port;

/// The error says why the request cannot be sent.
#[inline]
pub(crate) fn prepare(request: &mut Request<RequestBody>) -> Result<(), &'static str> {
    if !has_usable_port(request.uri()) {
        return Err("the port is not a number up to 65535");
    }
    if request.uri().authority().is_some_and(|it| it.as_str().as_bytes().contains(&b'@')) {
        remove_user_info(request.uri_mut()).ok_or("the authority has no host")?;
    }
    let is_chunked = || request.headers().contains_key(TRANSFER_ENCODING);
    match content_length(request.headers())?.filter(|_| !is_chunked()) {
        Some(length) if !request.body_mut().promise_length(length) => {
            Err("the body's length differs from the content-length header")
        }
        _ if request.body().is_end_stream() => Ok(()),
        _ if request.method() == Method::CONNECT && request.body().size_hint().lower() > 0 => {
            Err("a CONNECT request cannot have a body")
        }
        Some(_) => Ok(()),
        None => choose_framing(request),
    }
}

/// hyper would copy it into `:authority`, and into the request line for a proxy.
fn remove_user_info(uri: &mut Uri) -> Option<()> {
    let mut parts = uri.clone().into_parts();
    parts.authority = Some(host_and_port(uri).parse().ok()?);
    *uri = Uri::from_parts(parts).ok()?;
    Some(())
}

#[inline]
fn content_length(headers: &HeaderMap) -> Result<Option<u64>, &'static str> {
    let mut length = None;
    for value in headers.get_all(CONTENT_LENGTH) {
        for text in value.to_str().unwrap_or_default().split(',') {
            let parsed =
                text.trim().parse().ok().filter(|it| length.is_none_or(|known| known == *it));
            length = Some(parsed.ok_or("the content-length header is not one number")?);
        }
    }
    Ok(length)
}

/// Unless it is told to use chunks, hyper leaves out trailers after a body of known length, and the
/// whole of a GET's body of unknown length. Over HTTP/2 it ignores the header.
fn choose_framing(request: &mut Request<RequestBody>) -> Result<(), &'static str> {
    let is_sized = request.body().size_hint().exact().is_some();
    if request.version() < Version::HTTP_11 {
        return if is_sized { Ok(()) } else { Err("HTTP/1.0 needs the body's length in advance") };
    }
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let needs_chunks = if is_sized { request.headers().contains_key(TRAILER) } else { is_read };
    if needs_chunks {
        let entry = request.headers_mut().try_entry(TRANSFER_ENCODING);
        let chunked = HeaderValue::from_static("chunked");
        entry.ok().and_then(|it| it.or_try_insert(chunked).ok()).ok_or("too many headers")?;
    }
    Ok(())
}
