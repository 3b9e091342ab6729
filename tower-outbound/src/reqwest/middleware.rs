//! The layers as a `reqwest_middleware::Middleware`.

use std::sync::Arc;

use futures_util::future::{Either, select};
use futures_util::stream::{self, StreamExt};
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use tokio::sync::{mpsc, oneshot};
use tower_layer::Layer;
use tower_outbound_core::{BoxError, InvalidSetting};
use tower_pool_metrics::PoolMetrics;

use super::transport::{Execute, Transport};
use super::{Stack, call, reqwest_layers};
use crate::shared_service::SharedService;
use crate::{ClientBuilder, OutboundLayer};

/// The layers, for a client that is built on reqwest-middleware, as generated API clients are.
///
/// ```
/// let layers = tower_outbound::Client::builder().into_middleware()?;
/// let reqwest = reqwest::Client::builder().retry(reqwest::retry::never()).build()?;
/// let client = reqwest_middleware::ClientBuilder::new(reqwest).with(layers).build();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Middleware that comes after it sees each attempt. It sees no dials, so a write without an
/// idempotency key is never resent. A failure is a `Middleware` error that downcasts to
/// [`Error`](crate::Error).
#[derive(Clone)]
pub struct ReqwestMiddleware(Arc<(OutboundLayer, Stack)>);

impl ClientBuilder {
    /// The layers as middleware. Settings for connections belong on reqwest's builder, and are
    /// refused here.
    pub fn into_middleware(self) -> Result<ReqwestMiddleware, InvalidSetting> {
        let layers = reqwest_layers(self)?;
        let stack = SharedService::new(layers.layer(Transport(Arc::new(relay) as Execute)));
        Ok(ReqwestMiddleware(Arc::new((layers, stack))))
    }
}

type Reply = oneshot::Sender<Result<Response, BoxError>>;

/// The rest of the chain is only borrowed, so each attempt is passed back to `handle` to be run.
#[derive(Clone)]
struct Relay(mpsc::UnboundedSender<(Request, Reply)>);

fn relay(request: Request, extensions: &Extensions) -> super::transport::Executing {
    let (reply, answer) = oneshot::channel();
    _ = extensions.get::<Relay>().expect("set by `handle`").0.send((request, reply));
    Box::pin(async move { answer.await? })
}

impl ReqwestMiddleware {
    /// The figures and findings of every client that has this middleware.
    pub fn metrics(&self) -> &PoolMetrics {
        self.0.0.metrics()
    }
}

#[async_trait::async_trait]
impl Middleware for ReqwestMiddleware {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let (sender, mut attempts) = mpsc::unbounded_channel::<(Request, Reply)>();
        let (mut own, theirs) = (extensions.clone(), &*extensions);
        own.insert(Relay(sender));
        let running = stream::poll_fn(|cx| attempts.poll_recv(cx)).for_each_concurrent(
            None,
            |(request, mut reply)| {
                let (next, mut extensions) = (next.clone(), theirs.clone());
                async move {
                    let result =
                        match select(next.run(request, &mut extensions), Box::pin(reply.closed()))
                            .await
                        {
                            Either::Left((result, _)) => result,
                            Either::Right(_) => return,
                        };
                    _ = reply.send(result.map_err(|error| match error {
                        reqwest_middleware::Error::Reqwest(error) => error.without_url().into(),
                        reqwest_middleware::Error::Middleware(error) => error.into(),
                    }));
                }
            },
        );
        let result = match select(Box::pin(call(&self.0.1, request, own)), Box::pin(running)).await
        {
            Either::Left((result, _)) => result,
            Either::Right(((), call)) => call.await,
        };
        result.map_err(reqwest_middleware::Error::middleware)
    }
}

impl std::fmt::Debug for ReqwestMiddleware {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ReqwestMiddleware").finish_non_exhaustive()
    }
}
