use std::task::{Context, Poll};

use http::Request;
use tower_layer::Layer;
use tower_service::Service;

use crate::body::RequestBody;

/// Converts the layers' [`RequestBody`] for a transport that takes one fixed body type.
///
/// It goes last in the stack. For tonic's `Channel`, write
/// `.layer(AdaptBodyLayer::new(tonic::body::Body::new))`.
#[derive(Debug)]
pub struct AdaptBodyLayer<B> {
    convert: fn(RequestBody) -> B,
}

impl<B> AdaptBodyLayer<B> {
    /// Passes each request body through `convert`.
    pub fn new(convert: fn(RequestBody) -> B) -> Self {
        Self { convert }
    }
}

impl<B> Clone for AdaptBodyLayer<B> {
    fn clone(&self) -> Self {
        Self::new(self.convert)
    }
}

impl<S, B> Layer<S> for AdaptBodyLayer<B> {
    type Service = AdaptBody<S, B>;

    fn layer(&self, inner: S) -> Self::Service {
        AdaptBody { inner, convert: self.convert }
    }
}

/// The service made by [`AdaptBodyLayer`].
#[derive(Debug)]
pub struct AdaptBody<S, B> {
    inner: S,
    convert: fn(RequestBody) -> B,
}

impl<S: Clone, B> Clone for AdaptBody<S, B> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), convert: self.convert }
    }
}

impl<S: Service<Request<B>>, B> Service<Request<RequestBody>> for AdaptBody<S, B> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<RequestBody>) -> S::Future {
        self.inner.call(request.map(self.convert))
    }
}
