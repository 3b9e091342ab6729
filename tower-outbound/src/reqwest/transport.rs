//! From reqwest's types to those of `http`, and back below the layers.

use std::mem::swap;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Builder;
use http::{Extensions, Request, Response};
use http_body::Body;
use reqwest::{ResponseBuilderExt, Url};
use tower_deadline::Timeout;
use tower_outbound_core::{BoxError, Error, ErrorKind, Phase, RequestBody, Route};
use tower_service::Service;

use super::first_dial;

/// What travels beside the request, since `http`'s types would lose it.
#[derive(Clone)]
struct Original {
    url: Url,
    /// A body that is in memory. As a stream, reqwest could not follow a 307 with it.
    bytes: Option<Bytes>,
}

/// A request's own timeout replaces that of reqwest's builder. Ours is enforced above.
const NEVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

pub(super) fn invalid() -> Error {
    Error::unsent(ErrorKind::InvalidRequest, Route::named("an invalid URL"), Phase::Send)
}

pub(super) fn to_http(
    mut from: reqwest::Request,
    extensions: Extensions,
) -> Result<Request<RequestBody>, Error> {
    let (body, bytes) = match from.body_mut().take() {
        Some(body) if body.as_bytes().is_some() => (RequestBody::default(), Some(into_bytes(body))),
        body => (body.map(RequestBody::new).unwrap_or_default(), None),
    };
    let (mut head, ()) = Request::new(()).into_parts();
    head.uri = from.url().as_str().parse().map_err(|error| invalid().with_cause(error))?;
    (head.method, head.version) = (from.method().clone(), from.version());
    (head.headers, head.extensions) = (std::mem::take(from.headers_mut()), extensions);
    // The layers do not see those bytes, so the length is checked here and left to hyper.
    if let Some((bytes, stated)) =
        bytes.as_ref().and_then(|it| Some((it, head.headers.remove(CONTENT_LENGTH)?)))
        && stated.to_str().ok().and_then(|it| it.trim().parse().ok()) != Some(bytes.len())
    {
        let error = invalid().with_route(Route::from_uri(&head.uri));
        return Err(error.with_note("the body's length differs from the content-length header"));
    }
    head.extensions.insert(Arc::new(Original { url: from.url().clone(), bytes }));
    Ok(Request::from_parts(head, body))
}

/// A body that is in memory gives all of it in one frame, without waiting or copying.
fn into_bytes(body: reqwest::Body) -> Bytes {
    match pin!(body).poll_frame(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
        _ => Bytes::new(),
    }
}

pub(super) type Executing =
    Pin<Box<dyn Future<Output = Result<reqwest::Response, BoxError>> + Send>>;

/// Sends one attempt. Its errors hold no URL, which may hold secrets.
pub(super) type Execute = Arc<dyn Fn(reqwest::Request, &Extensions) -> Executing + Send + Sync>;

#[derive(Clone)]
pub(super) struct Transport(pub(super) Execute);

impl Transport {
    pub(super) fn of(client: reqwest::Client) -> Self {
        Self(Arc::new(move |request, _| {
            let pending = first_dial::watch(client.execute(request));
            Box::pin(async move { Ok(pending.await.map_err(reqwest::Error::without_url)?) })
        }))
    }
}

impl Service<Request<RequestBody>> for Transport {
    type Response = Response<reqwest::Body>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let (head, body) = request.into_parts();
        let call = body.attempt().expect("the layers give each request a record").clone();
        let original = head.extensions.get::<Arc<Original>>().expect("set by `to_http`");
        let mut request = reqwest::Request::new(head.method, original.url.clone());
        (*request.headers_mut(), *request.version_mut()) = (head.headers, head.version);
        *request.timeout_mut() = head.extensions.get::<Timeout>().map(|_| NEVER);
        *request.body_mut() = match &original.bytes {
            Some(bytes) => Some(bytes.clone().into()),
            None if body.is_end_stream() => None,
            None => {
                call.track_upload();
                Some(reqwest::Body::wrap(body))
            }
        };
        let pending = self.0(request, &head.extensions);
        Box::pin(async move {
            pending.await.map(with_url).map_err(|error| {
                let kind = match error.downcast_ref::<reqwest::Error>().filter(|it| it.is_timeout())
                {
                    Some(timeout) if timeout.is_connect() => ErrorKind::ConnectTimeout,
                    Some(_) => ErrorKind::AttemptTimeout,
                    None => return error,
                };
                call.error(kind).with_cause(error).into()
            })
        })
    }
}

fn with_url(response: reqwest::Response) -> Response<reqwest::Body> {
    let url = response.url().clone();
    let mut response = Response::from(response);
    // Only a builder can set the URL, so it is lent the response's extensions.
    let mut trade_extensions = |builder: &mut Builder| {
        swap(builder.extensions_mut().expect("nothing invalid was set"), response.extensions_mut());
    };
    let mut builder = Response::builder();
    trade_extensions(&mut builder);
    trade_extensions(&mut builder.url(url));
    response
}
