//! The limit in front of an axum server.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum_core::body::Body;
use axum_core::response::{IntoResponse, Response};
use http::Request;
use tower_layer::Layer;
use tower_outbound_core::{HttpBody, HttpService, Route};
use tower_service::Service;

use crate::{RouteLimit, RouteLimitLayer};

impl RouteLimitLayer {
    /// One limit for all requests to an axum server, whatever host they name. One that is turned
    /// away is answered 503.
    ///
    /// ```
    /// # use tower_route_limit::RouteLimitLayer;
    /// let app: axum::Router = axum::Router::new().layer(RouteLimitLayer::new(64).for_server());
    /// ```
    #[track_caller]
    pub fn for_server(self) -> ServerLimitLayer {
        let server = Route::named("server");
        ServerLimitLayer(self.route_by(move |_| server.clone()))
    }
}

/// Made by [`RouteLimitLayer::for_server`].
#[derive(Clone, Debug)]
pub struct ServerLimitLayer(RouteLimitLayer);

impl<S: HttpService> Layer<S> for ServerLimitLayer {
    type Service = ServerLimit<S>;

    fn layer(&self, inner: S) -> ServerLimit<S> {
        ServerLimit(self.0.layer(inner))
    }
}

/// The service made by [`ServerLimitLayer`].
#[derive(Clone, Debug)]
pub struct ServerLimit<S>(RouteLimit<S>);

impl<S: HttpService, B: HttpBody> Service<Request<B>> for ServerLimit<S> {
    type Response = Response;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let answer = self.0.call(request);
        Box::pin(
            async move { Ok(answer.await.map(|response| response.map(Body::new)).into_response()) },
        )
    }
}
