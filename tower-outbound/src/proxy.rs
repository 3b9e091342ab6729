//! Sends dials through the proxies that a matcher names.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::PROXY_AUTHORIZATION;
use http::uri::Scheme;
use http::{Request, Uri};
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use tower::ServiceExt;
use tower_outbound_connect::SocketIo;
use tower_outbound_core::{BoxError, RequestBody};
use tower_service::Service;

/// An `http` request goes to an HTTP proxy as it is, and so must carry the credentials itself.
pub(crate) fn authorize(
    proxies: &Matcher,
    mut request: Request<RequestBody>,
) -> Request<RequestBody> {
    let is_http = |uri: &Uri| uri.scheme() == Some(&Scheme::HTTP);
    let proxy =
        Some(request.uri()).filter(|uri| is_http(uri)).and_then(|uri| proxies.intercept(uri));
    if let Some(credentials) =
        proxy.as_ref().filter(|it| is_http(it.uri())).and_then(|it| it.basic_auth())
    {
        _ = request.headers_mut().try_insert(PROXY_AUTHORIZATION, credentials.clone());
    }
    request
}

#[derive(Clone)]
pub(crate) struct ViaProxy<C> {
    pub(crate) connector: C,
    pub(crate) proxies: Option<Arc<Matcher>>,
}

impl<C, T> Service<Uri> for ViaProxy<C>
where
    C: Service<Uri, Response = SocketIo<T>, Error = BoxError, Future: Send + 'static>
        + Clone
        + Send
        + 'static,
    T: Read + Write + Unpin + Send + 'static,
{
    type Response = SocketIo<T>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<SocketIo<T>, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (connector, proxy) =
            (self.connector.clone(), self.proxies.as_ref().and_then(|it| it.intercept(&uri)));
        Box::pin(async move {
            let Some(proxy) = proxy else { return connector.oneshot(uri).await };
            let address = proxy.uri().clone();
            match address.scheme_str() {
                Some("http") if uri.scheme() == Some(&Scheme::HTTP) => {
                    Ok(connector.oneshot(address).await?.proxied())
                }
                Some("http") => {
                    let tunnel = Tunnel::new(address, connector);
                    Ok(proxy
                        .basic_auth()
                        .cloned()
                        .into_iter()
                        .fold(tunnel, Tunnel::with_auth)
                        .oneshot(uri)
                        .await?)
                }
                Some(scheme @ ("socks5" | "socks5h")) => {
                    let (host, port) =
                        (address.host().unwrap_or_default(), address.port_u16().unwrap_or(1080));
                    let socks = SocksV5::new(
                        format!("http://{host}:{port}").parse()?,
                        WithIoError(connector),
                    );
                    let socks = proxy.raw_auth().into_iter().fold(socks, |it, (user, password)| {
                        it.with_auth(user.into(), password.into())
                    });
                    Ok(socks.local_dns(scheme == "socks5").oneshot(uri).await?)
                }
                _ => Err(io::Error::new(
                    io::ErrorKind::Unsupported,
                    "a proxy's URL must begin with http, socks5 or socks5h",
                )
                .into()),
            }
        })
    }
}

/// hyper-util's SOCKS connector cannot wrap one whose error is boxed.
#[derive(Clone)]
struct WithIoError<C>(C);

impl<C: Service<Uri, Error = BoxError, Future: Send + 'static>> Service<Uri> for WithIoError<C> {
    type Response = C::Response;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<C::Response>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_ready(cx).map_err(io::Error::other)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let dial = self.0.call(uri);
        Box::pin(async move { dial.await.map_err(io::Error::other) })
    }
}
