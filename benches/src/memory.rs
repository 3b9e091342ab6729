//! An upstream with no I/O, and requests for it.

use std::convert::Infallible;
use std::hint::black_box;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body::Body;
use http_body_util::Full;
use tower::Service;

/// The body of requests and responses.
pub type Payload = Full<Bytes>;

/// Reads the request body, is pending once, and answers with this status and a short body.
#[derive(Clone, Copy, Debug)]
pub struct Instant(pub StatusCode);

/// The upstream that always succeeds.
pub const OK: Instant = Instant(StatusCode::OK);

impl<B: Body> Service<Request<B>> for Instant {
    type Response = Response<Payload>;
    type Error = Infallible;
    type Future = PendingOnce;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> PendingOnce {
        let mut body = pin!(black_box(request).into_body());
        while !body.is_end_stream()
            && body.as_mut().poll_frame(&mut Context::from_waker(Waker::noop())).is_ready()
        {
        }
        PendingOnce { status: self.0, polled: false }
    }
}

/// The future of [`Instant`].
#[derive(Debug)]
pub struct PendingOnce {
    status: StatusCode,
    polled: bool,
}

impl Future for PendingOnce {
    type Output = Result<Response<Payload>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if !std::mem::replace(&mut self.polled, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut response = Response::new(Full::new(Bytes::from_static(b"{\"ok\":true}")));
        *response.status_mut() = self.status;
        Poll::Ready(Ok(response))
    }
}

/// Makes requests with `headers` headers and `body` bytes.
pub fn requests(
    method: Method,
    uri: Uri,
    headers: usize,
    body: usize,
) -> impl Fn(usize) -> Request<Payload> + Clone + Send + Sync + 'static {
    let usual = [
        ("accept", "application/json"),
        ("user-agent", "bench/1.0"),
        ("authorization", "Bearer 0123456789abcdef0123456789abcdef"),
        ("x-request-id", "8f14e45f-ceea-467f-a0e6-0c5e1c5b6c11"),
    ];
    let usual =
        usual.map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
    let more = (0..).map(|index| {
        (
            HeaderName::from_static(format!("x-extra-{index}").leak()),
            HeaderValue::from_static("some value"),
        )
    });
    let headers: HeaderMap = usual.into_iter().chain(more).take(headers).collect();
    let body = Bytes::from_static(vec![b'x'; body].leak());
    move |_| {
        let mut request = Request::new(Full::new(body.clone()));
        (*request.method_mut(), *request.uri_mut()) = (method.clone(), uri.clone());
        *request.headers_mut() = headers.clone();
        request
    }
}

/// Makes the usual request: a GET with four headers.
pub fn gets() -> impl Fn(usize) -> Request<Payload> + Clone + Send + Sync + 'static {
    requests(Method::GET, Uri::from_static("https://api.example.test/v1/items/42"), 4, 0)
}

/// The same, with a URI and header values that own their bytes, as those made at run time do.
pub fn parsed_gets() -> impl Fn(usize) -> Request<Payload> + Clone + Send + Sync + 'static {
    let get = gets();
    move |index| {
        let mut request = get(index);
        *request.uri_mut() = "https://api.example.test/v1/items/42".parse().expect("a URI");
        for value in request.headers_mut().values_mut() {
            *value = HeaderValue::from_bytes(value.as_bytes()).expect("a header value");
        }
        request
    }
}
