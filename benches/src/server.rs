//! A server that reads each request and keeps nothing.

use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;

use crate::memory::Payload;

/// The length of the response to `/large`.
pub const LARGE: usize = 64 << 20;

/// Listens on loopback, and returns its URL.
pub async fn start() -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}", listener.local_addr().expect("a bound socket"));
    let large = Bytes::from(vec![7; LARGE]);
    let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
        let body = if request.uri().path() == "/large" {
            large.clone()
        } else {
            Bytes::from_static(b"{\"ok\":true}")
        };
        async move {
            _ = testkit::drain(request.into_body()).await;
            Ok::<_, Infallible>(Response::new(Payload::new(body)))
        }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            _ = socket.set_nodelay(true);
            let service = service.clone();
            tokio::spawn(async move {
                auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(socket), service)
                    .await
            });
        }
    });
    url
}
