use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper_util::client::legacy::connect::dns::Name;
use tower::Service;

/// Resolves every name to 127.0.0.1, slowly. Names under `.invalid` fail.
#[derive(Clone, Copy, Debug)]
pub struct FakeResolver(pub Duration);

impl Service<Name> for FakeResolver {
    type Response = std::iter::Once<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let delay = self.0;
        Box::pin(async move {
            tokio::time::sleep(delay).await;
            if name.as_str().ends_with(".invalid") {
                return Err(io::Error::other("no such host"));
            }
            Ok(std::iter::once(([127, 0, 0, 1], 0).into()))
        })
    }
}
